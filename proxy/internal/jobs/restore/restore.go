// Package restore builds a data directory from an archive's restore point. It fetches only the catalog and the last
// segment of WAL. The relay then reads the rest through the archive, and gets from the upstream what came after the
// point.
//
// The directory is a successor of the lost one, as a promoted mirror would be. It takes the archive's lease first, and
// leaves its fence on the upstream when it starts.
package restore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// leaseAttempts is how often the lease is asked for, if the old relay replaces the manifest just then.
	leaseAttempts = 5
	// askTimeout is how long the upstream gets to say whether the old relay still streams.
	askTimeout = 5 * time.Second
)

// Job is one restore.
type Job struct {
	Settings *config.Config
	Memory   feedback.MemoryBudget
	Store    archive.Store
	// Spool is the open directory, which no relay has used.
	Spool *spool.Spool
	// Dialer leads to the upstream. With Force it is not asked whether the old relay still streams.
	Dialer *upstream.Dialer
	Force  bool
	Actor  audit.Actor
	// Replaced asks the upstream whether a recovery has replaced the relay of a lineage.
	Replaced func(context.Context, *upstream.Dialer, uint64) (bool, error)

	role     feedback.Role
	reader   *archive.Reader
	warnings []string
}

// Run fills the directory. If it fails after it has begun to, no relay starts there.
func (j *Job) Run(ctx context.Context) (admin.Restored, error) {
	if err := j.checkUnused(); err != nil {
		return admin.Restored{}, err
	}
	m, entries, err := j.takeOver(ctx)
	if err != nil {
		return admin.Restored{}, err
	}
	j.reader = archive.NewReader(j.Store, j.Memory.ArchiveCache())
	defer j.reader.Close()
	defer context.AfterFunc(ctx, j.reader.Close)()
	j.reader.Use(m)
	if err := j.restoreCatalog(m, entries); err != nil {
		return admin.Restored{}, err
	}
	if err := j.restoreWAL(ctx, m); err != nil {
		return admin.Restored{}, fmt.Errorf("restore the WAL: %w", err)
	}
	if err := j.restoreFeeds(ctx, m); err != nil {
		return admin.Restored{}, fmt.Errorf("restore the feeds: %w", err)
	}
	return j.finish(m)
}

func (j *Job) checkUnused() error {
	cat := j.Spool.Catalog()
	used, upstreamErr := cat.Upstream()
	role, roleErr := cat.Role()
	record, recordErr := cat.Archive()
	if err := errors.Join(upstreamErr, roleErr, recordErr); err != nil {
		return err
	}
	if used.Slot != "" || role.State == feedback.RoleCompleteMirror || record.Restoring || j.Spool.WAL().View().Started() {
		return protocol.Errorf(protocol.ObjectInUse, "the data directory %q is not empty", j.Settings.DataDir).
			WithHint("Restore into an empty or a new one.")
	}
	return nil
}

// takeOver takes the archive's lease, and cuts the archive back to its restore point. It returns the manifest and the
// point's catalog. Whatever can be refused is refused before the old relay is fenced.
func (j *Job) takeOver(ctx context.Context) (_ *archive.Manifest, entries []catalog.JournalEntry, err error) {
	var writer *archive.Writer
	for attempt := 1; writer == nil; attempt++ {
		writer, entries, err = j.lease(ctx)
		if err != nil && (!errors.Is(err, archive.ErrChanged) || attempt == leaseAttempts) {
			return nil, nil, err
		}
	}
	draft := writer.Draft(ctx)
	for id := range draft.Logs {
		end, has := draft.Point.Ends[id]
		if !has {
			draft.Drop(id)
		} else if err := draft.Remove(id, feedback.Span{From: end, To: protocol.MaxLSN}); err != nil {
			draft.Abandon()
			return nil, nil, err
		}
	}
	err = draft.Commit()
	return writer.Manifest(), entries, err
}

func (j *Job) lease(ctx context.Context) (*archive.Writer, []catalog.JournalEntry, error) {
	m, version, err := archive.ReadManifest(ctx, j.Store)
	switch url := j.Settings.Archive.URL; {
	case err != nil:
		return nil, nil, fmt.Errorf("could not open the archive at %s: %w", url, err)
	case m == nil:
		return nil, nil, protocol.Errorf(protocol.UndefinedFile, "there is no archive at %s", url).
			WithHint("Check archive.url. Without an archive, run walrelay recover.")
	case m.Point == nil || m.Point.Upstream.Slot == "":
		return nil, nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the relay never finished its first upload to the archive at %s", url).
			WithHint("Run walrelay recover, with a new archive.url.")
	}
	if err := j.checkGone(ctx, m.Point.Upstream.Slot); err != nil {
		return nil, nil, err
	}
	if err := j.checkNotRecovered(ctx, m); err != nil {
		return nil, nil, err
	}
	entries, err := m.Point.ReadCatalog(ctx, j.Store)
	if err == nil {
		err = archive.Probe(ctx, j.Store)
	}
	if err != nil {
		return nil, nil, err
	}
	j.role = feedback.RestoredRole(m.Holder, j.Settings.Mirror.PromoteAfter != 0)
	writer, err := archive.Lease(ctx, j.Store, m, version, archive.NewHolder(j.role))
	return writer, entries, err
}

