package archiver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
)

// At its start a relay waits startPatience for the store, or firstStartPatience if its directory is new.
const startPatience, firstStartPatience = 3 * time.Second, 30 * time.Second

// refusal is an error that no relay may start with. If it is final, a running relay must exit too.
type refusal struct {
	error
	final bool
}

func (r refusal) Unwrap() error { return r.error }

// Refused reports whether an error of Open is one that another start would meet again.
func Refused(err error) bool {
	_, is := errors.AsType[refusal](err)
	return is
}

// firstLease asks for the lease at the start. A relay that has run before goes on if the store does not answer. A new
// directory must not, since it may be taking the place of one that should be restored.
func (a *Archiver) firstLease(ctx context.Context) error {
	patience, isNew := startPatience, a.Cluster.Record().Slot == ""
	if isNew {
		patience = firstStartPatience
	}
	ctx, cancel := context.WithTimeoutCause(ctx, patience, archive.ErrSilent)
	defer cancel()
	err := a.lease(ctx)
	if err != nil && isNew && !Refused(err) {
		return fmt.Errorf("could not open the archive at %s: %w", a.Settings.URL, err)
	}
	if Refused(err) {
		return err
	}
	a.failure, a.busySince = err, time.Time{}
	return nil
}

// lease makes this directory the archive's only writer, unless it is that already.
func (a *Archiver) lease(ctx context.Context) error {
	if a.writer != nil {
		return nil
	}
	found, version, err := archive.ReadManifest(ctx, a.store)
	if err != nil {
		return err
	}
	record, err := a.Spool.Catalog().Archive()
	if err != nil {
		return err
	}
	if err := a.judge(record, found); err != nil {
		return err
	}
	if err := archive.Probe(ctx, a.store); errors.Is(err, archive.ErrUnconditional) {
		return refusal{error: archive.ErrUnconditional}
	} else if err != nil {
		return err
	}
	writer, err := archive.Lease(ctx, a.store, found, version, record.Holder)
	if err != nil {
		return err
	}
	_, err = a.Spool.Catalog().EditArchive(func(r *catalog.Archive) {
		r.URL, r.Endpoint, r.Region, r.Written = a.Settings.URL.String(), a.Settings.Endpoint, a.Settings.Region, true
	})
	if err != nil {
		return err
	}
	a.writer = writer
	close(a.leased)
	a.Log.Info("using the archive", zap.Stringer("url", a.Settings.URL), zap.Bool("new", found == nil))
	return a.reached(nil)
}

// judge fails unless the relay may write to the archive that has a manifest, or has none.
func (a *Archiver) judge(record catalog.Archive, found *archive.Manifest) error {
	needed, err := a.Spool.Catalog().NeedsCold(record)
	if err != nil {
		return err
	}
	claim := feedback.ArchiveClaim{
		Ours: record.Holder, Written: record.Written, Moved: record.URL != a.Settings.URL.String(), Needed: needed != "",
	}
	var lacking protocol.SlotName
	if found != nil {
		lacking, err = a.Spool.Catalog().NeedsCold(catalog.Archive{Cold: unreached(record.Cold, found)})
		if err != nil {
			return err
		}
		claim.Theirs, claim.Short = found.Holder, lacking != ""
		claim.Newer = found.Point != nil && a.Role.Ancestry().Lacks(found.Point.Stamp, record.Holder.Generation)
	}
	switch claim.Judge() {
	case feedback.ArchiveMissing:
		return protocol.Errorf(protocol.UndefinedFile, "there is no archive at %s", a.Settings.URL).
			WithDetail("The relay's archive was at %s.", record.URL).
			WithHint("Check archive.url, and that the store is the same. If the archive is lost for good, " +
				"drop the slots that need it, and restart the relay with a new archive.url.")
	case feedback.ArchiveShort:
		return protocol.Errorf(protocol.UndefinedFile,
			"the archive at %s is an older copy, and lacks what replication slot %q needs", a.Settings.URL, lacking).
			WithHint("Check archive.url, or finish copying the archive. If the rest is lost for good, drop that slot.")
	case feedback.ArchiveForeign:
		return refusal{error: protocol.Errorf(protocol.ObjectInUse,
			"the archive at %s is that of another data directory", a.Settings.URL).
			WithHint("If that directory is lost, run walrelay restore. Otherwise give this relay an archive.url of its own.")}
	case feedback.ArchiveReplaced:
		return refusal{error: a.replaced(), final: true}
	case feedback.ArchiveOutdated:
		return refusal{final: true, error: protocol.Fatalf(protocol.CannotConnectNow,
			"the data directory is an older copy of what the archive has, and must not serve").
			WithHint("Start the relay on its latest directory, or run walrelay restore on an empty one.")}
	case feedback.ArchiveBegin, feedback.ArchiveTake:
	}
	return nil
}

// unreached returns what the logs read from the archive, for those logs whose last such position a manifest lacks.
func unreached(cold map[feedback.FeedID]feedback.Spans, m *archive.Manifest) map[feedback.FeedID]feedback.Spans {
	short := maps.Clone(cold)
	maps.DeleteFunc(short, func(id feedback.FeedID, spans feedback.Spans) bool {
		return len(spans) == 0 || m.Logs[id].Index.End() >= spans[len(spans)-1].To
	})
	return short
}

// replaced ends the relay's service, since another directory has the lease.
func (a *Archiver) replaced() error {
	a.Log.Warn("another relay has taken over the archive", zap.Stringer("url", a.Settings.URL))
	return a.Role.Replace()
}
