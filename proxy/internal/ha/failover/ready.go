package failover

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// answerTimeout is how long a server has to answer. catchUpTimeout is how long a standby has to receive the WAL that
	// existed when the check began.
	answerTimeout  = 3 * time.Second
	catchUpTimeout = 2 * time.Second
	catchUpPoll    = 20 * time.Millisecond
)

// Ready says for each candidate whether promoting it now would lose anything that the relay, or a live primary, had
// at the time of the call. If only is not empty, it is the host or address of the one candidate to check.
func (f *Failover) Ready(ctx context.Context, only string) (admin.Readiness, error) {
	standbys := slices.DeleteFunc(slices.Clone(f.standbys), func(s *standby) bool {
		return only != "" && s.dialer.Address() != only && !strings.HasPrefix(s.dialer.Address(), only+":")
	})
	if only != "" && len(standbys) == 0 {
		return admin.Readiness{}, protocol.Errorf(protocol.UndefinedObject, "the relay knows no standby at %q", only).
			WithHint("Run walrelay status. It knows each [[standby]], and the hosts of upstream.conninfo.")
	}
	result := admin.Readiness{Candidates: []admin.Candidate{}, Reasons: []admin.Reason{}}
	f.askPrimary(ctx, &result)
	if result.PrimaryLSN == 0 {
		f.awaitDrained(ctx, &result)
	}
	if view := f.relay.WAL.View(); view.Started() {
		result.SpoolLSN = view.End()
	}
	var judging sync.WaitGroup
	candidates := make([]*candidate, len(standbys))
	for i, s := range standbys {
		judging.Go(func() { candidates[i] = s.judge(ctx, result) })
	}
	judging.Wait()
	// The primary is no candidate, alive or dead, unless it was asked for.
	if i := slices.IndexFunc(candidates, func(c *candidate) bool { return c.isUpstream(result) }); i >= 0 && only == "" {
		candidates = slices.Delete(candidates, i, i+1)
	}
	for _, c := range candidates {
		result.Candidates = append(result.Candidates, c.Candidate)
		if c.server.Standby && c.server.Major >= 16 && unmet(c.server) != "" && len(f.relay.Feeds.Receiving()) > 0 {
			result.Warnings = append(result.Warnings, c.Address+": "+unmet(c.server))
		}
	}
	if view := f.relay.WAL.View(); result.PrimaryLSN == 0 && view.Started() && view.End() > result.SpoolLSN {
		addReason(&result, admin.LacksWAL, "the relay has received more WAL meanwhile")
	}
	f.conclude(&result)
	return result, ctx.Err()
}

// addReason records a reason against a promotion that applies to every candidate.
func addReason(result *admin.Readiness, code admin.ReasonCode, text string) {
	result.Reasons = append(result.Reasons, admin.Reason{Code: code, Text: text})
}

// askPrimary sets PrimaryLSN to the primary's flush position, or leaves it zero if the primary does not tell. A
// primary that refuses is a reason against promoting: it is alive, and may have more WAL than any standby.
func (f *Failover) askPrimary(ctx context.Context, result *admin.Readiness) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	dialer := f.relay.Dialer
	if !f.relay.Config.Upstream.Physical {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical})
	}
	conn, err := dialer.Dial(ctx, upstream.ForControl)
	if err == nil {
		defer conn.Close()
		var identity upstream.Identity
		identity, err = conn.Identify()
		result.PrimaryLSN = identity.Flushed
	}
	if code := protocol.CodeOf(err); code != "" && code != protocol.ConnectionFailure {
		addReason(result, admin.Unreachable,
			"the primary is running, and will not say how far its WAL reaches: "+protocol.Describe(err).Message)
	}
	if status := f.relay.Cluster.Status(); status.State == feedback.StreamHalted {
		addReason(result, admin.Diverged, "the relay is halted: "+status.Problem.Message)
	}
}

// awaitDrained waits for the relay to spool the last WAL that a dead primary sent. The relay's standbys will get that
// WAL too, and then could not follow a candidate that was promoted without it.
func (f *Failover) awaitDrained(ctx context.Context, result *admin.Readiness) {
	status := f.relay.Cluster.Status()
	deadline := time.Now().Add(catchUpTimeout)
	for status.State == feedback.StreamRunning && time.Now().Before(deadline) {
		notify.Pause(ctx, catchUpPoll, nil)
		status = f.relay.Cluster.Status()
	}
	switch {
	case status.State != feedback.StreamRunning:
	case status.UpstreamEnd > f.relay.WAL.View().End():
		addReason(result, admin.LacksWAL, "the relay is still receiving WAL from the primary")
	default:
		result.Warnings = append(result.Warnings,
			"the relay's stream from the primary is silent, and not closed; make sure that the primary is down")
	}
}

// conclude adds the reasons and warnings that concern no single candidate, and sets Ready.
func (f *Failover) conclude(result *admin.Readiness) {
	if len(result.Candidates) == 0 {
		addReason(result, admin.NoCandidate,
			"the relay knows no standby; list one in upstream.conninfo, or add a [[standby]]")
	}
	if f.relay.Cluster.Identity().SystemID == 0 {
		addReason(result, admin.Unreachable, "the relay has never reached its upstream")
	}
	synchronized, _ := f.relay.Cluster.Setting(upstream.SynchronizedSlotsSetting)
	unguarded := len(f.relay.Guard.WaitFor().Slots) == 0 && synchronized == ""
	if unguarded && len(f.relay.Feeds.Receiving()) > 0 && result.PrimaryLSN != 0 {
		result.Warnings = append(result.Warnings,
			"failover.wait_for is not set, so a crash of the primary can leave subscribers ahead of every standby")
	}
	result.Ready = len(result.Reasons) == 0 &&
		!slices.ContainsFunc(result.Candidates, func(c admin.Candidate) bool { return !c.Ready })
}
