package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/beacon"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// answerTimeout is how long a server has to answer, and catchUpTimeout a standby to get what there was.
	answerTimeout  = 3 * time.Second
	catchUpTimeout = 2 * time.Second
	catchUpPoll    = 20 * time.Millisecond
)

// Ready says whether promoting each candidate now, or the one at that host or address, would
// lose anything that the primary, if it is alive, or the relay had when it was called.
func (f *Failover) Ready(ctx context.Context, only string) (admin.Readiness, error) {
	standbys := slices.DeleteFunc(slices.Clone(f.standbys), func(s *standby) bool {
		return only != "" && s.dialer.Address() != only && !strings.HasPrefix(s.dialer.Address(), only+":")
	})
	if only != "" && len(standbys) == 0 {
		return admin.Readiness{}, protocol.Errorf(protocol.UndefinedObject, "the relay knows no standby at %q", only).
			WithHint("Run walrelay status. It knows each [[standby]], and the hosts of upstream.conninfo.")
	}
	result := admin.Readiness{Candidates: []admin.Candidate{}, Reasons: []admin.Reason{}}
	if f.askPrimary(ctx, &result); result.PrimaryLSN == 0 {
		f.awaitDrained(ctx, &result)
	}
	if view := f.slots.Spool.WAL().View(); view.Started() {
		result.SpoolLSN = view.End()
	}
	var judging sync.WaitGroup
	verdicts := make([]*verdict, len(standbys))
	for i, s := range standbys {
		judging.Go(func() { verdicts[i] = s.judge(ctx, result) })
	}
	judging.Wait()
	// The primary is no candidate, alive or dead, unless it was asked for.
	if i := slices.IndexFunc(verdicts, func(v *verdict) bool { return v.isUpstream(result) }); i >= 0 && only == "" {
		verdicts = slices.Delete(verdicts, i, i+1)
	}
	for _, v := range verdicts {
		result.Candidates = append(result.Candidates, v.Candidate)
		if v.server.Standby && v.server.Major >= 16 && unmet(v.server) != "" && len(f.slots.Feeds.Receiving()) > 0 {
			result.Warnings = append(result.Warnings, v.Address+": "+unmet(v.server))
		}
	}
	if view := f.slots.Spool.WAL().View(); result.PrimaryLSN == 0 && view.Started() && view.End() > result.SpoolLSN {
		result.Reasons = append(result.Reasons, admin.Reason{Code: admin.LacksWAL, Text: "the relay has received more WAL meanwhile"})
	}
	f.conclude(&result)
	return result, ctx.Err()
}

// askPrimary leaves PrimaryLSN zero if the primary is dead. One that refuses is not, and may have more than anybody.
func (f *Failover) askPrimary(ctx context.Context, result *admin.Readiness) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	dialer := f.slots.Dialer
	if !f.slots.Config.Upstream.Physical {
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
		result.Reasons = append(result.Reasons, admin.Reason{
			Code: admin.Unreachable, Text: "the primary is running, and will not say how far its WAL reaches: " + protocol.Describe(err).Message,
		})
	}
	if status := f.slots.Receiver.Status(); status.State == receiver.Halted {
		result.Reasons = append(result.Reasons, admin.Reason{Code: admin.Diverged, Text: "the relay is halted: " + status.Problem.Message})
	}
}

// awaitDrained waits for the relay to spool the last that a dead primary sent. Its standbys
// would get that too, and then could not follow a candidate that was promoted without it.
func (f *Failover) awaitDrained(ctx context.Context, result *admin.Readiness) {
	status := f.slots.Receiver.Status()
	for deadline := time.Now().Add(catchUpTimeout); status.State == receiver.Streaming && time.Now().Before(deadline); {
		beacon.Pause(ctx, catchUpPoll, nil)
		status = f.slots.Receiver.Status()
	}
	switch {
	case status.State != receiver.Streaming:
	case status.UpstreamEnd > f.slots.Spool.WAL().View().End():
		result.Reasons = append(result.Reasons, admin.Reason{Code: admin.LacksWAL, Text: "the relay is still receiving WAL from the primary"})
	default:
		result.Warnings = append(result.Warnings, "the relay's stream from the primary is silent, and not closed; make sure that the primary is down")
	}
}

// isUpstream reports whether the server is the primary that the relay streams from, or did.
func (v *verdict) isUpstream(result admin.Readiness) bool {
	switch {
	case len(v.Reasons) == 0:
		return false
	case v.Reasons[0].Code == admin.NotAStandby:
		return result.PrimaryLSN != 0 && slices.Equal(v.history, v.slots.Guard.State().History)
	}
	return v.Reasons[0].Code == admin.Unreachable && (v.record.Load().Primary || v.Address == v.slots.Dialer.Chosen())
}

