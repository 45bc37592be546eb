package attach

import (
	"context"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/rekey"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
)

// newAttacher returns the attacher of a relay in an outage.
func newAttacher(t *testing.T, r *st.Relay) Attacher {
	conns := cluster.NewControl(clustertest.Open(t, r))
	streams := logical.New(logical.Options{Dialer: clustertest.Dialer(t, "walrelay"), WAL: r.Spool.WAL(), Log: r.Log})
	return Attacher{
		TakeOver: true, Names: st.Names{}, Slots: r.Slots, Feeds: r.Feeds,
		Mover: move.New(move.Options{Slots: r.Slots, Feeds: r.Feeds, Control: conns, Log: r.Log}),
		Changer: &rekey.Changer{
			Slots: r.Slots, Copies: slots.NewTableCopies(r.Slots), Feeds: r.Feeds, Streams: streams, Control: conns,
			Creator: &upkeep.Creator{},
		},
	}
}

// visit begins and ends a stream of a publication.
func visit(ctx context.Context, a Attacher, name protocol.SlotName, publication string) error {
	lease, err := a.Logical(ctx, st.NewConsumer().Client, name, st.Key(publication), 0)
	if err == nil {
		lease.Close()
	}
	return err
}

func TestOnlyAStreamThatNeedsAJobWaitsForItsSlotsLock(t *testing.T) {
	r := st.Open(t)
	a, id := newAttacher(t, r), r.AddFeed("p", 100).ID
	r.Add(st.Logical("owned", 100, id))
	r.Add(st.Logical("taking_over", 100, id), feedback.SlotTakeOver)
	r.Add(st.Logical("releasing", 100, id), feedback.SlotCreate, feedback.SlotRelease)
	for _, name := range []protocol.SlotName{"owned", "taking_over", "releasing", "new"} {
		r.Slots.TryLock(name)
	}

	st.Is(t, "an owned slot", visit(st.Impatient(), a, "owned", "p"), nil)
	st.Is(t, "a slot that is being taken over", visit(st.Impatient(), a, "taking_over", "p"), nil)
	st.Is(t, "a slot that is being released", visit(st.Impatient(), a, "releasing", "p"), st.ErrWouldWait)
	st.Is(t, "a change of key", visit(st.Impatient(), a, "owned", "q"), st.ErrWouldWait)
	st.Is(t, "a takeover", visit(st.Impatient(), a, "new", "p"), st.ErrWouldWait)
}

func TestAChangeOfKeyNeedsNoUpstreamIfTheSpoolHasTheBacklog(t *testing.T) {
	r := st.Open(t)
	a, old, next := newAttacher(t, r), r.AddFeed("p", 100).ID, r.AddFeed("q", 100).ID
	r.Add(st.Logical("s", 100, old))

	st.Must(t, visit(t.Context(), a, "s", "q"))
	st.Equal(t, "the feed, and the spare one", r.Stored("s").Feeds(), []feedback.FeedID{next, old})

	st.Must(t, visit(t.Context(), a, "s", "p"))
	st.Equal(t, "those after a change back", r.Stored("s").Feeds(), []feedback.FeedID{old, next})
}

func TestAFailedChangeOfKeyLeavesTheSlotAsItWas(t *testing.T) {
	r := st.Open(t)
	a, old := newAttacher(t, r), r.AddFeed("p", 100)
	r.AddFeed("whole", 100)
	r.AddFeed("late", 200)
	r.Add(st.Logical("s", 100, old.ID))

	st.Refused(t, "to a feed without the backlog", visit(t.Context(), a, "s", "late"), protocol.ConnectionFailure)
	r.Mirror.Leave()
	st.Is(t, "without the mirror", visit(t.Context(), a, "s", "whole"), st.ErrNoMirror)

	st.Equal(t, "feeds", r.Stored("s").Feeds(), []feedback.FeedID{old.ID})
	st.Is(t, "a stream with the old key", visit(t.Context(), a, "s", "p"), nil)
	st.Equal(t, "the slot and its feed are free", r.Slots.TryLock("s") != nil && old.TryLock() != nil, true)
}

func TestAnOutageNeverSaysThatASlotDoesNotExist(t *testing.T) {
	r := st.Open(t)
	a := newAttacher(t, r)
	r.Add(st.Physical("here", st.Segment))
	r.Add(st.Physical("released", st.Segment), feedback.SlotCreate, feedback.SlotRelease, feedback.SlotHandOver)
	physical := func(name protocol.SlotName) error {
		_, err := a.Physical(t.Context(), st.NewConsumer().Client, protocol.StartPhysical{Slot: name, Timeline: 1})
		return err
	}

	for _, name := range []protocol.SlotName{"", "here", "released"} {
		st.Is(t, "the slot "+string(name), physical(name), nil)
	}
	st.Refused(t, "an unknown physical slot", physical("unknown"), protocol.ConnectionFailure)
	st.Is(t, "an unknown logical slot", visit(t.Context(), a, "unknown", "p"), slots.ErrNotHere)
	st.Refused(t, "a name that no slot can have", physical("No Name"), protocol.UndefinedObject)
	st.Refused(t, "the relay's own slot", physical("walrelay"), protocol.ObjectInUse)
	st.Refused(t, "a feed's own slot", visit(t.Context(), a, "walrelay_f1", "p"), protocol.ObjectInUse)
	a.TakeOver = false
	st.Is(t, "without takeovers", physical("unknown"), slots.ErrNotHere)
}
