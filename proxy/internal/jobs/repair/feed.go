package repair

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/damage"
)

var errNoUpstreamSlot = errors.New("the feed has no upstream slot")

// FeedRepairer has the upstream send a feed's damaged part again.
type FeedRepairer struct {
	Feeds   *feeds.Set
	Claims  slots.Claims
	Streams *logical.Streams
	Control *cluster.Control
	// Retention has the spool give up what the archive has.
	Retention *retention.Keeper
}

// repair cuts a feed back to its damage and has it stream again from there. It fails if the feed's upstream slot has
// passed all of the damage.
func (r *FeedRepairer) repair(ctx context.Context, d damage.Range) error {
	f := r.Feeds.Get(d.Feed)
	if f == nil {
		return errNoUpstreamSlot
	}
	unlock, err := f.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if r.Retention.Archived(f) >= d.To {
		return r.evacuate(ctx, f, d)
	}
	if f.Record().Phase != feedback.FeedReceiving {
		return errNoUpstreamSlot
	}
	if _, err := r.resendsFrom(ctx, f, d); err != nil {
		return err
	}
	r.Streams.Stop(f)
	defer r.Streams.Start(f)
	// The stream may have acknowledged more before it ended.
	resume, err := r.resendsFrom(ctx, f, d)
	if err != nil {
		return err
	}
	// The feed's readers would look for blocks at their old boundaries, which the new stream does not keep.
	defer f.EndHistory()
	return f.Log().CutDamage(d, resume)
}

// evacuate has the feed read from the archive up to the end of its damage, and further.
func (r *FeedRepairer) evacuate(ctx context.Context, f *feeds.Feed, d damage.Range) error {
	if f.Record().Phase == feedback.FeedReceiving {
		r.Streams.Stop(f)
		defer r.Streams.Start(f)
	}
	done, err := r.Retention.Evacuate(ctx, f, d.To)
	if err == nil && !done {
		return errors.New("the archive no longer has these changes")
	}
	return err
}

// resendsFrom returns the first position of the damage that the upstream can send again.
func (r *FeedRepairer) resendsFrom(ctx context.Context, f *feeds.Feed, d damage.Range) (protocol.LSN, error) {
	record := f.Record()
	// A share that has ended must not go on again: a mirror keeps its copy, which lacks that key from there on.
	from := max(d.From, f.Status().Acknowledged, record.OpenShares()[0].From)
	if from < d.To {
		conn, err := r.Control.Logical(ctx, f.Key())
		if err != nil {
			return 0, err
		}
		defer conn.Close()
		_, slot, err := r.Streams.Verify(ctx, f, conn.Conn)
		if err != nil {
			return 0, err
		}
		if !slot.Usable {
			return 0, errors.New("the feed's upstream slot is invalidated")
		}
		from = max(from, slot.Confirmed)
	}
	if from >= d.To {
		return 0, fmt.Errorf("the upstream has let these changes go; "+
			"a subscriber whose slot is before %s must be disabled, and revived with walrelay resync", d.To)
	}
	// If only the later part of the damage can be resent, no slot may need the earlier part. That includes dropped slots,
	// which could be restored.
	need := r.Claims.Needs()[f.ID]
	before := func(pos protocol.LSN) bool { return pos != 0 && max(pos, r.Retention.Archived(f)) < from }
	if from > d.From && (before(need.Oldest) || before(need.Restorable)) {
		return 0, fmt.Errorf("the upstream has let the changes before %s go; a subscriber whose slot is before that "+
			"must be disabled, and revived with walrelay resync; the rest is fetched once every such slot is revived, "+
			"or dropped with --purge, those that can be restored too", from)
	}
	return from, nil
}