// conclude adds what concerns no one candidate, and sums up.
func (f *Failover) conclude(result *admin.Readiness) {
	if len(result.Candidates) == 0 {
		result.Reasons = append(result.Reasons, admin.Reason{
			Code: admin.NoCandidate, Text: "the relay knows no standby; list one in upstream.conninfo, or add a [[standby]]",
		})
	}
	if f.slots.Receiver.Identity().SystemID == 0 {
		result.Reasons = append(result.Reasons, admin.Reason{Code: admin.Unreachable, Text: "the relay has never reached its upstream"})
	}
	synchronized, _ := f.slots.Receiver.Setting(upstream.SynchronizedSlotsSetting)
	if len(f.slots.Guard.Slots) == 0 && synchronized == "" && len(f.slots.Feeds.Receiving()) > 0 && result.PrimaryLSN != 0 {
		result.Warnings = append(result.Warnings, "failover.wait_for is not set, so a crash of the primary can leave subscribers ahead of every standby")
	}
	result.Ready = len(result.Reasons) == 0 && !slices.ContainsFunc(result.Candidates, func(c admin.Candidate) bool { return !c.Ready })
}

// verdict gathers what speaks against one candidate.
type verdict struct {
	*standby
	admin.Candidate
	server  upstream.Server
	history protocol.History
}

func (v *verdict) add(code admin.ReasonCode, format string, args ...any) {
	v.Reasons = append(v.Reasons, admin.Reason{Code: code, Text: fmt.Sprintf(format, args...)})
}

func (s *standby) judge(ctx context.Context, goal admin.Readiness) *verdict {
	v := &verdict{standby: s, Candidate: admin.Candidate{Address: s.dialer.Address(), Reasons: []admin.Reason{}}}
	switch err := v.look(ctx, max(goal.PrimaryLSN, goal.SpoolLSN)); {
	case err != nil:
		v.add(admin.Unreachable, "it does not answer: %s", protocol.Describe(cmp.Or(errors.Unwrap(err), err)).Message)
	case v.server.SystemID != s.slots.Receiver.Identity().SystemID:
		v.add(admin.Diverged, "it is another database system than the upstream")
	case !v.server.Standby:
		v.add(admin.NotAStandby, "it is a primary")
	default:
		v.checkWAL(goal)
		v.checkFeeds(goal)
		v.checkSlots()
	}
	v.Ready = len(v.Reasons) == 0
	return v
}

// look waits a moment for the standby to have WAL up to goal, and then describes it.
func (v *verdict) look(ctx context.Context, goal protocol.LSN) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout+catchUpTimeout)
	defer cancel()
	conn, err := v.dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForSlotSync)
	if err != nil {
		return err
	}
	defer conn.Close()
	identity, err := conn.Identify()
	for deadline := time.Now().Add(catchUpTimeout); err == nil && conn.Standby() && identity.Flushed < goal && time.Now().Before(deadline); {
		beacon.Pause(ctx, catchUpPoll, nil)
		identity, err = conn.Identify()
	}
	if v.LSN = identity.Flushed; err == nil {
		v.history, err = conn.History(identity.Timeline)
	}
	if err == nil {
		v.server, err = conn.Describe()
	}
	return err
}

func (v *verdict) checkWAL(goal admin.Readiness) {
	if fork := v.slots.Guard.State().Shared(v.history); fork < v.LSN {
		v.add(admin.Diverged, "its WAL is not the relay's from %s on; it needs pg_rewind", fork)
	}
	switch {
	case v.LSN < goal.SpoolLSN && goal.PrimaryLSN == 0:
		v.add(admin.LacksWAL, "it has WAL up to %s, and the relay up to %s; have it stream from the relay, "+
			"after walrelay slot create if its slot was the primary's", v.LSN, goal.SpoolLSN)
	case v.LSN < max(goal.PrimaryLSN, goal.SpoolLSN):
		v.add(admin.LacksWAL, "it has WAL up to %s, and the primary had reached %s", v.LSN, max(goal.PrimaryLSN, goal.SpoolLSN))
	}
	view, kept := v.slots.Spool.WAL().View(), v.server.Slots[v.slots.Dialer.Name()]
	if view.Started() && view.End() < view.SegmentSize().Floor(v.server.Redo) && (kept.Position == 0 || kept.Invalidated || kept.Position > view.End()) {
		v.add(admin.RelayBehind, "the relay has WAL only up to %s, and no slot keeps what follows there", view.End())
	}
}

