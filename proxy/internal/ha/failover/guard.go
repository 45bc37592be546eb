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

// While the guard holds something back, the pause between two looks doubles from minPoll to maxPoll until it moves.
const minPoll, maxPoll = 5 * time.Millisecond, time.Second

const warnAfter = 5 * time.Second

// watchGuard reads the positions of the slots in failover.wait_for on the primary.
// It leaves out those that stream from the relay, which are told by their consumers.
func (f *Failover) watchGuard(ctx context.Context) {
	guard := f.relay.Guard
	for pause := minPoll; ctx.Err() == nil; {
		grown, view, before := f.relay.Feeds.Grown(), f.relay.WAL.View(), guard.State().Position
		remote := slices.DeleteFunc(slices.Clone(guard.Slots), func(name protocol.SlotName) bool {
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
		if pause = min(2*pause, maxPoll); now > before || now >= end {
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

// readGuard returns what keeps one of those slots from moving, if anything.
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
		// So that one list can name every node. If a standby has used the slot, the setting may be a leftover.
		case ofPrimary && (missing || state.Flushed[name] == 0):
			guard.Exempt(name, sources.timeline)
			continue
		// Patroni's primary does not say which name is its own. That is a guess, so the guard itself still counts the slot.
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

// namesEveryNode reports whether the guard seems to have a slot for the primary among its own, and can do without it.
func (f *Failover) namesEveryNode() bool {
	guard := f.relay.Guard
	return len(guard.Slots) == len(f.relay.Dialer.Hosts()) && guard.Any > 0 && guard.Any < len(guard.Slots) && guard.State().Exempt == ""
}

// stalled says why a slot does not move, given the upstream's of that name, and whether the
// relay has an inactive one, and whether it may be the primary's own.
func stalled(name protocol.SlotName, slot feedback.ServerSlot, here, ofPrimary bool) string {
	switch {
	case ofPrimary:
		return fmt.Sprintf("the slot %q is inactive, and the primary's primary_slot_name names it; if it is the primary's own, drop it", name)
	case slot.Name == "" && !here:
		return fmt.Sprintf("neither the relay nor the upstream has the slot %q", name)
	case slot.Database != "" || slot.Invalidated && !here:
		return fmt.Sprintf("the slot %q is logical or invalidated", name)
	case !slot.Active:
		return fmt.Sprintf("no standby streams on the slot %q", name)
	}
	return ""
}

// noteGuard logs a problem once it has lasted, since every start and promotion has one for a moment.
func (f *Failover) noteGuard(problem string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.guardProblem = problem; problem == "" {
		f.troubledSince, f.warned = time.Time{}, false
		return
	}
	if f.troubledSince = cmp.Or(f.troubledSince, time.Now()); !f.warned && time.Since(f.troubledSince) > warnAfter {
		f.relay.Log.Warn("the failover guard may be holding back logical consumers", zap.String("cause", problem))
		f.warned = true
	}
}

// nap waits for the time, for either channel, which may be nil, or for ctx.
func nap(ctx context.Context, d time.Duration, a, b <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-a:
	case <-b:
	case <-ctx.Done():
	}
}
