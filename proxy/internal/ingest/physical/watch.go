package physical

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// watchInterval is how often a relay that takes no WAL looks at its upstream.
const watchInterval = 30 * time.Second

// watch stands in for the stream in a relay that takes no WAL. It keeps the
// upstream's identity and settings, for clients that come during an outage.
func (r *Receiver) watch(ctx context.Context) error {
	if r.wal.View().Started() {
		r.update(func(s *Status) {
			s.Warning = fmt.Sprintf("upstream.physical was true before; drop the slot %q on the upstream, where it holds WAL", r.Dialer.Name())
		})
	}
	for backoff := minBackoff; ; backoff = r.longer(backoff) {
		err := r.onPrimary(ctx, func(ctx context.Context) error {
			for {
				soon := r.lookSoon.Next()
				if err := r.look(ctx); err != nil {
					return err
				}
				r.update(func(s *Status) { s.State, s.Problem, s.DeadEnd = Reachable, nil, nil })
				r.storeShortfall()
				backoff = minBackoff
				if !notify.Pause(ctx, watchInterval, soon) {
					return context.Cause(ctx)
				}
			}
		})
		if taken, ok := errors.AsType[nameTakenError](err); ok {
			return taken.error
		}
		if ctx.Err() == nil {
			r.noteFailure(err)
		}
		if !notify.Pause(ctx, backoff, nil) {
			return nil
		}
	}
}

func (r *Receiver) look(ctx context.Context) error {
	conn, err := r.Dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	r.update(func(s *Status) { s.Address = conn.RemoteAddr().String() })
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	record := r.record.Load()
	if record.SystemID != 0 && record.SystemID != identity.SystemID {
		return r.otherSystem(identity.SystemID, record.SystemID)
	}
	if err := r.Tenure.Claim(ctx, r.Dialer, conn); err != nil {
		return err
	}
	if record.Slot == "" {
		if taken, err := conn.OwnSlots(); err != nil {
			return err
		} else if len(taken) > 0 {
			return NameTaken(taken[0])
		}
	}
	if err := errors.Join(checkVersion(conn), r.readSettings(conn)); err != nil {
		return err
	}
	r.upstreamEnd.Store(uint64(identity.Flushed))
	if identity.Timeline < record.Timeline {
		return r.olderTimeline(identity.Timeline, record.Timeline)
	}
	history, err := conn.History(identity.Timeline)
	if err == nil && (record.SystemID == 0 || record.Timeline != identity.Timeline) {
		err = r.store(func(u *spool.Upstream) {
			u.Slot, u.SystemID, u.Timeline = r.Dialer.Name(), identity.SystemID, identity.Timeline
		})
	}
	if err != nil {
		return err
	}
	return r.track(conn, history)
}
