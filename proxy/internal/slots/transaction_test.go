package slots_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

const segment = st.Segment

// withWAL returns a relay whose WAL log has the segments from 1 up to 5.
func withWAL(t *testing.T) *st.Relay {
	r := st.Open(t)
	r.WriteWAL(4, time.Now())
	return r
}

func TestAFailedTransactionChangesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		readOnly bool
		result   error
	}{
		"the edit fails":  {result: errors.New("refused")},
		"the store fails": {readOnly: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := withWAL(t)
			for _, name := range []protocol.SlotName{"moved", "dropped", "forgotten"} {
				r.Add(st.Physical(name, 3*segment))
			}
			r.Drop("forgotten")
			if c.readOnly {
				r.RestartReadOnly()
			}
			state := func() []any {
				return []any{r.Slots.List(), r.Slots.Dropped(), r.Claims.Needs(), r.Audited(), r.Logs.Len(), r.Stored("moved")}
			}
			before, edited := state(), r.Slots.Edited()

			err := r.Slots.Update(t.Context(), commit.Mirrored, func(tx *slots.Tx) error {
				tx.Slot("moved").Flushed = 2 * segment
				tx.ForgetDropped(tx.Dropped()[0])
				tx.Log(zap.InfoLevel, "done")
				_, err := tx.Add(st.Physical("added", segment), feedback.SlotCreate)
				return errors.Join(err, tx.Slot("dropped").Drop(slots.Dropper{}), c.result)
			})

			st.Equal(t, "the transaction failed", err != nil, true)
			st.Equal(t, "state", state(), before)
			st.Equal(t, "the jobs were woken", notify.Fired(edited), false)
		})
	}
}

func TestAStreamWhoseStartIsNotStoredHasNoLease(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 3*segment))
	r.RestartReadOnly()

	_, err := r.Slots.LeasePhysical(st.NewConsumer().Client, protocol.StartPhysical{Slot: "s", Start: segment})

	st.Equal(t, "the lease was refused", err != nil, true)
	st.Equal(t, "streams", len(r.Slots.Streams()), 0)
	st.Equal(t, "the slot's user", r.Slots.Describe("s").User, nil)
}

// duringStore runs a transaction, and calls act after its edit has run and before it counts. Nothing can hold a write
// to the catalog, so act races with that write, and each attempt that it loses is followed by reset and another.
func duringStore(t *testing.T, r *st.Relay, edit func(*slots.Tx) error, act, reset func()) {
	t.Helper()
	for attempt := range 1000 {
		marker := protocol.SlotName(fmt.Sprint("marker", attempt))
		var actor sync.WaitGroup
		inTime := false
		r.Update(func(tx *slots.Tx) error {
			actor.Go(func() {
				r.Slots.Record(marker) // This waits for the table's lock, and so for the edit's end.
				act()
				inTime = r.Slots.Record(marker).Phase == feedback.SlotAbsent
			})
			tx.Audit(catalog.AuditEntry{What: strings.Repeat("a slow write ", 10_000)})
			_, err := tx.Add(st.Physical(marker, 0), feedback.SlotCreate)
			return errors.Join(err, edit(tx))
		})
		actor.Wait()
		if inTime {
			return
		}
		reset()
	}
	t.Fatal("the table was never free while a transaction was being stored")
}

func TestProgressDuringAStoreIsKept(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 2*segment))
	consumer, pos := r.Stream("s", 2*segment), 2*segment

	duringStore(t, r, func(tx *slots.Tx) error {
		tx.Slot("s").Mirror = true
		return nil
	}, func() {
		pos += 8
		st.Is(t, "report", consumer.Confirm(pos), nil)
	}, func() {})

	st.Equal(t, "position", r.Slots.Record("s").Flushed, pos)
	st.Equal(t, "the transaction's own change", r.Slots.Record("s").Mirror, true)
	st.Equal(t, "what a crash would need", r.Claims.Needs()[0].Oldest, pos-8)
	st.Must(t, r.Slots.Store())
	st.Equal(t, "stored position", r.Stored("s").Flushed, pos)
}

func TestProgressDuringAStoreDoesNotUndoTheTransaction(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 3*segment))
	consumer := r.Stream("s", 3*segment)
	reset := func() { st.Must(t, errors.Join(consumer.Confirm(3*segment), r.Slots.Store())) }

	duringStore(t, r, func(tx *slots.Tx) error {
		tx.Slot("s").Flushed = 2 * segment
		return nil
	}, func() { st.Is(t, "report", consumer.Confirm(4*segment), nil) }, reset)

	st.Equal(t, "position", r.Slots.Record("s").Flushed, 2*segment)
}

func TestATemporarySlotWhoseOwnerLeavesDuringAStoreStaysGone(t *testing.T) {
	r, owner := withWAL(t), st.NewConsumer().Client
	create := func() {
		st.Must(t, r.Commands.Create(t.Context(), owner, protocol.CreateSlot{Name: "s", Temporary: true}))
	}
	create()

	duringStore(t, r, func(tx *slots.Tx) error {
		tx.Slot("s").Flushed = segment
		return nil
	}, func() { r.Commands.DropTemporary(owner) }, create)

	st.Equal(t, "record", r.Slots.Record("s"), catalog.Slot{})
}

func TestTheTableIsFreeWhileACommitWaitsForTheMirror(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("other", 2*segment))
	waiting, answer, done := make(chan struct{}), make(chan error), make(chan error)
	r.Mirror.Answer = func() error {
		close(waiting)
		return <-answer
	}
	go func() { done <- r.Commands.Create(t.Context(), nil, protocol.CreateSlot{Name: "s"}) }()
	<-waiting

	// These calls take each of the table's locks, so the test hangs if the commit has one.
	consumer := r.Stream("other", 2*segment)
	st.Must(t, errors.Join(consumer.Confirm(3*segment), r.Slots.Expire()))
	st.Equal(t, "the other slot's stored position", r.Stored("other").Flushed, 3*segment)
	st.Equal(t, "the new slot's phase", r.Slots.Record("s").Phase, feedback.SlotOwned)

	answer <- nil
	st.Must(t, <-done)
}

func TestANewSlotReplacesOnlyATombstoneThatNeedsNoMoreWork(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("owned", segment))
	r.Add(st.Physical("dropping", segment), feedback.SlotTakeOver, feedback.SlotDrop)
	r.Add(st.Physical("released", segment), feedback.SlotCreate, feedback.SlotRelease, feedback.SlotHandOver)
	create := func(name protocol.SlotName) error {
		return r.Commands.Create(t.Context(), nil, protocol.CreateSlot{Name: name})
	}

	st.Refused(t, "over a slot", create("owned"), protocol.DuplicateObject)
	st.Refused(t, "over a slot whose namesake is still to be dropped", create("dropping"), protocol.DuplicateObject)
	st.Must(t, create("released"))
	st.Equal(t, "stored phase", r.Stored("released").Phase, feedback.SlotOwned)
}

func TestOpenRefusesASlotWhoseFeedIsMissing(t *testing.T) {
	r := st.Open(t)
	broken := st.Logical("s", 100, r.AddFeed("p", 200).ID, feedback.Leg{Feed: 9, Until: 200})
	st.Must(t, r.Spool.Catalog().ChangeSlots(catalog.SlotChanges{Put: []catalog.Slot{broken}}))

	_, err := slots.Open(slots.Options{Config: &r.Config, Catalog: r.Spool.Catalog(), Feeds: r.Feeds, Now: time.Now})

	st.Equal(t, "error", fmt.Sprint(err), `the catalog is damaged: slot "s" needs feed 9, which is missing`)
}
