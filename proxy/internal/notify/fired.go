package notify

// Fired reports whether a channel from Broadcast.Next has been closed. It returns false for a nil channel.
func Fired(next <-chan struct{}) bool {
	select {
	case <-next:
		return true
	default:
		return false
	}
}
