// Package repair finds damage to the spool, and fetches the damaged part again from the archive or the upstream.
// Nothing is removed from the spool before its replacement has arrived, or is sure to arrive.
package repair

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
)

// The pause between two passes doubles from minPause to maxPause. Without a pause, a consumer that keeps retrying a
// damaged range would start a pass each time.
const minPause, maxPause = 100 * time.Millisecond, 30 * time.Second

// Archive is the relay's archive. Without one, its methods find nothing.
type Archive interface {
	// RefillWAL replaces a damaged range of WAL, and reports whether the archive has all of that.
	RefillWAL(context.Context, damage.Range) (has bool, err error)
	// Size returns the bytes that Verify is going to read.
	Size() uint64
	Verify(ctx context.Context, progress func(done uint64)) ([]admin.Damage, []string, error)
}

// Repairer verifies the spool and repairs its damage. It is safe for concurrent use.
type Repairer struct {
	Spool  *spool.Spool
	Dialer *upstream.Dialer
	// Cluster and Feeds are nil on a mirror.
	Cluster *cluster.Cluster
	Feeds   *FeedRepairer
	// Refetch is set on a mirror. It has the first relay send a feed's damaged part again.
	Refetch func(damage.Range) error
	// Archive is nil on a mirror.
	Archive Archive
	Log     *zap.Logger

	mu sync.Mutex
	// notes say why the last attempt to repair each damaged range failed.
	notes map[place]string
}

// place identifies a damaged range from one pass to the next, by its feed (zero for the WAL) and its end.
type place struct {
	feed feedback.FeedID
	to   protocol.LSN
}

// Run repairs damage until ctx ends.
func (r *Repairer) Run(ctx context.Context) {
	for pause := minPause; notify.Pause(ctx, pause, nil); pause = min(2*pause, maxPause) {
		if len(r.Spool.Damage()) == 0 {
			select {
			case <-r.Spool.Suspicious():
				pause = minPause
			case <-ctx.Done():
				return
			}
		}
		if err := r.Spool.Inspect(ctx); err != nil && ctx.Err() == nil {
			r.Log.Error("could not look for damage to the spool", zap.Error(err))
		}
		r.pass(ctx)
	}
}

// pass tries to repair each known damaged range once. It logs only the first failure for a range.
func (r *Repairer) pass(ctx context.Context) {
	notes := map[place]string{}
	for _, d := range r.Spool.Damage() {
		at, described := place{d.Feed, d.To}, describe(r.Spool.Catalog(), d)
		log := r.Log.With(zap.String("part", described.Part()),
			zap.Stringer("from", d.From), zap.Stringer("to", d.To), zap.String("cause", d.Cause))
		err := r.repair(ctx, d)
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			log.Warn("a part of the spool was damaged, and is replaced; check the disk")
			continue
		case r.note(at) == "":
			log.Error("a part of the spool is damaged, and cannot be fetched again", zap.Error(err))
		}
		notes[at] = err.Error()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.notes = notes
}

func (r *Repairer) note(at place) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.notes[at]
}

func (r *Repairer) repair(ctx context.Context, d damage.Range) error {
	switch {
	case r.Spool.Cramped():
		return errors.New("the volume has no room for it")
	case d.Feed == 0:
		return r.refill(ctx, d)
	case r.Feeds == nil:
		return r.Refetch(d)
	}
	return r.Feeds.repair(ctx, d)
}

// refill fetches a damaged range of WAL again, from the archive or else from the upstream.
func (r *Repairer) refill(ctx context.Context, d damage.Range) error {
	if r.Archive != nil {
		if has, err := r.Archive.RefillWAL(ctx, d); has && err == nil {
			return nil
		}
	}
	// A server that was restored from a backup can have the spool's timelines, but other WAL on them.
	if r.Cluster != nil {
		if err := r.Cluster.Diverged(); err != nil {
			return err
		}
	}
	conn, err := r.Dialer.Dial(ctx, upstream.ForBackfill)
	if err != nil {
		return err
	}
	defer conn.Close()
	var buf []byte
	view := r.Spool.WAL().View()
	err = r.Spool.WAL().Refill(ctx, d, func(pos protocol.LSN) (_ []byte, err error) {
		buf, err = conn.FetchWAL(buf, view, pos, d.To)
		return buf, err
	})
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return errors.New("the upstream no longer has this WAL")
	}
	return err
}

// Damage describes the damaged ranges that are known, each with the reason why its last repair failed.
func (r *Repairer) Damage() (all []admin.Damage) {
	for _, d := range r.Spool.Damage() {
		described := describe(r.Spool.Catalog(), d)
		described.Note = r.note(place{d.Feed, d.To})
		all = append(all, described)
	}
	return all
}

func describe(cat *catalog.Catalog, d damage.Range) admin.Damage {
	described := admin.Damage{StartLSN: d.From, EndLSN: d.To, Cause: d.Cause}
	if d.Feed != 0 {
		// If the catalog cannot be read, the feed's name only lacks its prefix, the relay's name.
		record, _ := cat.Upstream()
		if role, _ := cat.Role(); role.Copy != nil {
			record.Slot = role.Copy.Of
		}
		described.Feed = record.Slot + protocol.SlotName(upstream.ForFeed(d.Feed))
	}
	return described
}