func (v *verdict) checkFeeds(goal admin.Readiness) {
	for _, feed := range v.slots.Feeds.Receiving() {
		users := v.slots.SlotsOf(feed.ID)
		if len(users) == 0 {
			continue
		}
		kept := v.server.Slots[feed.Slot]
		start, end := feed.Range()
		switch flaw := unusable(kept); {
		case !v.server.Logical:
			v.add(admin.LacksSlot, "the feed %s needs wal_level = logical there", feed.Slot)
		case flaw != "":
			v.add(admin.LacksSlot, "the slot of the feed %s %s%s", feed.Slot, flaw, v.why(feed.Slot))
		case kept.Position > end:
			v.add(admin.LacksSlot, "the slot of the feed %s is at %s there, past the feed's end %s", feed.Slot, kept.Position, end)
		case v.LSN < start:
			v.add(admin.LacksWAL, "it has WAL up to %s, and the feed %s begins at %s", v.LSN, feed.Slot, start)
		}
		// A living primary is still sending those. The replay position is at the end of a record, and the other need not be.
		if end <= v.LSN || goal.PrimaryLSN != 0 {
			continue
		}
		first := protocol.MaxLSN
		err := feed.WithLog(func(log *spool.FeedLog) (err error) {
			first, err = log.FirstItem(max(v.server.Replayed, log.View().Start))
			return err
		})
		if first != protocol.MaxLSN || err != nil {
			v.add(admin.LacksChanges, "the feed %s has transactions past the standby's WAL, which ends at %s; a promotion sets them aside%s",
				feed.Slot, v.LSN, v.ahead(users))
		}
	}
}

// ahead names the slots whose consumers may have been sent what the standby lacks, as the end of a sentence.
func (v *verdict) ahead(users []protocol.SlotName) string {
	var names []string
	for _, name := range users {
		if info, found := v.slots.Find(name); found {
			if delivery, _ := info.Queue.Progress(); delivery.Offered > v.LSN {
				names = append(names, string(name))
			}
		}
	}
	if len(names) == 0 {
		return ", and no consumer has been sent any"
	}
	return ", and refuses the consumers that have some: " + strings.Join(names, ", ")
}

// needed returns the primary's slots that are to be copied, and without a tenure those that consumers use through the relay.
func (v *verdict) needed(sources upstream.ServerSlots) map[protocol.SlotName]feedback.Tenure {
	tenures := map[protocol.SlotName]feedback.Tenure{}
	for _, info := range v.slots.List() {
		if info.Phase == spool.SlotUpstream {
			tenures[info.Name] = ""
		}
	}
	for _, stream := range v.slots.Streams() {
		if stream.Tunnelled && stream.Logical && !stream.Slot.TableSync() && !sources[stream.Slot].Temporary {
			tenures[stream.Slot] = ""
		}
	}
	for name, source := range sources {
		if v.selects(source, v.server) {
			tenures[name] = feedback.Wanted
		}
	}
	maps.Copy(tenures, v.record.Load().Slots)
	return tenures
}

func (v *verdict) checkSlots() {
	sources := v.primary.remembered()
	tenures := v.needed(sources)
	for _, name := range slices.Sorted(maps.Keys(tenures)) {
		source, kept := sources[name], v.server.Slots[name]
		// A physical slot without a position, or any that is lost already, has nothing to lose.
		if v.slots.Dialer.Owns(name) || sources != nil && (source.Position == 0 || source.Invalidated) && tenures[name] != "" {
			continue
		}
		switch flaw := unusable(kept); {
		case flaw != "":
			v.add(admin.LacksSlot, "the primary's slot %s %s%s", name, flaw, v.why(name))
		case tenures[name] == feedback.Wanted && !kept.Synced && v.server.Major >= 16:
			v.add(admin.LacksSlot, "its slot %s is not a copy of the primary's", name)
		case source.Position != 0 && kept.Position > source.Position && !kept.Synced:
			v.add(admin.LacksSlot, "the primary's slot %s has not passed its copy", name)
		}
	}
}

func unusable(kept feedback.ServerSlot) string {
	switch {
	case kept.Name == "" || kept.Position == 0:
		return "is missing there"
	case kept.Temporary:
		return "is not persistent there yet"
	case kept.Invalidated:
		return "is invalidated there"
	}
	return ""
}

// why returns what the last cycle said of a slot, as the end of a sentence.
func (v *verdict) why(name protocol.SlotName) string {
	status := v.status.Load()
	note := status.Problem
	if i := slices.IndexFunc(status.Slots, func(s admin.SyncedSlot) bool { return s.Name == name }); i >= 0 && note == "" {
		note = status.Slots[i].Note
	}
	if note == "" {
		return ""
	}
	return ": " + note
}
