package feedback

import "github.com/walrelay/walrelay/protocol"

// AckMode says which position moves the upstream slot.
type AckMode string

const (
	// AckSpool acknowledges what is durable in the spool.
	AckSpool AckMode = "spool"
	// AckDownstream acknowledges what every consumer has flushed.
	AckDownstream AckMode = "downstream"
)

// Status returns the positions to report upstream. None is past durable, not even the write position: that releases
// commits under synchronous_commit = remote_write, so it must survive the death of the relay's process, as a standby's
// does. answering says that the upstream has asked for this report.
//
// A server that is shutting down asks for replies until the flush position reaches what it has sent, and goes by the
// write position if the flush position is zero. So an answer leaves out a flush position that lags, which lets the
// server exit without moving the slot.
func (s Summary) Status(mode AckMode, durable protocol.LSN, answering bool) protocol.StandbyStatus {
	upToDurable := func(oldest protocol.LSN) protocol.LSN {
		if older(oldest, durable) {
			return min(oldest, durable)
		}
		return durable
	}
	status := protocol.StandbyStatus{Write: durable, Flush: upToDurable(s.Margin), Apply: upToDurable(s.Replayed.Value)}
	if mode == AckDownstream {
		status.Flush = min(status.Flush, upToDurable(s.Flushed.Value))
	}
	if s.Ceiling != nil {
		status.Flush, status.Apply = min(status.Flush, *s.Ceiling), min(status.Apply, *s.Ceiling)
		if !answering {
			status.Write = min(durable, *s.Ceiling)
		}
	}
	if answering && status.Flush < durable {
		status.Flush = 0
	}
	return status
}
