package gates

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// maxShapeHistories is for how many tables a slot remembers the shapes that it was sent.
const maxShapeHistories = 100_000

// baselineRecord stands for the baseline among the tables whose records are to be stored. No table has that OID.
const baselineRecord protocol.RelationID = 0

// Shapes remembers in which shape a slot's consumer was sent each table. It belongs to the slot and not to a feed, so
// it outlasts connections, changes of feed, and trimming. It is safe for concurrent use.
type Shapes struct {
	// catalog is nil in a gate that is in no set.
	catalog *catalog.Catalog
	gate    catalog.GateID

	// storing orders the writes to the catalog, and guards deleted, which says that the gate is gone from there.
	storing sync.Mutex
	deleted bool

	mu        sync.Mutex
	baseline  feedback.Baseline
	histories map[protocol.RelationID]feedback.ShapeHistory
	// latest is no earlier than any version in histories.
	latest protocol.LSN
	// unstored has the tables whose records are out of date.
	unstored map[protocol.RelationID]bool
}

func newShapes() *Shapes {
	return &Shapes{histories: map[protocol.RelationID]feedback.ShapeHistory{}, unstored: map[protocol.RelationID]bool{}}
}

func (s *Shapes) load(record catalog.Shapes) {
	if record.Table == baselineRecord {
		s.baseline = record.Baseline
	} else {
		s.histories[record.Table] = record.History
		for _, version := range record.History {
			s.latest = max(s.latest, version.Position)
		}
	}
}

// Before is feedback.ShapeHistory.Before. It holds for the items up to the next one that the stream sends.
func (s *Shapes) Before(pos protocol.LSN, table protocol.RelationID) (_ protocol.Shape, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.histories[table].Before(pos, table, s.baseline)
}

// Reshaped is feedback.Reshaped for the item at pos, for which Before must hold.
func (s *Shapes) Reshaped(pos protocol.LSN, shapes []feedback.TableShape) feedback.Tally {
	return feedback.Reshaped(shapes, func(table protocol.RelationID) (protocol.Shape, bool) {
		return s.Before(pos, table)
	})
}

// Note is called before the consumer is sent a change in some shape in the item at pos. Another shape than before is
// stored at once, since after a crash it would count a second time. So is a table's first shape if there is a baseline,
// which would otherwise stand in for it.
func (s *Shapes) Note(pos protocol.LSN, table protocol.RelationID, shape protocol.Shape) {
	s.mu.Lock()
	before, known := s.histories[table].Before(pos+1, table, s.baseline)
	differs := !known || before != shape
	if differs {
		s.histories[table] = s.histories[table].With(feedback.ShapeVersion{Position: pos, Shape: shape})
		s.unstored[table], s.latest = true, max(s.latest, pos)
		s.limitLocked()
	}
	urgent := differs && (known || s.baseline.Position != 0)
	s.mu.Unlock()
	if urgent {
		_ = s.Store() // The slot table's next call of Store tries again, and reports a failure.
	}
}

// Forget takes back what was noted in the item at pos, which is about to go by with a skip.
func (s *Shapes) Forget(pos protocol.LSN) {
	s.mu.Lock()
	found := false
	if pos <= s.latest {
		for table, history := range s.histories {
			found = s.keepLocked(table, history.Without(pos)) || found
		}
	}
	s.mu.Unlock()
	if found {
		_ = s.Store() // As in Note.
	}
}

// keepLocked replaces a table's history by a part of it, and reports whether that is less.
func (s *Shapes) keepLocked(table protocol.RelationID, kept feedback.ShapeHistory) bool {
	switch len(kept) {
	case len(s.histories[table]):
		return false
	case 0:
		delete(s.histories, table)
	default:
		s.histories[table] = kept
	}
	s.unstored[table] = true
	return true
}

// limitLocked forgets the tenth of the tables whose last versions are oldest, if there are too many.
func (s *Shapes) limitLocked() {
	if len(s.histories) <= maxShapeHistories {
		return
	}
	last := func(table protocol.RelationID) protocol.LSN {
		history := s.histories[table]
		return history[len(history)-1].Position
	}
	byAge := func(a, b protocol.RelationID) int { return cmp.Compare(last(a), last(b)) }
	for _, table := range slices.SortedFunc(maps.Keys(s.histories), byAge)[:maxShapeHistories/10] {
		delete(s.histories, table)
		s.unstored[table] = true
	}
}

// HasBaseline reports whether SetBaseline has been called.
func (s *Shapes) HasBaseline() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.baseline.Position != 0
}

// SetBaseline stores the slot's baseline, unless it has one.
func (s *Shapes) SetBaseline(baseline feedback.Baseline) error {
	s.mu.Lock()
	if s.baseline.Position == 0 {
		s.baseline, s.unstored[baselineRecord] = baseline, true
	}
	s.mu.Unlock()
	return s.Store()
}

// CutBack forgets what was learned from a position on, since other items are going to have those positions.
func (s *Shapes) CutBack(pos protocol.LSN) error {
	s.mu.Lock()
	if s.baseline.Position > pos {
		s.baseline, s.unstored[baselineRecord] = s.baseline.CutBack(pos), true
	}
	for table, history := range s.histories {
		s.keepLocked(table, history.Until(pos))
	}
	s.mu.Unlock()
	return s.Store()
}

// Store writes what the catalog lacks.
func (s *Shapes) Store() error {
	s.storing.Lock()
	defer s.storing.Unlock()
	records := s.takeUnstored()
	if len(records) == 0 || s.deleted {
		return nil
	}
	err := s.catalog.PutShapes(records)
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, record := range records {
			s.unstored[record.Table] = true
		}
	}
	return err
}

func (s *Shapes) takeUnstored() (records []catalog.Shapes) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for table := range s.unstored {
		record := catalog.Shapes{Gate: s.gate, Table: table, History: s.histories[table]}
		if table == baselineRecord {
			record.Baseline = s.baseline
		}
		records = append(records, record)
	}
	clear(s.unstored)
	return records
}

// abandon ends the writing to the catalog, before the gate is deleted there.
func (s *Shapes) abandon() {
	s.storing.Lock()
	defer s.storing.Unlock()
	s.deleted = true
}
