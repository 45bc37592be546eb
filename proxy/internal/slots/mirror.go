package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// PlaceMirror puts a new mirror's slot at the start of the WAL, and returns that.
func (r *Registry) PlaceMirror(name protocol.SlotName) (start protocol.LSN, err error) {
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	start = r.Spool.WAL().View().Start()
	return start, r.change(func() error {
		record := spool.Slot{Name: name, Phase: spool.SlotOwned, Mirror: true, Flushed: start, InactiveSince: time.Now()}
		switch s := r.slots[name]; {
		case s == nil:
			return r.addLocked(&slot{Slot: record})
		case !s.Mirror:
			return duplicate(name).WithHint("Give the mirror another name, or drop that slot.")
		case s.lease != nil:
			return active(name, s.lease.client)
		default:
			s.Slot = record
			return nil
		}
	})
}

// withMirror makes a change only if the mirror is there, and returns once that has it.
func (r *Registry) withMirror(ctx context.Context, change func() error) error {
	if err := r.Pair.Await(ctx); err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	return r.Pair.Await(ctx)
}

// AwaitMirror waits for the mirror to have a change that stands either way. It returns a warning if it has not.
func (r *Registry) AwaitMirror(ctx context.Context) (warning string) {
	err := r.Pair.Await(ctx)
	if err == nil {
		return ""
	}
	r.Log.Warn("a change is not on the mirror yet", zap.Error(err))
	return err.Error() + ", so only this relay has the change for now"
}
