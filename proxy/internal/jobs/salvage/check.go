package salvage

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// check validates the request, the backup and the WAL, as far as that is possible without a scratch server. It returns
// the LSN at which the scratch slot will be consistent. evict is called if the relay takes the WAL away from the
// salvage.
func (j *job) check(ctx context.Context, evict func(error)) (consistent protocol.LSN, err error) {
	request := j.request
	publications := slices.Compact(slices.Sorted(slices.Values(request.Publications)))
	selection := protocol.Selection{Publications: publications, Messages: true}
	j.key = catalog.FeedKey{Database: request.Database, Selection: selection}
	if err := cmp.Or(request.Validate(), j.name.Validate()); err != nil {
		return 0, err
	}
	if err := j.Commands.CheckNewName(j.name); err != nil {
		return 0, err
	}
	if j.backup, err = inspectBackup(ctx, request.Backup, request.BinDir); err != nil {
		return 0, err
	}
	b := j.backup
	if scratch := cmp.Or(request.ScratchDir, defaultScratchDir); within(b.dir, scratch) {
		return 0, refuse("the scratch directory %q is inside the backup", scratch).
			WithHint("Name another with --scratch-dir.")
	}
	if j.wal, err = newWALSource(j.WAL, b.SegmentSize, request.WALDir, filepath.Join(b.dir, "pg_wal")); err != nil {
		return 0, err
	}
	switch {
	case b.SystemID != j.Cluster.Identity().SystemID:
		return 0, refuse("the backup is of the database system %d, and the relay's upstream is %d",
			b.SystemID, j.Cluster.Identity().SystemID)
	case j.wal.history.At(b.start) != b.timeline:
		return 0, refuse("the backup begins at %s of timeline %d, which is not in the history of timeline %d",
			b.start, b.timeline, j.wal.history.Tip())
	}
	client := &slots.Client{ApplicationName: "salvage", Address: "[local]", Terminate: evict}
	start := protocol.StartPhysical{Start: b.SegmentSize.Floor(b.start), Timeline: j.wal.history.Tip()}
	if j.lease, err = j.Slots.LeasePhysical(client, start); err != nil {
		return 0, err
	}
	j.survey = newSurvey(b, j.wal, request.From, request.To)
	if err := j.surveyAll(ctx); err != nil {
		return 0, err
	}
	return j.placeSlot()
}

// within reports whether path is inside dir, after following symbolic links. It is false for a path that does not
// exist.
func within(dir, path string) bool {
	dir, _ = filepath.EvalSymlinks(dir)
	path, _ = filepath.EvalSymlinks(path)
	relative, err := filepath.Rel(dir, path)
	return err == nil && path != "" && filepath.IsLocal(relative)
}

// surveyAll surveys the WAL from the backup up to --to or the live feed's start, and refuses a period that this WAL
// does not cover.
func (j *job) surveyAll(ctx context.Context) error {
	s, start, end := j.survey, j.backup.start, protocol.MaxLSN
	if view := j.WAL.View(); view.Started() {
		end = view.End()
	}
	if live := j.liveFeeds(); len(live) > 0 && j.request.To == (admin.Point{}) {
		end, _ = live[0].Range()
	}
	total := min(end, cmp.Or(s.last, end)).Since(start)
	if end == protocol.MaxLSN {
		total = 0
	}
	_, err := s.readTo(ctx, end, func(pos protocol.LSN) { j.report(admin.Surveying, pos.Since(start), total) })
	switch reached := s.reader.Reached(); {
	case err != nil:
		return err
	case s.last != 0 && s.last <= min(reached, cmp.Or(s.first, reached)):
		return refuse("nothing committed between --from and --to")
	case s.first == 0 || s.first >= reached:
		return refuse("there is nothing to salvage from %s on: the WAL ends, or the live feed begins, at %s",
			j.request.From, reached).
			WithHint("For what a feed has, use walrelay slot create --at.")
	case s.last > reached:
		return refuse("the WAL ends at %s, before --to", reached)
	case s.last == 0 && !s.to.Time.IsZero():
		return refuse("the WAL has no commit after --to, so it may end before that time").
			WithHint("To take all there is, name %s as --to.", reached)
	case !s.from.Time.IsZero() && !s.sawEarlier && s.from.Time.Before(j.backup.startedBy):
		return refuse("the backup is not older than --from").
			WithHint("Name one that had ended by then, or give --from as a position.")
	}
	j.until = cmp.Or(s.last, s.reader.Reached())
	return nil
}

// placeSlot chooses where the scratch slot is to be created, and returns where it will be consistent.
func (j *job) placeSlot() (consistent protocol.LSN, err error) {
	s := j.survey
	var found bool
	j.created, consistent, found = s.slotStart()
	switch {
	case found:
	case s.backup.end == 0 || s.backup.end > s.first:
		return 0, refuse("the backup is not older than --from, which is at %s", s.first).
			WithHint("Name one that had ended by then.")
	case !s.logical && s.earliest == 0:
		return 0, refuse("%s was not logical at --from, so the WAL lacks what decoding needs", s.backup.levelSetting())
	default:
		refusal := refuse("no slot can begin between the backup's end at %s and --from at %s", s.backup.end, s.first).
			WithDetail("That takes %s = logical, "+
				"and a running-transactions record without transactions or three that do not overlap.", s.backup.levelSetting())
		if s.earliest > s.first {
			return 0, refusal.WithHint("Name an older backup, or a --from of %s or later.", s.earliest)
		}
		return 0, refusal.WithHint("Name an older backup.")
	}
	for _, st := range s.stops {
		if st.halt != nil && st.database == 0 && st.at < s.first {
			return 0, fmt.Errorf("between the backup and --from, at %s: %w", st.at, st.halt)
		}
	}
	return consistent, nil
}
