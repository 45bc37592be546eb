package slots_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestATunnelledSlotKeepsItsReasonAcrossARestart(t *testing.T) {
	r := st.Open(t)
	stay := catalog.Stay{Stay: feedback.Stay{Reason: feedback.StayNoLogin}, Key: new(st.Key("p"))}
	for range 3 {
		st.Must(t, slots.NewMoves(r.Slots).NoteTunnelled("s", "postgres", stay))
	}
	st.Equal(t, "lines in the log", r.Logged("stays on the upstream"), 1)

	r.Restart()

	record := slots.NewMoves(r.Slots).OnUpstream()["s"]
	st.Equal(t, "phase", record.Phase, feedback.SlotUpstream)
	st.Equal(t, "it has its reason and key", record.Stay.Equal(stay), true)
}

func TestOnlyTheTombstoneThatWasSeenIsRemoved(t *testing.T) {
	r := st.Open(t)
	moves := slots.NewMoves(r.Slots)
	st.Must(t, r.Commands.NoteCreated("s", "postgres"))
	earlier := r.Slots.Record("s")
	st.Must(t, r.Commands.NoteCreated("s", "postgres"))

	st.Must(t, moves.NoteGone(earlier))
	st.Equal(t, "after a look at an earlier slot of the name", r.Slots.Record("s").Phase, feedback.SlotUpstream)
	st.Must(t, moves.NoteGone(r.Slots.Record("s")))
	st.Equal(t, "after a look at this one", r.Slots.Record("s").Phase, feedback.SlotAbsent)
}

func TestRequestsForMissingSlotsAreBoundedAndForgotten(t *testing.T) {
	r := st.Open(t)
	client := st.NewConsumer().Client
	r.Slots.NoteMissing("No Name", client)
	st.Equal(t, "after a name that no slot can have", len(r.Slots.MissingSlots()), 0)
	for i := range 100 {
		r.Slots.NoteMissing(protocol.SlotName(fmt.Sprint("s", i)), client)
	}
	st.Equal(t, "after 100 names", len(r.Slots.MissingSlots()), 64)
	r.Add(st.Physical("s0", st.Segment))
	st.Equal(t, "once one exists", len(r.Slots.MissingSlots()), 63)
	r.Pass(3 * time.Minute)
	st.Equal(t, "once nobody asks", len(r.Slots.MissingSlots()), 0)
}
