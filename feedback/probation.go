package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// ProbationTime is ample for a subscriber to flush what it has applied, which takes three times its wal_writer_delay.
const ProbationTime = 10 * time.Second

// recordAlignment divides the position of every WAL record, on every machine.
const recordAlignment = 4

// Probation describes a logical stream that may have started past its slot's position.
//
// A subscriber's new worker starts after the last transaction that the old one applied, and confirms
// that position at once, flushed or not. If the subscriber then crashes, it asks for the transaction
// again. So the slot does not follow until the consumer must have flushed it.
type Probation struct {
	// Slot is the slot's position when the stream began, and Start the stream's.
	Slot, Start protocol.LSN
	// First is the position of the first item that the stream has sent, or zero.
	First        protocol.LSN
	StreamingFor time.Duration
}

// Trusts reports whether the slot may move to a flush position that the consumer reports.
func (p Probation) Trusts(flush protocol.LSN) bool {
	// A subscriber starts where a record ends. A client that starts a byte past a commit, as PeerDB does, is none.
	if p.Start%recordAlignment != 0 {
		return true
	}
	return p.Start <= p.Slot || flush < p.Start || p.First != 0 && flush > p.First || p.StreamingFor >= ProbationTime
}
