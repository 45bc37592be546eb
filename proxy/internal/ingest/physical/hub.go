package physical

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// watchInterval is how often a relay that takes no WAL looks at its upstream.
const watchInterval = 30 * time.Second

// warnOfOldSlot tells the operator of a relay that takes no WAL that it did before.
func (r *Receiver) warnOfOldSlot() {
	if r.WAL.View().Started() {
		r.Cluster.NoteWarning(fmt.Sprintf(
			"upstream.physical was true before; drop the slot %q on the upstream, where it holds WAL", r.Dialer.Name()))
	}
}

// watch stands in for the stream in a relay that takes no WAL, until a look fails. It keeps
// the upstream's identity and settings, for clients that come during an outage.
func (r *Receiver) watch(ctx context.Context) (reached bool, err error) {
	err = r.Cluster.OnPrimary(ctx, func(ctx context.Context) error {
		for {
			wanted := r.Cluster.LookWanted()
			if err := r.look(ctx); err != nil {
				return err
			}
			reached = true
			r.Cluster.NoteContinues(feedback.StreamReachable)
			if !notify.Pause(ctx, watchInterval, wanted) {
				return context.Cause(ctx)
			}
		}
	})
	return reached, err
}

// look checks the upstream once, and takes in its settings and its history.
func (r *Receiver) look(ctx context.Context) error {
	conn, err := r.Dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	r.Cluster.NoteAddress(conn.RemoteAddr().String())
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	record := r.Cluster.Record()
	if record.SystemID != 0 && record.SystemID != identity.SystemID {
		return cluster.OtherSystem(r.Dialer.Name(), identity.SystemID, record.SystemID)
	}
	if err := r.Cluster.Claim(ctx, conn); err != nil {
		return err
	}
	if record.Slot == "" {
		taken, err := conn.OwnSlots()
		if err != nil {
			return err
		}
		if len(taken) > 0 {
			return cluster.NameTaken(taken[0])
		}
	}
	if err := checkVersion(conn); err != nil {
		return err
	}
	if err := r.Cluster.ReadSettings(conn); err != nil {
		return err
	}
	r.Cluster.NoteEnd(identity.Flushed)
	if identity.Timeline < record.Timeline {
		return r.checker.olderTimeline(identity.Timeline, record.Timeline)
	}
	history, err := conn.History(identity.Timeline)
	if err == nil && (record.SystemID == 0 || record.Timeline != identity.Timeline) {
		err = r.Cluster.Store(func(u *catalog.Upstream) {
			u.Slot, u.SystemID, u.Timeline = r.Dialer.Name(), identity.SystemID, identity.Timeline
		})
	}
	if err != nil {
		return err
	}
	return r.track(conn, history)
}
