package salvage

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// strideSize is the most WAL between two stops, which bounds the scratch server's temporary files.
	strideSize = 16 << 20
	// maxStops bounds the survey's memory, to about 300 MB.
	maxStops = 2_000_000
	// keptSnapshots is how many of the last running-transactions records a slot may begin at.
	keptSnapshots = 1000
)

// stop is a place where replay may have to wait for decoding. At most one of its causes is set.
type stop struct {
	// at is the end of a WAL record, and lastCommit is the position of the last commit before at.
	at, lastCommit protocol.LSN
	// database is the database that the cause concerns, or zero for all databases.
	database walrec.OID
	cleanup  *walrec.Cleanup
	doubt    *doubt
	// halt is why replay cannot go on.
	halt error
}

// doubt is a transaction that may need catalog rows which are gone when it commits.
type doubt struct {
	admin.Doubtful
	end protocol.LSN
	// alone says that replay can stop just before the commit and just after it, so it can be decoded by itself.
	alone bool
}

// snapshot is a running-transactions record.
type snapshot struct {
	walrec.Running
	before, end protocol.LSN
}

// survey reads WAL ahead of the scratch server, and plans where replay must stop. It plans for every database, since
// only the scratch server can tell the OID of the requested one.
type survey struct {
	backup   backup
	wal      walSource
	reader   *walrec.Reader
	from, to admin.Point

	// first and last are the LSNs of from and to. Each is zero until it is found.
	first, last protocol.LSN
	// sawEarlier says that a commit before from's time was seen.
	sawEarlier bool
	// opened says that the server has a snapshot, and so accepts queries. Until then it waits for the transactions before
	// awaited to end.
	opened  bool
	awaited protocol.XID
	// atFirst is the last place before first where replay can stop.
	atFirst protocol.LSN
	limits  [5]uint32
	logical bool
	// snapshots are the records that end by first and at which a slot could begin. earliest is the end of the first record
	// at which a slot could begin, even if that is after first.
	snapshots []snapshot
	earliest  protocol.LSN
	// ready is where the server begins to accept queries. strides are places between there and first at which replay can
	// stop, about strideSize apart.
	ready   protocol.LSN
	strides []protocol.LSN
	stops   []stop

	lastCommit, lastStride protocol.LSN
	exposure               exposure
	// changed has the databases in which a catalog change has committed since the last stop for such a change. Database
	// zero stands for the shared catalogs.
	changed map[walrec.OID]bool
	// lockers are the transactions that have a catalog locked. The value is true once the transaction has rewritten a
	// catalog. No query can run while there are lockers, so every stop then moves back to lockedAt, where the first lock
	// was taken.
	lockers  map[protocol.XID]bool
	lockedAt stop
	// undecided are the commits since lockedAt, which decide has yet to judge.
	undecided []commitRecord
}

type commitRecord struct {
	doubt
	database walrec.OID
	began    protocol.LSN
	// changed says that the transaction changed catalogs, and pruned that those were cleaned up before replay could stop.
	changed, pruned bool
}

func newSurvey(b backup, wal walSource, from, to admin.Point) *survey {
	return &survey{
		backup: b, wal: wal, reader: walrec.NewReader(b.Layout, wal.reader(), b.start),
		from: from, to: to, first: from.LSN, last: to.LSN,
		limits: b.Limits, logical: b.Logical, exposure: newExposure(),
		lockers: map[protocol.XID]bool{}, changed: map[walrec.OID]bool{},
	}
}

// readTo surveys the WAL until it has passed pos or last, and is at a place where replay can stop. It reports whether
// the WAL reached that far.
func (s *survey) readTo(ctx context.Context, pos protocol.LSN, progress func(protocol.LSN)) (reached bool, err error) {
	for n := 0; len(s.lockers) > 0 || s.reader.Reached() < pos && (s.last == 0 || s.reader.Reached() < s.last); n++ {
		before := s.reader.Reached()
		record, err := s.reader.Next()
		switch {
		case errors.Is(err, walrec.ErrEnd) && s.wal.atEnd(before):
			return false, nil
		case errors.Is(err, walrec.ErrEnd):
			return false, s.wal.gap(before)
		case err != nil:
			return false, err
		case len(s.stops) >= maxStops:
			return false, protocol.Errorf(protocol.ConfigurationLimitExceeded,
				"the WAL up to %s has over %d cleanups of catalogs", before, maxStops).
				WithHint("Salvage less at a time.")
		}
		s.take(before, record)
		if n%4096 == 0 {
			progress(before)
			if ctx.Err() != nil {
				return false, context.Cause(ctx)
			}
		}
	}
	return true, nil
}

