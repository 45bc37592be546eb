package slots_test

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

// copyWorld has the slot a, whose consumer has gone from the publication p to q without copying the table that q adds.
type copyWorld struct {
	*st.Relay
	t    *testing.T
	p, q *feeds.Feed
}

var addedTable = protocol.QualifiedName{Schema: "public", Name: "added"}

func newCopyWorld(t *testing.T) copyWorld {
	r := st.Open(t)
	w := copyWorld{Relay: r, t: t, p: r.AddFeed("p", queuetest.End(0)), q: r.AddFeed("q", queuetest.End(5))}
	r.Commit(w.p, 1, 5, time.Now())
	w.addLacking("a")
	return w
}

func (w copyWorld) addLacking(name protocol.SlotName) {
	fit := &feedback.Fit{Missing: []protocol.QualifiedName{addedTable}}
	w.Add(st.Logical(name, queuetest.End(1), w.q.ID, feedback.Leg{Feed: w.p.ID, Until: queuetest.End(5), Fit: fit}))
	w.connect(name, "q")
}

func clientOnTheHost() *slots.Client {
	return &slots.Client{Host: "10.0.0.1", Terminate: func(error) {}}
}

func (w copyWorld) connect(name protocol.SlotName, publication string) {
	lease, err := w.Slots.LeaseLogical(w.t.Context(), clientOnTheHost(), name, st.Key(publication))
	st.Must(w.t, err)
	lease.Close()
}

// beginCopy begins a copy of the added table, by the subscription that the slot's name shows.
func (w copyWorld) beginCopy(slot protocol.SlotName) (finish func()) {
	c := slots.NewTableCopies(w.Slots).Begin(clientOnTheHost(), slot, "postgres")
	c.Taken(queuetest.End(6))
	return func() {
		st.Must(w.t, c.Copied(addedTable, []string{"q"}))
		c.End()
	}
}

func (w copyWorld) expectHold(name protocol.SlotName) {
	w.t.Helper()
	queue, err := w.Slots.Queue(name)
	st.Must(w.t, err)
	source, err := queue.Locate(queuetest.End(1))
	st.Must(w.t, err)
	if source.Gap(queuetest.End(1)).Cause == "" {
		w.t.Errorf("slot %s passes a backlog that lacks a table which its consumer never copied; its subscription is %q",
			name, w.Slots.Record(name).Subscription)
	}
}

const copyOfB protocol.SlotName = "pg_200_sync_16384_7000000000000000002"

func TestAnotherSubscriptionsCopyDoesNotEndAHold(t *testing.T) {
	t.Run("the other slot has the new publications", func(t *testing.T) {
		w := newCopyWorld(t)
		w.addLacking("b")
		w.beginCopy(copyOfB)()
		w.expectHold("a")
	})
	t.Run("the other slot has yet to reconnect", func(t *testing.T) {
		w := newCopyWorld(t)
		b := st.Logical("b", queuetest.End(5), w.p.ID)
		b.Subscription = copyOfB.Subscription()
		w.Add(b)
		w.connect("b", "p")
		w.beginCopy(copyOfB)()
		w.expectHold("a")
	})
	t.Run("the other slot is dropped during its copy", func(t *testing.T) {
		w := newCopyWorld(t)
		w.addLacking("b")
		finish := w.beginCopy(copyOfB)
		w.Drop("b")
		finish()
		w.expectHold("a")
	})
	t.Run("the other stream is tunnelled, and ends during its copy", func(t *testing.T) {
		w := newCopyWorld(t)
		end := slots.NewTableCopies(w.Slots).NoteTunnelled(clientOnTheHost(), st.Key("q"))
		finish := w.beginCopy(copyOfB)
		end()
		finish()
		w.expectHold("a")
	})
}

func TestTheCopyOfASlotHasNoCreditForTableCopies(t *testing.T) {
	w := newCopyWorld(t)
	w.beginCopy("pg_100_sync_16384_7000000000000000001")()
	st.Equal(t, "the original's credit", w.Slots.Record("a").Logical.Copied[addedTable], queuetest.End(6))

	st.Must(t, w.Commands.Copy(t.Context(), clientOnTheHost(), slots.Copy{From: "a", To: "other", Logical: true}))

	w.expectHold("other")
}

// changeKey makes the transaction that jobs/rekey makes.
func (w copyWorld) changeKey(name protocol.SlotName) error {
	return w.Slots.Update(w.t.Context(), commit.Confirmed, func(tx *slots.Tx) error {
		d := tx.Slot(name)
		d.Reroute(func(next *catalog.Subscription) { next.Route = feedback.Route{Feed: w.q.ID} })
		d.CreditCopies(true)
		return nil
	})
}

func TestOneSlotsChangeOfKeyDoesNotConfirmAnothers(t *testing.T) {
	w := newCopyWorld(t)
	for _, name := range []protocol.SlotName{"b", "c"} {
		w.Add(st.Logical(name, queuetest.End(5), w.p.ID))
		w.connect(name, "p")
	}
	waits := 0
	w.Mirror.Answer = func() error {
		waits++
		switch waits {
		case 1, 3: // The waits before the changes of c and of b.
			return nil
		case 2: // The mirror has c's change. Before c's job hears of that, b changes, and the mirror leaves.
			st.Is(t, "b's change", w.changeKey("b"), st.ErrNoMirror)
			return nil
		}
		return st.ErrNoMirror
	}
	st.Must(t, w.changeKey("c"))

	_, err := w.Slots.LeaseLogical(t.Context(), clientOnTheHost(), "b", st.Key("q"))

	st.Is(t, "b's next stream", err, st.ErrNoMirror)
}
