package slots_test

import (
	"errors"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func drop(t *testing.T, r *st.Relay, name protocol.SlotName, by slots.Dropper) error {
	return r.Slots.Update(t.Context(), commit.Local, func(tx *slots.Tx) error { return tx.Slot(name).Drop(by) })
}

func TestADroppedSlotIsRememberedWithItsGateForAsLongAsTheSpoolRetains(t *testing.T) {
	r := withWAL(t)
	id := r.AddFeed("p", 100).ID
	r.Add(catalog.Slot{Name: "standby", Flushed: 2 * segment, Horizon: protocol.Horizon{Xmin: 700}})
	r.Add(st.Logical("subscriber", 100, id))
	st.Must(t, pause(t, r, "subscriber"))
	storedGates := func() int {
		all, err := r.Spool.Catalog().Gates()
		st.Must(t, err)
		return len(all)
	}

	r.Drop("standby")
	r.Drop("subscriber")
	r.Restart()
	st.Must(t, r.Slots.Expire())

	st.Equal(t, "slots", len(r.Slots.List()), 0)
	st.Equal(t, "needs", r.Claims.Needs(), slots.Needs{0: {Restorable: 2 * segment}, id: {Restorable: 100}})
	st.Equal(t, "claims on the upstream", r.Claims.Summary(), feedback.Summary{})
	st.Equal(t, "the xmin that a restore would bring back", r.Slots.Dropped()[0].Horizon, protocol.Horizon{})
	st.Equal(t, "gates", storedGates(), 1)
	r.Pass(r.Config.Spool.Retain + time.Minute)
	st.Must(t, r.Slots.Expire())
	r.Restart()
	st.Equal(t, "needs in the end", r.Claims.Needs(), slots.Needs{})
	st.Equal(t, "gates in the end", storedGates(), 0)
}

func TestSomeDropsAreForGood(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("purged", segment))
	r.Add(st.Physical("unreserved", 0))
	r.Add(st.Physical("not_retained", segment))

	st.Must(t, drop(t, r, "purged", slots.Dropper{Purge: true}))
	r.Drop("unreserved")
	r.Config.Spool.Retain = 0
	st.Must(t, r.Slots.Apply(&r.Config))
	r.Drop("not_retained")

	st.Equal(t, "slots, and dropped slots", len(r.Slots.List())+len(r.Slots.Dropped()), 0)
	st.Equal(t, "audit log", r.Audited(), []string{"drop", "drop", "drop"})
}

func TestADropIsToldWhenItsSlotIsIdle(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", segment))
	consumer := r.Stream("s", segment)

	inUse, refused := errors.AsType[slots.InUseError](drop(t, r, "s", slots.Dropper{}))

	if !refused {
		t.Fatal("a slot that is streaming was not refused as in use")
	}
	st.Refused(t, "the client's error", inUse, protocol.ObjectInUse)
	st.Equal(t, "idle while it streams", notify.Fired(inUse.Idle), false)
	consumer.Close()
	st.Equal(t, "idle afterwards", notify.Fired(inUse.Idle), true)
}

func TestAQueueDoesNotFollowItsNameToANewSlot(t *testing.T) {
	r := st.Open(t)
	id := r.AddFeed("p", 100).ID
	r.Add(st.Logical("s", 100, id))
	old, err := r.Slots.Queue("s")
	st.Must(t, err)

	r.Drop("s")
	r.Add(st.Logical("s", 100, id))

	_, err = old.Span()
	st.Refused(t, "the old queue", err, protocol.UndefinedObject)
}
