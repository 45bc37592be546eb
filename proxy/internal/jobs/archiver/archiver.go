// Package archiver keeps the relay's archive. It holds the lease, uploads the logs and the catalog, and deletes what
// retention has given up. Package archive has the format.
//
// Whatever the relay acknowledges is in the archive's restore point, or still on the upstream. Either a slot of the
// archive's keeps it there, or the acknowledgement waits: see feedback.ArchiveSlot. Nothing else waits for the store
// but commands, and the dropping of upstream slots.
package archiver

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/bucket"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// roundInterval is the time from one upload to the next, unless a command waits or much has arrived.
	roundInterval = time.Second
	// confirmInterval is how often an idle relay looks whether it still has the lease.
	confirmInterval = time.Minute
	// collectInterval is how often objects are deleted.
	collectInterval = 5 * time.Second
	// flushPatience is how long a relay that stops waits for its last upload.
	flushPatience = 5 * time.Second
)

// Role is the relay's place among its successors.
type Role interface {
	Role() catalog.Role
	// Ancestry returns the catalog's ancestry at the start.
	Ancestry() feedback.Ancestry
	// NoteArchive durably records that a restore may replace the relay.
	NoteArchive() error
	// Replace durably ends the relay's service, and returns the error that it exits with.
	Replace() error
}

// Options are an Archiver's settings and collaborators.
type Options struct {
	Settings config.Archive
	Memory   feedback.MemoryBudget
	Spool    *spool.Spool
	Role     Role
	Dialer   *upstream.Dialer
	Cluster  *cluster.Cluster
	Control  *cluster.Control
	Log      *zap.Logger
}

// Archiver is safe for concurrent use. In a relay without an archive it lets everything pass.
type Archiver struct {
	Options
	// Feeds must be set before anything but Await is called.
	Feeds *feeds.Set

	// store and reader are nil without an archive.
	store  *bucket.Store
	reader *archive.Reader
	// wake starts the next round at once, and tend the next look at the upstream slots.
	wake, tend notify.Signal
	// moved fires when a ceiling may have changed, and when a round has ended.
	moved notify.Broadcast

	// Only the goroutine that uploads uses these. writer is nil until the lease is taken.
	writer *archive.Writer
	// version is that of the catalog in the restore point, or zero if this run has made none.
	version catalog.Version
	// trimmed has the position before which each log was last given up.
	trimmed      map[feedback.FeedID]protocol.LSN
	confirmedAt  time.Time
	backfilledAt time.Time
	leased       chan struct{}

	mu sync.Mutex
	// inherited is that of the catalog's record.
	inherited map[feedback.FeedID]protocol.LSN
	// floors has where retention wants each log to begin. removing has the floors that the next manifest goes by.
	floors, removing map[feedback.FeedID]protocol.LSN
	// begun and finished number the last round that has begun, and the last that has made a restore point.
	begun, finished uint64
	// failure is the error of the last round. busySince is when the running one last got on, or zero.
	failure   error
	busySince time.Time
	// behindSince is when the relay was first seen to have more than the restore point, or zero.
	behindSince time.Time
	// rewrite says that the catalog or the history files were found damaged in the store.
	rewrite bool
	// uncollected says why objects could not be deleted.
	uncollected error
	slots       map[feedback.FeedID]*slotState
	// walFloor is the least position that WAL may be acknowledged to. A lower one would move the upstream slot back.
	walFloor protocol.LSN
}

// Open has the spool read through its archive, and asks for the lease. It fails if the relay must not run. No feed's
// log may be open yet. If it succeeds, the archiver must be closed.
func Open(ctx context.Context, options Options) (_ *Archiver, err error) {
	a := &Archiver{
		Options: options, wake: notify.NewSignal(), tend: notify.NewSignal(), leased: make(chan struct{}),
		floors: map[feedback.FeedID]protocol.LSN{}, slots: map[feedback.FeedID]*slotState{},
	}
	record, err := a.Spool.Catalog().Archive()
	switch {
	case err != nil:
		return nil, err
	case record.Restoring:
		return nil, errRestoring
	case !a.Settings.Set():
		return a, a.doWithout(record)
	}
	if a.store, err = bucket.Open(a.Settings); err != nil {
		return nil, err
	}
	a.reader = archive.NewReader(a.store, a.Memory.ArchiveCache())
	a.behindSince = time.Now()
	if view := a.Spool.WAL().View(); view.Started() {
		a.walFloor = view.End()
	}
	err = errors.Join(a.Spool.Attach(a.reader), a.Role.NoteArchive())
	if err == nil {
		err = a.recordHolder(record)
	}
	if err == nil {
		err = a.firstLease(ctx)
	}
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

var errRestoring error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
	"a restore into the data directory has not finished").WithHint("Empty the directory, and run walrelay restore again.")

