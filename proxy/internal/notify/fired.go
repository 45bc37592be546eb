package notify

// Fired reports whether a channel from Broadcast.Next has been closed. A nil one never is.
func Fired(next <-chan struct{}) bool {
	select {
	case <-next:
		return true
	default:
		return false
	}
}