// here returns the latest place where replay can stop, given that the previous record ends at before.
func (s *survey) here(before protocol.LSN) stop {
	if len(s.lockers) > 0 {
		return s.lockedAt
	}
	return stop{at: before, lastCommit: s.lastCommit}
}

// take adds one WAL record to the survey. before is the end of the previous record.
func (s *survey) take(before protocol.LSN, record walrec.Record) {
	event, here := record.Event(s.backup.major), s.here(before)
	if outcome, is := event.(walrec.Outcome); is && outcome.Committed {
		s.findPoints(record.Start, outcome.Time)
	}
	if s.atFirst == 0 && s.first != 0 && s.first < record.End {
		s.atFirst = here.at
	}
	if here.at.Since(s.lastStride) >= strideSize {
		s.stops, s.lastStride = append(s.stops, here), here.at
		if s.ready != 0 && (s.first == 0 || here.at < s.first) {
			s.strides = append(s.strides, here.at)
		}
	}
	s.exposure.wrote(record.XID, record.Start)
	switch e := event.(type) {
	case walrec.Outcome:
		s.takeOutcome(here, record, e)
	case walrec.Running:
		s.takeSnapshot(here, snapshot{Running: e, before: before, end: record.End})
	case walrec.Cleanup:
		s.takeCleanup(here, e)
	case walrec.CatalogLocks:
		s.takeLocks(here, e)
	case walrec.NewFile:
		if _, locks := s.lockers[record.XID]; locks {
			s.lockers[record.XID] = true
		}
	case walrec.BackupEnd:
		if e.Start == s.backup.start {
			s.backup.end = record.End
		}
	default:
		s.takeObstacle(here, event)
	}
}

// takeCleanup plans the stops for a cleanup of catalog rows. A transaction that changed catalogs must be decoded before
// any cleanup, whatever its horizon: it needs the rows that it wrote and deleted again, which no horizon covers.
func (s *survey) takeCleanup(here stop, c walrec.Cleanup) {
	here.database = c.Database
	if len(s.lockers) == 0 && s.changed[c.Database] {
		s.stops = append(s.stops, here)
		delete(s.changed, c.Database)
	}
	for i := range s.undecided {
		each := &s.undecided[i]
		each.pruned = each.pruned || each.changed && each.database == c.Database
	}
	if c.Horizon != 0 {
		s.exposure.cleanedUp(c.Database, c.Horizon)
		here.cleanup = &c
		s.stops = append(s.stops, here)
	}
}

// findPoints sets first and last if a commit is the one that the time in from or to stands for.
func (s *survey) findPoints(commitAt protocol.LSN, at time.Time) {
	s.sawEarlier = s.sawEarlier || at.Before(s.from.Time)
	if s.first == 0 && !at.Before(s.from.Time) {
		s.first = commitAt
	}
	if s.last == 0 && !s.to.Time.IsZero() && at.After(s.to.Time) {
		s.last = commitAt
	}
}

func (s *survey) takeLocks(here stop, locks walrec.CatalogLocks) {
	if len(s.lockers) == 0 && len(locks) > 0 {
		s.lockedAt, s.stops = here, append(s.stops, here)
	}
	for _, xid := range locks {
		if _, known := s.lockers[xid]; !known {
			s.lockers[xid] = false
		}
	}
}

func (s *survey) takeOutcome(here stop, record walrec.Record, o walrec.Outcome) {
	began, locked := s.exposure.ended(o, record.Start), len(s.lockers) > 0
	rewrote := false
	for _, xid := range o.XIDs {
		rewrote = rewrote || s.lockers[xid]
		delete(s.lockers, xid)
	}
	if o.Committed {
		doubtful := admin.Doubtful{XID: o.XIDs[0], CommitLSN: record.Start, CommitTime: o.Time}
		d := doubt{Doubtful: doubtful, end: record.End, alone: !locked}
		s.lastCommit = record.Start
		s.undecided = append(s.undecided,
			commitRecord{doubt: d, database: o.Database, began: began, changed: o.ChangedCatalogs})
		s.changed[o.Database], s.changed[0] = s.changed[o.Database] || o.ChangedCatalogs, s.changed[0] || o.ChangedShared
	}
	if o.Committed && rewrote {
		// A rewrite does not make its own transaction doubtful. It counts for every database, because it may have been of a
		// shared catalog.
		if !s.exposure.affects(o.Database, began) {
			s.undecided[len(s.undecided)-1].began = record.Start
		}
		s.exposure.rewritten(record.Start)
	}
	s.decide(here)
}

