package slots_test

import (
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

// beginCall begins and ends a get or a peek.
func beginCall(t *testing.T, r *st.Relay, name protocol.SlotName, get bool) error {
	lease, err := r.Slots.LeaseLogical(t.Context(), &slots.Client{Backend: 1}, name, st.Key("p"))
	st.Must(t, err)
	defer lease.Close()
	_, err = lease.BeginCall(t.Context(), get)
	return err
}

// The consumer may name a position of the old timeline, from which a stream would skip the new one's transactions.
func TestAPeekDoesNotAnswerForTheConsumerAfterAFork(t *testing.T) {
	r := st.Open(t)
	feed, cut := r.AddFeed("p", 100).ID, feedback.Cut{At: 200, End: 400, Lost: 300}
	for name, fork := range map[protocol.SlotName]feedback.Fork{
		"peeked": {Cut: cut}, "got": {Cut: cut}, "advanced": {Cut: cut}, "sent": {Cut: cut, Sent: true},
	} {
		record := st.Logical(name, 200, feed)
		record.Logical.Fork = fork
		r.Add(record)
	}

	st.Must(t, beginCall(t, r, "peeked", false))
	lease, err := r.Slots.LeaseLogical(t.Context(), st.NewConsumer().Client, "peeked", st.Key("p"))
	st.Must(t, err)
	defer lease.Close()
	start, _, err := lease.Begin(t.Context(), 250)
	st.Must(t, err)
	st.Equal(t, "where the consumer's stream starts", start, 200)

	st.Refused(t, "a peek after a lost item was sent", beginCall(t, r, "sent", false),
		protocol.ObjectNotInPrerequisiteState)
	st.Equal(t, "that consumer counts as diverged", r.Stored("sent").Logical.Fork.Diverged(), false)

	st.Must(t, beginCall(t, r, "got", true))
	st.Must(t, slots.NewCommands(r.Slots).Advance(t.Context(), &slots.Client{Backend: 1}, "advanced", 250))
	st.Must(t, beginCall(t, r, "advanced", false))
	for _, name := range []protocol.SlotName{"got", "advanced"} {
		st.Equal(t, "the fork is unchecked for "+string(name), r.Stored(name).Logical.Fork.Unchecked(), false)
	}
}
