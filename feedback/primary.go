package feedback

import "github.com/walrelay/walrelay/protocol"

// Host is what one of the upstream's hosts said of itself. It is zero if the host did not answer.
type Host struct {
	SystemID protocol.SystemID
	Primary  bool
}

// PrimaryOf reports whether the host is a primary of a cluster. Before first contact the cluster is zero, and then any
// primary counts.
func (h Host) PrimaryOf(cluster protocol.SystemID) bool {
	return h.Primary && (cluster == 0 || h.SystemID == cluster)
}

// Primaries returns the indexes of the hosts that the relay could follow. The relay follows a host only if it is the
// only one. A primary of another cluster counts only if there is none of ours, so that the check of its WAL can tell
// the operator what is wrong.
func Primaries(hosts []Host, ours protocol.SystemID) (indexes []int) {
	for _, cluster := range []protocol.SystemID{ours, 0} {
		for i, host := range hosts {
			if host.PrimaryOf(cluster) {
				indexes = append(indexes, i)
			}
		}
		if len(indexes) > 0 {
			break
		}
	}
	return indexes
}

// StreamState says what a stream from the upstream is doing.
type StreamState string

const (
	// StreamConnecting means that the relay is trying to start the stream.
	StreamConnecting StreamState = "connecting"
	// StreamRunning means that the upstream has been seen to continue the spool, and is sending.
	StreamRunning StreamState = "streaming"
	// StreamReachable stands for StreamRunning in a relay that takes no WAL.
	StreamReachable StreamState = "reachable"
	// StreamPaused means that the spool is full.
	StreamPaused StreamState = "paused"
	// StreamHalted means that the upstream's WAL does not continue the spool's. The relay keeps checking, but it usually
	// takes an operator to end this state.
	StreamHalted StreamState = "halted"
)
