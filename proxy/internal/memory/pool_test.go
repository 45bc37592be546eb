package memory

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/walrelay/walrelay/feedback"
)

const budget = feedback.MemoryBudget(feedback.MinMemory)

func TestStreamsThatHaveWaitedLongestLoseWhatTheyParked(t *testing.T) {
	pool, half := NewPool(budget), budget.Parked()/2
	var (
		loans    []*Loan
		released []int
	)
	for i := range 100 { // These are far more than there are turns, so one that a parked stream kept would be missed.
		loans = append(loans, pool.Join(func() { released = append(released, i) }))
		loans[i].Resume()
		loans[i].Park(half)
		loans[0].Resume() // This stream's consumer reads.
		loans[0].Park(half)
	}
	if len(released) != 98 || !slices.IsSorted(released) || slices.Contains(released, 0) {
		t.Errorf("the streams were released in the order %v", released)
	}
	for _, loan := range loans {
		loan.Close()
	}
	if pool.parked != 0 || len(pool.turns) != 0 || pool.streams.Load() != 0 {
		t.Errorf("%d bytes, %d turns and %d streams are left", pool.parked, len(pool.turns), pool.streams.Load())
	}
}

func TestAStreamWaitsForATurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, resumed := NewPool(budget), make(chan *Loan, 100)
		for range budget.Turns() + 1 {
			go func() {
				loan := pool.Join(nil)
				loan.Resume()
				resumed <- loan
			}()
		}
		synctest.Wait()
		if len(resumed) != budget.Turns() {
			t.Errorf("%d streams have a turn", len(resumed))
		}
		(<-resumed).Close()
	})
}
