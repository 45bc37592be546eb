package integration

import (
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestAFeedsWarningOfAnAbsentStandbyEndsWithItsReturn(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	w := newWorld(t)
	publisher := w.Publisher()
	relay, standby := w.Relay(publisher), w.Standby(publisher, "s1")
	publisher.Configure("synchronized_standby_slots = 's1'")
	subscriber := w.Subscriber(relay, "s", "failover")
	relay.AwaitSlot("s", "taken over", owned)
	warns := func(s admin.Status) bool { return indexOfProblem(s, admin.KindFeedWarning, "feed walrelay_f1") >= 0 }
	standby.Stop()
	publisher.Insert(1)
	relay.Await("warns", warns)

	standby.Start()

	subscriber.AwaitEqual(publisher)
	relay.Await("no longer warns", func(s admin.Status) bool { return !warns(s) })
}
