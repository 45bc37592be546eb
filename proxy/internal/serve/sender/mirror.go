package sender

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
)

// StreamCopy is StreamLogical for a mirror. No gate or failover guard applies, and each message carries the time at
// which its item was received.
func (s *Sender) StreamCopy(
	ctx context.Context, consumer Consumer, router Router, pos protocol.LSN,
) (reply []byte, err error) {
	st := &logicalStream{
		link: newLink(consumer), router: router, gate: unheld{}, guard: unheld{}, pos: pos, items: newItemWriter(),
		pool: s.pool,
	}
	st.items.copies = true
	return st.stream(ctx)
}

// unheld stands in for the gate and the failover guard in a mirror's stream. It lets every item through, even a
// doubtful one: a gate holds a slot at such an item when the slot reads it.
type unheld struct{}

var unguarded = &guard.State{Position: protocol.MaxLSN}

func (unheld) Admit(feedback.Item, *gates.Tally, time.Time) (feedback.Verdict, error) {
	return feedback.Verdict{Action: feedback.Send}, nil
}

func (unheld) MeetGap(feedback.Gap, feedback.Item) (closed bool, err error) { return false, nil }

func (unheld) Clear() bool              { return true }
func (unheld) State() *guard.State      { return unguarded }
func (unheld) Changed() <-chan struct{} { return nil }

func (unheld) Barrier() *gates.Barrier { return nil }
