package move

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
	"github.com/walrelay/walrelay/spool/catalog"
)

var operator = slots.Dropper{Actor: audit.Actor{Who: "operator"}}

// newMover returns the mover of a relay in an outage.
func newMover(t *testing.T, r *st.Relay) *Mover {
	down := clustertest.Open(t, r)
	return New(Options{
		Slots: r.Slots, Moves: slots.NewMoves(r.Slots), Names: st.Names{}, Feeds: r.Feeds, Cluster: down,
		Control: cluster.NewControl(down), ConfirmHorizon: func(context.Context) error { return nil }, Log: r.Log,
	})
}

func TestADropWaitsForTheMirrorAndKeepsTheFeedForARestore(t *testing.T) {
	r := st.Open(t)
	m, feed := newMover(t, r), r.AddFeed("p", 100)
	r.Add(st.Logical("s", 100, feed.ID))
	var retirable []bool
	r.Mirror.Answer = func() error {
		retirable = append(retirable, feed.TryLock() != nil)
		return nil
	}

	st.Must(t, m.Drop(t.Context(), operator, protocol.DropSlot{Name: "s"}))

	st.Equal(t, "whether the feed could be retired, at each wait", retirable, []bool{false})
	st.Equal(t, "the feed lingers", feed.Record().KeepUntil.After(time.Now().Add(r.Config.Spool.Retain/2)), true)
}

func TestADropCanWaitForTheStreamToEnd(t *testing.T) {
	r := st.Open(t)
	m := newMover(t, r)
	r.Add(st.Physical("s", st.Segment))
	consumer, waiting := r.Stream("s", st.Segment), protocol.DropSlot{Name: "s", Wait: true}

	st.Refused(t, "without WAIT", m.Drop(t.Context(), operator, protocol.DropSlot{Name: "s"}), protocol.ObjectInUse)
	st.Is(t, "with WAIT", m.Drop(st.Impatient(), operator, waiting), st.ErrWouldWait)
	go consumer.Close()
	st.Must(t, m.Drop(t.Context(), operator, waiting))
	st.Equal(t, "stored phase", r.Stored("s").Phase, feedback.SlotAbsent)
}

func TestADropInMidMoveOutlastsAnOutageAndACrash(t *testing.T) {
	r := st.Open(t)
	r.Add(st.Physical("s", st.Segment), feedback.SlotTakeOver)

	st.Must(t, newMover(t, r).Drop(t.Context(), operator, protocol.DropSlot{Name: "s"}))

	r.Restart()
	m := newMover(t, r)
	st.Equal(t, "moves that are due", m.due(), []protocol.SlotName{"s"})
	st.Equal(t, "slots", len(r.Slots.List()), 0)
	st.Refused(t, "a second drop", m.Drop(t.Context(), operator, protocol.DropSlot{Name: "s"}), protocol.UndefinedObject)
	st.Refused(t, "a takeover", m.TakeOverLogical(t.Context(), "s", st.Key("p"), 0), protocol.UndefinedObject)
}

func TestAClientsDropOfAReleasedSlotGoesOnToTheUpstream(t *testing.T) {
	r := st.Open(t)
	m := newMover(t, r)
	for by, want := range map[slots.Dropper]error{operator: nil, st.NewConsumer().Dropper(): slots.ErrNotHere} {
		r.Add(st.Physical("s", st.Segment), feedback.SlotCreate, feedback.SlotRelease, feedback.SlotHandOver)

		st.Is(t, by.Actor.Who, m.Drop(t.Context(), by, protocol.DropSlot{Name: "s"}), want)

		st.Equal(t, "stored phase", r.Stored("s").Phase, feedback.SlotAbsent)
	}
}

func TestAnOriginalIsNotTouchedUntilTheMirrorAndTheUpstreamHoldItsClaims(t *testing.T) {
	r, errHorizon := st.Open(t), errors.New("the upstream does not hold the xmin")
	r.WriteWAL(1, time.Now())
	m := newMover(t, r)
	r.Add(st.Physical("s", st.Segment), feedback.SlotTakeOver)
	consumer := r.Stream("s", st.Segment)
	st.Is(t, "before the consumer has reported", m.advance(t.Context(), "s", nil), nil)
	st.Must(t, consumer.Confirm(2*st.Segment))
	confirm := m.ConfirmHorizon
	m.ConfirmHorizon = func(context.Context) error { return errHorizon }

	r.Mirror.Leave()
	st.Is(t, "without the mirror", m.advance(t.Context(), "s", nil), st.ErrNoMirror)
	r.Mirror.Answer = nil
	st.Is(t, "without the xmin", m.advance(t.Context(), "s", nil), errHorizon)
	st.Is(t, "again without the xmin", m.advance(t.Context(), "s", nil), errHorizon)
	st.Equal(t, "note", r.Slots.Describe("s").Note, errHorizon.Error())
	st.Equal(t, "warnings, one for each cause", r.Logged("held up"), 2)
	m.ConfirmHorizon = confirm
	st.Refused(t, "with both", m.advance(t.Context(), "s", nil), protocol.ConnectionFailure)
	st.Equal(t, "stored position", r.Stored("s").Flushed, 2*st.Segment)
}