// decide adds a stop for each undecided commit that is doubtful. It waits until no catalog is locked, because only then
// is it known how much will have been replayed when those commits are decoded.
func (s *survey) decide(here stop) {
	if len(s.lockers) > 0 {
		return
	}
	for _, c := range s.undecided {
		if s.first != 0 && c.CommitLSN >= s.first && (c.pruned || s.exposure.affects(c.database, c.began)) {
			here.database, here.doubt = c.database, &c.doubt
			s.stops = append(s.stops, here)
		}
	}
	s.undecided = s.undecided[:0]
}

func (s *survey) takeSnapshot(here stop, found snapshot) {
	acceptsQueries := s.open(found.Running)
	usable := acceptsQueries && len(s.lockers) == 0 && s.logical && s.backup.end != 0 && found.before >= s.backup.end
	if len(s.undecided) == 0 {
		s.exposure.forget(found.Oldest, found.before)
	}
	maps.DeleteFunc(s.lockers, func(xid protocol.XID, _ bool) bool { return walrec.Precedes(xid, found.Oldest) })
	s.decide(here)
	if !usable {
		return
	}
	if s.earliest == 0 {
		s.earliest, s.ready = found.end, cmp.Or(s.ready, found.before)
	}
	if s.first != 0 && found.end > s.first {
		return
	}
	s.snapshots = append(s.snapshots, found)
	if len(s.snapshots) > keptSnapshots {
		// Keep the newer half. No slot will begin before those, so the earlier stops matter only if they halt replay.
		s.snapshots = s.snapshots[keptSnapshots/2:]
		byPosition := func(st stop, pos protocol.LSN) int { return cmp.Compare(st.at, pos) }
		passed, _ := slices.BinarySearchFunc(s.stops, s.snapshots[0].before, byPosition)
		halts := slices.DeleteFunc(s.stops[:passed:passed], func(st stop) bool { return st.halt == nil })
		s.stops = append(halts, s.stops[passed:]...)
	}
}

// open tracks how a standby finds its first snapshot in running-transactions records. It reports whether the server
// accepts queries before this record.
func (s *survey) open(r walrec.Running) (before bool) {
	before = s.opened || s.awaited == 0 // The copy of a stopped server needs no record.
	s.opened = s.opened || !r.Overflowed || s.awaited != 0 && !walrec.Precedes(r.Oldest, s.awaited)
	if !s.opened {
		s.awaited = cmp.Or(s.awaited, r.Next)
	}
	return before
}

// takeObstacle adds a stop for an event that replay or decoding cannot get past.
func (s *survey) takeObstacle(here stop, event walrec.Event) {
	switch e := event.(type) {
	case walrec.Parameters:
		for i, limit := range e.Limits {
			s.limits[i] = max(s.limits[i], limit)
		}
		if !e.Optional {
			s.takeObstacle(here, walrec.Decoding{Enabled: e.Logical})
		}
		return
	case walrec.Decoding:
		s.logical = e.Enabled
		if e.Enabled {
			return
		}
		if s.first == 0 || here.at < s.first {
			s.snapshots, s.earliest = nil, 0
			return
		}
		here.halt = refuse("%s was set below logical", s.backup.levelSetting())
	case walrec.DatabaseDrop:
		here.database, here.halt = e.Database, refuse("the database was dropped")
	case walrec.NewTablespace:
		here.halt = refuse("a tablespace was created, " +
			"which the scratch server would create in the same directory of this machine").
			WithHint("Go on from there with a backup that was taken after it.")
	default:
		return
	}
	s.stops = append(s.stops, here)
}

// slotStart returns the latest place at which a slot can be created so that it is consistent by first, and the place
// where it becomes consistent. PostgreSQL needs one running-transactions record without transactions, or else three
// whose transactions do not overlap.
func (s *survey) slotStart() (create, consistent protocol.LSN, found bool) {
	for i := len(s.snapshots) - 1; i >= 0; i-- {
		horizon, seen := s.snapshots[i].Next, 0
		for _, each := range s.snapshots[i:] {
			if walrec.Precedes(each.Oldest, horizon) {
				continue
			}
			horizon, seen = each.Next, seen+1
			if each.Oldest == each.Next || seen == 3 {
				return s.snapshots[i].before, each.end, true
			}
		}
	}
	return 0, 0, false
}