// checkGone refuses to replace a relay that still streams. An upstream that cannot be asked is no obstacle.
func (j *Job) checkGone(ctx context.Context, name protocol.SlotName) error {
	if j.Force {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	active, err := j.Dialer.Named(name).ActiveSlot(ctx)
	if err != nil {
		j.warnings = append(j.warnings, "could not ask the upstream whether the old relay still streams: "+err.Error())
	}
	if active == "" {
		return nil
	}
	return protocol.Errorf(protocol.ObjectInUse, "the relay %q seems to be running", name).
		WithDetail("Its upstream slot %q is active. That lasts up to wal_sender_timeout after a machine is lost.", active).
		WithHint("Stop it first. With --force it is fenced, and nothing that it has acknowledged is lost.")
}

// checkNotRecovered refuses the archive of a relay that a recovery has replaced. The restored one would fence that
// successor, and drop its upstream slots as strays. An upstream that cannot be asked is no obstacle.
func (j *Job) checkNotRecovered(ctx context.Context, m *archive.Manifest) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if replaced, _ := j.Replaced(ctx, j.Dialer.Named(m.Point.Upstream.Slot), m.Holder.Lineage); !replaced {
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the archive at %s is from before walrelay recover replaced its relay", j.Settings.Archive.URL).
		WithHint("Give the recovered relay's archive.url. If that had no archive, run walrelay recover again.")
}

// restoreCatalog marks the directory as unfinished, and gives it the point's catalog.
func (j *Job) restoreCatalog(m *archive.Manifest, entries []catalog.JournalEntry) error {
	settings := j.Settings.Archive
	record := catalog.Archive{
		URL: settings.URL.String(), Endpoint: settings.Endpoint, Region: settings.Region, Holder: m.Holder, Written: true,
		Restoring: true, Strays: true, Cold: map[feedback.FeedID]feedback.Spans{},
	}
	for id, log := range m.Logs {
		spans, end := log.Index.Spans(), m.Point.Ends[id]
		if id == 0 {
			record.Cold[id] = spans.WholeSegments(m.WAL.SegmentSize)
		} else {
			record.Cold[id] = feedback.Union(feedback.Span{From: spans.ReachBack(end), To: end})
		}
	}
	return j.Spool.Catalog().Restore(entries, record)
}

// restoreWAL begins the WAL log with the segment in which it ended.
func (j *Job) restoreWAL(ctx context.Context, m *archive.Manifest) error {
	log, physical := m.Logs[0]
	if !physical {
		return nil
	}
	files, err := m.WAL.ReadHistoryFiles(ctx, j.Store)
	if err != nil {
		return err
	}
	end := m.Point.Ends[0]
	first := end
	if log.Index.Spans().Has(end - 1) {
		first = end - 1
	}
	source := wal.Source{
		SystemID: m.WAL.SystemID, SegmentSize: m.WAL.SegmentSize, History: log.History, HistoryFiles: files,
	}
	if err := j.Spool.WAL().Begin(source, first); err != nil {
		return err
	}
	err = j.Spool.WAL().Extend(j.reader, end, func() error { return context.Cause(ctx) })
	if damage.Is(err) {
		j.warnings = append(j.warnings, fmt.Sprintf("the WAL ends at %s, and the upstream must have the rest: %v",
			j.Spool.WAL().View().End(), err))
		return nil
	}
	return err
}

// restoreFeeds gives each feed an empty log that goes on where the archive's ends.
func (j *Job) restoreFeeds(ctx context.Context, m *archive.Manifest) (err error) {
	records, err := j.Spool.Catalog().Feeds()
	if err := errors.Join(err, j.Spool.Attach(j.reader)); err != nil {
		return err
	}
	for _, record := range slices.DeleteFunc(records, func(f catalog.Feed) bool { return f.Begin == 0 }) {
		log, err := j.Spool.FeedLogs().Create(record)
		if err != nil {
			return err
		}
		if err := log.Close(); err != nil {
			return err
		}
	}
	set, err := feeds.Open(feeds.Options{Spool: j.Spool, SlotName: j.Dialer.FeedSlot})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, set.Close()) }()
	for _, id := range slices.Sorted(maps.Keys(m.Point.Ends)) {
		feed := set.Get(id)
		if feed == nil {
			continue
		}
		if err := feed.SkipTo(feed.Log(), m.Point.Ends[id]); err != nil {
			return err
		}
		if err := feed.RecallTail(ctx, feed.Log()); err != nil {
			return err
		}
	}
	return nil
}

// finish makes the directory the relay's.
func (j *Job) finish(m *archive.Manifest) (admin.Restored, error) {
	cat, point := j.Spool.Catalog(), m.Point
	role := catalog.Role{Role: j.role}
	if j.Settings.Name != point.Upstream.Slot { // These are the settings of a mirror that was promoted.
		role.FormerName = j.Settings.Name
	}
	entry := j.Actor.Entry("", audit.Restore, "restored the relay from the archive, as it was at %s",
		point.Time.UTC().Format("2006-01-02 15:04:05 MST"))
	if err := cat.PutPromotion(role, point.Upstream, catalog.SlotChanges{Audit: []catalog.AuditEntry{entry}}); err != nil {
		return admin.Restored{}, err
	}
	slots, slotsErr := cat.Slots()
	records, feedsErr := cat.Feeds()
	err := errors.Join(slotsErr, feedsErr)
	if err == nil {
		_, err = cat.EditArchive(func(r *catalog.Archive) { r.Restoring = false })
	}
	return admin.Restored{
		Name: point.Upstream.Slot, Time: point.Time, EndLSN: point.Ends[0], Slots: len(slots), Feeds: len(records),
		Warnings: j.warnings,
	}, err
}
