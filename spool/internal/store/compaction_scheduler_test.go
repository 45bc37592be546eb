package store

import (
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"
)

// scriptedDB answers each offer of a scheduler by calling answer with the offer's number.
type scriptedDB struct {
	pebble.DBForCompaction
	offers int
	answer func(offer int) bool
}

func (db *scriptedDB) Schedule(pebble.CompactionGrantHandle) bool {
	db.offers++
	return db.answer(db.offers)
}

func expectGrant(t *testing.T, s *serialScheduler, want bool) {
	t.Helper()
	if got, _ := s.TrySchedule(); got != want {
		t.Errorf("a compaction is permitted: %t, want %t", got, want)
	}
}

func TestCompactionsTakeTurns(t *testing.T) {
	s := new(serialScheduler)
	s.Register(1, &scriptedDB{answer: func(offer int) bool { return offer == 1 }})
	expectGrant(t, s, true)
	expectGrant(t, s, false)
	s.Done() // The waiting compaction takes the turn.
	expectGrant(t, s, false)
	s.Done()
	expectGrant(t, s, true)
}

func TestACompactionRefusedDuringAnOfferGetsTheNext(t *testing.T) {
	s := new(serialScheduler)
	db := &scriptedDB{answer: func(offer int) bool {
		expectGrant(t, s, false)
		return offer == 2
	}}
	s.Register(1, db)
	expectGrant(t, s, true)
	s.Done()
	if db.offers != 2 {
		t.Errorf("got %d offers, want 2", db.offers)
	}
}

func TestClosingWaitsForAnOfferAndEndsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, answers, closed := new(serialScheduler), make(chan bool), make(chan struct{})
		s.Register(1, &scriptedDB{answer: func(int) bool { return <-answers }})
		expectGrant(t, s, true)
		go s.Done()
		synctest.Wait()
		go func() {
			s.Unregister()
			close(closed)
		}()
		synctest.Wait()
		select {
		case <-closed:
			t.Error("Unregister returned during a call of the database")
		default:
		}
		answers <- true
		<-closed
		s.Done() // A further offer would block.
		expectGrant(t, s, false)
	})
}

func TestPebbleCompactsUnderTheSerialScheduler(t *testing.T) {
	options := Environment{Log: zap.NewNop(), Fresh: true}.Options(CatalogMemTableSize)
	options.FS = vfs.NewMem()
	db, err := pebble.Open("", options)
	must(t, err)
	defer func() { must(t, db.Close()) }()
	// The rounds outnumber the overlapping tables at which Pebble stops writes until a compaction has run.
	for round := range 100 {
		must(t, db.Set(fmt.Append(nil, round%2), fmt.Append(nil, round), pebble.NoSync))
		must(t, db.Flush())
	}
	must(t, db.Compact(t.Context(), []byte("0"), []byte("9"), true))
	if metrics := db.Metrics(); metrics.Compact.Count < 2 || metrics.Levels[0].TablesCount != 0 {
		t.Errorf("%d compactions left %d tables in level 0", metrics.Compact.Count, metrics.Levels[0].TablesCount)
	}
}
