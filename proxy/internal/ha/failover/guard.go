package failover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// While changes wait for the guard, the pause between two reads of the primary's slots doubles from minPoll to
// maxPoll. It starts over when the guard moves.
const minPoll, maxPoll = 5 * time.Millisecond, time.Second

// warnAfter is how long a problem of the guard must last before it is logged.
const warnAfter = 5 * time.Second

// watchGuard reads the positions of the slots in failover.wait_for on the primary.
// It leaves out the slots of standbys that stream from the relay, whose reports reach the guard directly.
func (f *Failover) watchGuard(ctx context.Context) {
	guard := f.relay.Guard
	for pause := minPoll; ctx.Err() == nil; {
		applied := guard.Applied()
		if len(guard.WaitFor().Slots) == 0 {
			f.noteGuard("")
			notify.Pause(ctx, time.Hour, applied)
			continue
		}
		grown, view, before := f.relay.Feeds.Grown(), f.relay.WAL.View(), guard.State().Position
		remote := slices.DeleteFunc(slices.Clone(guard.WaitFor().Slots), func(name protocol.SlotName) bool {
			info, _ := f.relay.Slots.Find(name)
			return info.User != nil && info.Logical == nil
		})
		f.noteGuard(f.readGuard(ctx, remote))
		end := f.relay.Cluster.Identity().Flushed
		for _, feed := range f.relay.Feeds.Receiving() {
			_, feedEnd := feed.Range()
			end = max(end, feedEnd)
		}
		now, walGrown := guard.State().Position, view.Changed()
		pause = min(2*pause, maxPoll)
		if now > before || now >= end {
			pause = minPoll
		}
		notify.Pause(ctx, pause, nil)
		if len(remote) == 0 {
			grown, walGrown = nil, nil
		}
		if now >= end || len(remote) == 0 {
			nap(ctx, maxPoll, grown, walGrown)
		}
	}
}

// readGuard reads the named slots on the primary, and reports their positions to the guard. It returns what keeps one
// of them from moving, if anything.
func (f *Failover) readGuard(ctx context.Context, names []protocol.SlotName) (problem string) {
	if len(names) == 0 {
		return ""
	}
	guard := f.relay.Guard
	sources, err := f.primary.read(ctx, 0)
	if err != nil {
		return fmt.Sprint("cannot read the upstream's slots: ", protocol.Describe(err).Message)
	}
	own, _ := f.relay.Cluster.Setting(upstream.OwnSlotSetting)
	unclaimed := own == "" && !sources.standby && f.namesEveryNode()
	for _, name := range names {
		_, here := f.relay.Slots.Find(name)
		slot, state := sources.slots[name], guard.State()
		missing, ofPrimary := slot.Name == "" && !here, string(name) == own && !sources.standby && !slot.Active
		switch {
		case name == state.Exempt && !slot.Active:
			continue
			// The primary's own slot is exempt, so that one wait_for list can name every node. If a standby has used the slot,
			// though, the primary's primary_slot_name may be a leftover.
		case ofPrimary && (missing || state.Flushed[name] == 0):
			guard.Exempt(name, sources.timeline)
			continue
			// Under Patroni the primary does not say which slot is its own, so one missing slot is not reported as a problem.
			// That is a guess, so the guard itself still counts the slot.
		case missing && unclaimed:
			unclaimed = false
			continue
		case slot.Name != "" && slot.Database == "" && !slot.Invalidated:
			guard.Report(name, sources.timeline, slot.Position)
		}
		problem = cmp.Or(stalled(name, slot, here, ofPrimary), problem)
	}
	return problem
}

// namesEveryNode reports whether failover.wait_for seems to name a slot for every host, including the primary, and
// needs fewer than all of them.
func (f *Failover) namesEveryNode() bool {
	state := f.relay.Guard.State()
	named, enough := len(state.WaitFor.Slots), state.WaitFor.Any
	return named == len(f.relay.Dialer.Hosts()) && enough > 0 && enough < named && state.Exempt == ""
}

// stalled says why a slot of failover.wait_for does not move, or returns "" if nothing is wrong. slot is the
// upstream's slot of that name. here says that the relay has an inactive slot of the name, and ofPrimary that the
// slot may be the primary's own.
func stalled(name protocol.SlotName, slot feedback.ServerSlot, here, ofPrimary bool) string {
	switch {
	case ofPrimary:
		return fmt.Sprintf("the slot %q is inactive, and the primary's primary_slot_name names it; "+
			"if it is the primary's own, drop it", name)
	case slot.Name == "" && !here:
		return fmt.Sprintf("neither the relay nor the upstream has the slot %q", name)
	case slot.Database != "" || slot.Invalidated && !here:
		return fmt.Sprintf("the slot %q is logical or invalidated", name)
	case !slot.Active:
		return fmt.Sprintf("no standby streams on the slot %q", name)
	}
	return ""
}

// noteGuard records the guard's problem. It logs the problem only once that has lasted warnAfter, since every start
// and every promotion causes one for a moment.
func (f *Failover) noteGuard(problem string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.guardProblem = problem
	if problem == "" {
		f.troubledSince, f.warned = time.Time{}, false
		return
	}
	f.troubledSince = cmp.Or(f.troubledSince, time.Now())
	if !f.warned && time.Since(f.troubledSince) > warnAfter {
		f.relay.Log.Warn("the failover guard may be holding back logical consumers", zap.String("cause", problem))
		f.warned = true
	}
}

// nap waits until d has passed, either channel is ready, or ctx ends. The channels may be nil.
func nap(ctx context.Context, d time.Duration, a, b <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-a:
	case <-b:
	case <-ctx.Done():
	}
}
