package slots_test

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

func TestARelayDownstreamGetsTheBacklogFromBeforeAHandover(t *testing.T) {
	r := slotstest.Open(t)
	other, own, last := r.AddFeed("other", 50), r.AddFeed("p", 50), r.AddFeed("p", 310)
	r.Commit(other, 1, 3, time.Now())
	r.Commit(own, 1, 3, time.Now())
	r.Add(slotstest.Logical("s", 50, last.ID,
		feedback.Leg{Feed: other.ID, Until: 110}, feedback.Leg{Feed: own.ID, Until: 310}))
	lease, err := r.Slots.LeaseLogical(t.Context(), slotstest.NewConsumer().Client, "s", last.Key())
	slotstest.Must(t, err)
	defer lease.Close()

	pos, err := lease.PassLegs(t.Context())

	slotstest.Must(t, err)
	slotstest.Equal(t, "the slot's position", pos, 110)
}
