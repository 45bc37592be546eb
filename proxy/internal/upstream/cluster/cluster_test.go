package cluster_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
	"github.com/walrelay/walrelay/spool/catalog"
)

var (
	errDown  = protocol.Errorf(protocol.ConnectionFailure, "the upstream is down")
	errOther = cluster.OtherSystem("walrelay", 8, st.SystemID)
)

func withWAL(t *testing.T) *st.Relay {
	r := st.Open(t)
	r.WriteWAL(1, time.Now())
	return r
}

func TestADirectoryBelongsToOneName(t *testing.T) {
	r := st.Open(t)
	st.Must(t, clustertest.Open(t, r).Store(func(u *catalog.Upstream) { u.Slot = r.Config.Name }))
	clustertest.Open(t, r)

	r.Config.Name = "other"
	_, err := cluster.Open(clustertest.Options(t, r))

	st.Refused(t, "another name", err, protocol.InvalidParameterValue)
}

func TestARecordThatIsNotStoredDoesNotCount(t *testing.T) {
	r := st.Open(t)
	r.RestartReadOnly()
	c := clustertest.Open(t, r)

	err := c.Store(func(u *catalog.Upstream) { u.Timeline = 2 })

	st.Equal(t, "the write failed", err != nil, true)
	st.Equal(t, "record", c.Record(), catalog.Upstream{})
}

func TestADeadEndLastsUntilAServerContinuesTheSpool(t *testing.T) {
	r := withWAL(t)
	c := clustertest.Open(t, r)
	atDeadEnd, interrupted := c.Status().AtDeadEnd, c.Interrupted()
	told := func() []bool { return []bool{notify.Fired(atDeadEnd), notify.Fired(interrupted), c.Diverged() != nil} }
	c.NoteFailure(feedback.StreamConnecting, errDown)
	c.NoteFailure(feedback.StreamHalted, protocol.Errorf(protocol.CannotConnectNow, "two primaries are in sight"))
	st.Equal(t, "after failures that pass", told(), []bool{false, false, false})

	c.NoteFailure(feedback.StreamHalted, errOther)

	st.Equal(t, "at a dead end", told(), []bool{true, true, true})
	st.Equal(t, "jobs are refused", cluster.Halts(errOther) && c.Verify(nil) != nil, true)
	c.NoteFailure(feedback.StreamConnecting, errDown)
	c = clustertest.Open(t, r)
	st.Equal(t, "after an outage and a restart", c.Status().DeadEnd, protocol.Describe(errOther))
	c.NoteContinues(feedback.StreamRunning)
	st.Equal(t, "after a good server and a restart", clustertest.Open(t, r).Status().DeadEnd, nil)
}

func TestARepeatedFailureIsNeitherLoggedNorStoredAgain(t *testing.T) {
	r := withWAL(t)
	c := clustertest.Open(t, r)
	c.NoteFailure(feedback.StreamHalted, errOther)
	since := c.Status().Since
	st.Must(t, r.Spool.Catalog().PutUpstream(catalog.Upstream{Timeline: 9})) // Another write would replace this.

	c.NoteFailure(feedback.StreamHalted, errOther)

	stored, err := r.Spool.Catalog().Upstream()
	st.Must(t, err)
	st.Equal(t, "record", stored, catalog.Upstream{Timeline: 9})
	st.Equal(t, "the time since which it is halted", c.Status().Since, since)
	st.Equal(t, "lines", r.Logged("not streaming"), 1)
	c.NoteFailure(feedback.StreamConnecting, errDown)
	st.Equal(t, "lines after another failure", r.Logged("not streaming"), 2)
}

func TestARestartKnowsThatTheSpoolLacksWAL(t *testing.T) {
	r := withWAL(t)
	c, end := clustertest.Open(t, r), 3*st.Segment
	c.NoteEnd(end)

	c.NoteFailure(feedback.StreamConnecting, errDown)

	st.Equal(t, "the upstream's end", clustertest.Open(t, r).Status().UpstreamEnd, end)
	r.WriteWAL(2, time.Now())
	st.Equal(t, "once the spool has passed it", clustertest.Open(t, r).Status().UpstreamEnd, 0)
}

