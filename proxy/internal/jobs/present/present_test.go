package present

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
)

// newWaiter returns the waiter of a relay in an outage, whose failover guard waits for some standbys.
func newWaiter(t *testing.T, standbys ...protocol.SlotName) (*st.Relay, Waiter) {
	r := st.Open(t)
	limits, err := guard.Open(feedback.WaitFor{Slots: standbys}, r.Spool.Catalog())
	st.Must(t, errors.Join(err, limits.Follow(st.History, "")))
	return r, Waiter{Control: cluster.NewControl(clustertest.Open(t, r)), Guard: limits, Log: r.Log}
}

func TestAwaitGuardWaitsForEveryStandbyAndWarnsOnce(t *testing.T) {
	r, w := newWaiter(t, "quick", "slow")
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		time.AfterFunc(time.Second, func() { w.Guard.Report("quick", 1, 500) })
		time.AfterFunc(time.Minute, func() { w.Guard.Report("slow", 1, 499) })
		time.AfterFunc(time.Hour, func() { w.Guard.Report("slow", 1, 500) })

		st.Must(t, w.AwaitGuard(t.Context(), 1, 500))

		st.Equal(t, "waited", time.Since(began), time.Hour)
	})
	st.Equal(t, "warnings that name the standby", r.Logs.FilterField(zap.String("waiting_for", "slow")).Len(), 1)
}

func TestAPositionOfAnAbandonedTimelineIsNeverSafe(t *testing.T) {
	_, w := newWaiter(t, "standby")
	st.Is(t, "before the promotion", w.AwaitGuard(st.Impatient(), 1, 500), st.ErrWouldWait)

	st.Must(t, w.Guard.Follow(protocol.History{{ID: 1}, {ID: 2, Begin: 400}}, ""))
	w.Guard.Report("standby", 2, 900)

	st.Is(t, "on the old timeline", w.AwaitGuard(t.Context(), 1, 500), slots.ErrForked)
	st.Is(t, "on the new timeline", w.AwaitGuard(t.Context(), 2, 500), nil)
}

func TestOnlyARelayWithAGuardNeedsTheUpstreamForASnapshot(t *testing.T) {
	_, unguarded := newWaiter(t)
	_, guarded := newWaiter(t, "standby")

	st.Is(t, "without a guard", unguarded.AwaitSafe(t.Context(), "postgres"), nil)
	st.Refused(t, "with a guard", guarded.AwaitSafe(t.Context(), "postgres"), protocol.ConnectionFailure)
}