// doWithout lets a relay start that has no archive, unless a slot needs the one that it had.
func (a *Archiver) doWithout(record catalog.Archive) error {
	if len(record.Cold) == 0 {
		return nil
	}
	slot, err := a.Spool.Catalog().NeedsCold(record)
	if slot != "" {
		return protocol.Errorf(protocol.InvalidParameterValue,
			"archive.url is not set, and replication slot %q needs what only the archive at %s has", slot, record.URL).
			WithHint("Set it again. To do without the archive, first let that slot catch up, or drop it.")
	}
	if err != nil {
		return err
	}
	return a.Spool.SetCold(nil)
}

// recordHolder gives the directory a name as the archive's holder, if it has none for its generation.
func (a *Archiver) recordHolder(record catalog.Archive) error {
	role := a.Role.Role()
	a.inherited = record.Inherited
	if record.Holder.Lineage == role.Lineage && record.Holder.Generation == role.Generation {
		return nil
	}
	if record.Holder != (feedback.ArchiveHolder{}) {
		ends, err := a.feedEnds()
		if err != nil {
			return err
		}
		a.inherited = ends
	}
	_, err := a.Spool.Catalog().EditArchive(func(r *catalog.Archive) {
		r.Holder, r.Inherited = archive.NewHolder(role.Role), a.inherited
	})
	return err
}

// feedEnds opens each feed's log for a moment, and returns where it ends.
func (a *Archiver) feedEnds() (map[feedback.FeedID]protocol.LSN, error) {
	records, err := a.Spool.Catalog().Feeds()
	ends := map[feedback.FeedID]protocol.LSN{0: protocol.MaxLSN} // Any relay has the same WAL.
	for _, record := range records {
		if record.Begin == 0 {
			continue
		}
		log, err := a.Spool.FeedLogs().Open(record)
		if err != nil {
			return nil, err
		}
		ends[record.ID] = log.View().End
		if err := log.Close(); err != nil {
			return nil, err
		}
	}
	return ends, err
}

// Enabled reports whether the relay has an archive.
func (a *Archiver) Enabled() bool { return a.store != nil }

// Close ends the reads that wait for the store.
func (a *Archiver) Close() {
	if a.Enabled() {
		a.reader.Close()
	}
}

// Run keeps the archive until ctx ends. It fails only if the relay must not go on.
func (a *Archiver) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer stop()
	helpers.Go(func() { a.keepSlots(ctx) })
	if !a.Enabled() {
		<-ctx.Done()
		return nil
	}
	helpers.Go(func() { a.collect(ctx) })
	for ctx.Err() == nil {
		due, wake := time.Now().Add(roundInterval), a.wake
		err := a.round(ctx)
		if refused, is := errors.AsType[refusal](err); is && refused.final {
			return refused.error
		}
		if err != nil {
			wake = nil
		}
		notify.Pause(ctx, time.Until(due), wake)
	}
	return nil
}

// Flush uploads what the archive lacks, unless the store is failing. It is for a relay that stops, after Run.
func (a *Archiver) Flush(ctx context.Context) {
	if !a.Enabled() || a.writer == nil || a.Failure() != nil || a.Role.Role().State.Ended() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushPatience)
	defer cancel()
	if err := a.upload(ctx); err != nil {
		a.Log.Warn("the archive lacks the relay's last changes, which the upstream keeps", zap.Error(err))
	}
}

// round takes the lease if need be, and brings the archive up to date.
func (a *Archiver) round(ctx context.Context) error {
	a.gotOn()
	err := a.lease(ctx)
	if err == nil {
		err = a.upload(ctx)
	}
	if err == nil {
		err = a.backfill(ctx)
	}
	if err == nil && (time.Since(a.confirmedAt) >= confirmInterval || a.reader.Failure(stallAfter) != nil) {
		err = a.reached(a.writer.Confirm(ctx))
	}
	if errors.Is(err, archive.ErrFenced) {
		err = refusal{error: a.replaced(), final: true}
	}
	a.mu.Lock()
	a.busySince = time.Time{}
	if ctx.Err() == nil && !errors.Is(err, errOvertaken) {
		a.failure = err
	}
	a.mu.Unlock()
	a.moved.Fire()
	if errors.Is(err, errOvertaken) {
		a.wake.Raise()
		return nil
	}
	return err
}

// gotOn notes that the running round has made progress.
func (a *Archiver) gotOn() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.busySince = time.Now()
}

// reached takes in the outcome of a request for the manifest, and returns it.
func (a *Archiver) reached(err error) error {
	if err != nil {
		return err
	}
	a.confirmedAt = time.Now()
	a.reader.Use(a.writer.Manifest())
	a.reader.Reached()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.failure, a.busySince = nil, time.Now()
	return nil
}

// collect deletes the objects that are no longer needed, until ctx ends.
func (a *Archiver) collect(ctx context.Context) {
	select {
	case <-a.leased:
	case <-ctx.Done():
		return
	}
	for swept := false; notify.Pause(ctx, collectInterval, nil); {
		if a.Failure() != nil {
			continue
		}
		err := a.writer.Garbage.Collect(ctx)
		if err == nil && !swept {
			err = a.reader.Sweep(ctx)
			swept = err == nil
		}
		a.noteCollection(ctx, err)
	}
}