func TestAPausedStreamKeepsItsProblem(t *testing.T) {
	c := clustertest.Open(t, withWAL(t))
	full := protocol.Errorf(protocol.DiskFull, "there is no room")
	c.NoteFailure(feedback.StreamPaused, full)

	c.NoteContinues(feedback.StreamPaused)
	st.Equal(t, "problem while paused", c.Status().Problem, full)
	c.NoteContinues(feedback.StreamRunning)
	st.Equal(t, "problem while streaming", c.Status().Problem, nil)
}

func TestAFeedWaitsUntilTheRelayIsFencedAndOnItsTimeline(t *testing.T) {
	r := withWAL(t)
	c := clustertest.Open(t, r)
	lookWanted := c.LookWanted()

	st.Is(t, "the spool's timeline", c.Admit(1), nil)
	st.Equal(t, "a look is wanted for it", notify.Fired(lookWanted), false)
	st.Refused(t, "a later timeline", c.Admit(2), protocol.CannotConnectNow)
	st.Equal(t, "a look is wanted for that", notify.Fired(lookWanted), true)

	options := clustertest.Options(t, r)
	options.Role = clustertest.Role{Unclaimed: true}
	unfenced, err := cluster.Open(options)
	st.Must(t, err)
	st.Refused(t, "a feed before the fence", unfenced.Admit(1), protocol.CannotConnectNow)
	st.Refused(t, "a job before the fence", unfenced.Verify(nil), protocol.CannotConnectNow)
}

func TestARelayThatTakesNoWALGoesByItsRecord(t *testing.T) {
	r := withWAL(t)
	st.Must(t, r.Spool.Catalog().PutUpstream(catalog.Upstream{SystemID: 8, Timeline: 3}))
	st.Equal(t, "identity with WAL", clustertest.Open(t, r).Identity(),
		upstream.Identity{SystemID: st.SystemID, Timeline: 1, Flushed: 2 * st.Segment})

	r.Config.Upstream.Physical = false
	c := clustertest.Open(t, r)
	c.NoteEnd(500)

	st.Equal(t, "identity without WAL", c.Identity(), upstream.Identity{SystemID: 8, Timeline: 3, Flushed: 500})
	st.Is(t, "a feed on its timeline", c.Admit(3), nil)
}

func TestPingsComeBeforeEitherSidesTimeout(t *testing.T) {
	r := st.Open(t)
	for _, c := range []struct {
		ours          time.Duration
		theirs        string
		timeout, ping time.Duration
	}{
		{theirs: "0", timeout: time.Minute, ping: 10 * time.Second},
		{theirs: "8s", timeout: 8 * time.Second, ping: 2 * time.Second},
		{ours: time.Hour, theirs: "8s", timeout: time.Hour, ping: 2 * time.Second},
		{ours: 4 * time.Second, theirs: "1min", timeout: 4 * time.Second, ping: time.Second},
	} {
		r.Config.Upstream.Timeout = c.ours
		st.Must(
			t,
			r.Spool.Catalog().PutUpstream(catalog.Upstream{Settings: map[string]string{"wal_sender_timeout": c.theirs}}),
		)
		opened := clustertest.Open(t, r)

		st.Equal(t, fmt.Sprintf("ours %s, theirs %s", c.ours, c.theirs),
			[]time.Duration{opened.Timeout(), opened.PingInterval()}, []time.Duration{c.timeout, c.ping})
	}
}

func TestASynchronizedRelayAcknowledgesOnlyWhatItsConsumersHave(t *testing.T) {
	c := clustertest.Open(t, st.Open(t))
	for list, want := range map[string]feedback.AckMode{
		"": feedback.AckSpool, "walrelay_2": feedback.AckSpool, "standby, walrelay": feedback.AckDownstream,
	} {
		settings := map[string]string{upstream.SynchronizedSlotsSetting: list}
		st.Must(t, c.Store(func(u *catalog.Upstream) { u.Settings = settings }))

		st.Equal(t, "mode for "+list, c.Status().Ack, want)
	}
}
