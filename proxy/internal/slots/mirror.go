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

// ReportMirror takes in the version of the catalog that a mirror has.
func (r *Registry) ReportMirror(name protocol.SlotName, version spool.Version) {
	r.Pair.ReportCatalog(name, version)
	r.changed.Raise()
}

// changeKeyWithMirror is changeKey, only if the mirror is there. One that missed the change
// would make it again after a promotion, when a table copy may have begun.
func (r *Registry) changeKeyWithMirror(ctx context.Context, record spool.Slot, key spool.FeedKey, start protocol.LSN) error {
	if err := r.Pair.Await(ctx); err != nil {
		return err
	}
	r.unmirrored.Store(record.Name, true)
	if err := r.changeKey(ctx, record, key, start); err != nil {
		r.unmirrored.Delete(record.Name)
		return err
	}
	return r.awaitKeyChange(ctx, record.Name)
}

// awaitKeyChange returns once the mirror has a slot's last change of key.
func (r *Registry) awaitKeyChange(ctx context.Context, name protocol.SlotName) error {
	if _, pending := r.unmirrored.Load(name); !pending {
		return nil
	}
	err := r.Pair.Await(ctx)
	if err == nil {
		r.unmirrored.Delete(name)
	}
	return err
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
