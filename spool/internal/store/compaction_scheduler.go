package store

import (
	"sync"

	"github.com/cockroachdb/pebble/v2"
)

// serialScheduler lets one database run one compaction at a time.
//
// Pebble's default scheduler wakes ten times a second for each database, in case the permitted number of compactions
// has changed. Here that number is always one, so this scheduler needs neither a timer nor a goroutine.
type serialScheduler struct {
	// offers counts the calls of db.Schedule that are under way.
	offers sync.WaitGroup

	// mu is never held during a call of db, because Pebble calls TrySchedule under its own lock.
	mu sync.Mutex
	// db is nil while the database is not open.
	db pebble.DBForCompaction
	// busy says that a compaction is running, or that its turn is being offered to the next one.
	busy bool
	// refused says that TrySchedule has refused a compaction since the last offer began. Pebble does not ask again
	// after a refusal: it waits for an offer.
	refused bool
}

var (
	_ pebble.CompactionScheduler   = (*serialScheduler)(nil)
	_ pebble.CompactionGrantHandle = (*serialScheduler)(nil)
)

// Register is called by Pebble when it opens the database.
func (s *serialScheduler) Register(_ int, db pebble.DBForCompaction) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.db = db
}

// Unregister is called by Pebble when it closes the database. No call of the database follows its return.
func (s *serialScheduler) Unregister() {
	s.mu.Lock()
	s.db = nil
	s.mu.Unlock()
	s.offers.Wait()
}

// TrySchedule permits a compaction unless one is running.
func (s *serialScheduler) TrySchedule() (bool, pebble.CompactionGrantHandle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.busy || s.db == nil {
		s.refused = true
		return false, nil
	}
	s.busy = true
	return true, s
}

// Done is called by Pebble at the end of a compaction. It offers the turn to any compaction that is waiting.
func (s *serialScheduler) Done() {
	for db := s.beginOffer(true); db != nil; db = s.beginOffer(false) {
		accepted := db.Schedule(s)
		s.offers.Done()
		if accepted {
			return
		}
	}
}

// beginOffer returns the database to offer the turn to, or frees the turn and returns nil. An offer that the database
// has declined is repeated only if a compaction was refused meanwhile, which would otherwise wait for ever.
func (s *serialScheduler) beginOffer(first bool) pebble.DBForCompaction {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.db == nil || !first && !s.refused {
		s.busy = false
		return nil
	}
	s.refused = false
	s.offers.Add(1)
	return s.db
}

// The remaining methods serve schedulers that vary the number of compactions, or pace them.

func (*serialScheduler) UpdateGetAllowedWithoutPermission()                {}
func (*serialScheduler) Started()                                          {}
func (*serialScheduler) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (*serialScheduler) CumulativeStats(pebble.CompactionGrantHandleStats) {}