func TestARestingMoveIsDueAgainAtANewStreamOrPhase(t *testing.T) {
	r := st.Open(t)
	m := newMover(t, r)
	r.Add(st.Logical("s", 100, r.AddFeed("p", 100).ID), feedback.SlotTakeOver)
	rest := func() {
		st.Refused(t, "attempt", m.advance(t.Context(), "s", nil), protocol.ConnectionFailure)
		last := m.attempts["s"]
		last.retryAt = last.retryAt.Add(time.Hour) // However slow the test is, the pause is not over.
		m.attempts["s"] = last
		st.Equal(t, "moves that are due after an attempt", len(m.due()), 0)
	}

	rest()
	r.Stream("s", 0)
	st.Equal(t, "moves that are due at a new stream", len(m.due()), 1)
	rest()
	st.Must(t, m.step(t.Context(), "s", feedback.SlotRelease, feedback.Namesake{}))
	st.Equal(t, "moves that are due in a new phase", len(m.due()), 1)
}

func TestMovesGoSideBySideAndPassALockedSlot(t *testing.T) {
	r := st.Open(t)
	m := newMover(t, r)
	for i := range maxBackground + 1 {
		r.Add(st.Physical(protocol.SlotName(fmt.Sprint("s", i)), st.Segment), feedback.SlotTakeOver, feedback.SlotDrop)
	}
	defer r.Slots.TryLock("s0")()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var arrived atomic.Int32
	m.ConfirmHorizon = func(ctx context.Context) error {
		count := arrived.Add(1)
		if count == maxBackground {
			stop()
		}
		<-ctx.Done()
		return ctx.Err()
	}

	m.Run(ctx) // The test hangs unless all the moves are under way at once.

	st.Equal(t, "moves that were begun", arrived.Load(), maxBackground)
}

func TestAReleaseThatCannotBeginChangesNothing(t *testing.T) {
	r := st.Open(t)
	m, id := newMover(t, r), r.AddFeed("p", 100).ID
	r.Add(st.Physical("standby", st.Segment))
	r.Add(catalog.Slot{Name: "invalidated", Invalidated: true})
	r.Add(st.Logical("paused", 100, id))
	pause(t, r, "paused")
	st.Must(t, r.Commands.Create(t.Context(), st.NewConsumer().Client, protocol.CreateSlot{Name: "temp", Temporary: true}))
	for name, want := range map[protocol.SlotName]protocol.SQLState{
		"standby":     protocol.ConnectionFailure,
		"invalidated": protocol.ObjectNotInPrerequisiteState,
		"paused":      protocol.ObjectNotInPrerequisiteState,
		"temp":        protocol.ObjectNotInPrerequisiteState,
	} {
		st.Refused(t, string(name), m.Release(t.Context(), name), want)
		st.Equal(t, "phase of "+string(name), r.Slots.Record(name).Phase, feedback.SlotOwned)
	}
}

func pause(t *testing.T, r *st.Relay, name protocol.SlotName) {
	st.Must(t, r.Slots.Describe(name).Queue.Edit(t.Context(), operator.Actor, func(d *gates.Draft) error {
		d.Gate = d.Pause()
		return nil
	}))
}

func TestAForwardedStreamIsRecordedFirstAndNeverPassesAPause(t *testing.T) {
	r := st.Open(t)
	m := newMover(t, r)
	r.Add(st.Logical("released", 100, 0), feedback.SlotCreate, feedback.SlotRelease, feedback.SlotHandOver)
	st.Must(t, r.Commands.NoteCreated("paused", "postgres"))
	pause(t, r, "paused")
	var forwardedIn []feedback.SlotPhase
	forward := func(name protocol.SlotName) error {
		return m.Forward(t.Context(), Forwarding{
			Client: st.NewConsumer().Client, Slot: name, Database: "postgres",
			Run: func(func()) (*protocol.Error, error) {
				forwardedIn = append(forwardedIn, r.Stored(name).Phase)
				return nil, nil
			},
		})
	}

	st.Refused(t, "a paused slot", forward("paused"), protocol.ConnectionFailure)
	st.Is(t, "a released slot", forward("released"), nil)

	st.Equal(t, "stored phases during the streams", forwardedIn, []feedback.SlotPhase{feedback.SlotForwarded})
	st.Equal(t, "phase while the namesake's position is unknown", r.Stored("released").Phase, feedback.SlotForwarded)
	st.Equal(t, "streams", len(r.Slots.Streams()), 0)
}
