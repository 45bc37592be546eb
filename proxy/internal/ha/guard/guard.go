// Package guard is the failover guard, which keeps logical changes from getting ahead of the standbys that may be
// promoted: it says how far a feed may be delivered and acknowledged. feedback.Guard makes the decisions. This
// package is the only writer of the guard's record in the catalog.
//
// Losing a standby's position in a crash only lowers the limit, so positions are stored only now and then.
package guard

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Guard tracks how far the standbys in failover.wait_for have flushed. It is safe for concurrent use.
type Guard struct {
	catalog *catalog.Catalog
	// changed fires at each change of state, and applied only at those of its WaitFor.
	changed, applied notify.Broadcast

	storeMu sync.Mutex
	stored  *State
	// mu orders the writers of state. It is never locked during I/O.
	mu    sync.Mutex
	state atomic.Pointer[State]
}

// State is the guard at one moment. It is immutable.
type State struct {
	feedback.Guard
	// WaitFor has the settings failover.wait_for and failover.wait_for_any.
	WaitFor feedback.WaitFor
	// Position is the LSN that enough standbys have flushed, and Holder is the slot that keeps it from moving. Both
	// come from feedback.Guard.Safe.
	Position protocol.LSN
	Holder   protocol.SlotName
}

// Limit returns the position that no item and no keepalive of a feed with that history may pass.
func (s *State) Limit(feed protocol.History) protocol.LSN { return min(s.Position, s.Shared(feed)) }

// Open returns a guard with the positions that the catalog has.
func Open(waitFor feedback.WaitFor, cat *catalog.Catalog) (*Guard, error) {
	record, err := cat.Guard()
	g := &Guard{catalog: cat}
	g.publish(record, waitFor)
	g.stored = g.State()
	return g, err
}

// State returns the guard's present state.
func (g *Guard) State() *State { return g.state.Load() }

// History returns the history that the relay last followed. It is nil before first contact.
func (g *Guard) History() protocol.History { return g.State().History }

// Changed returns a channel that is closed once a limit may have changed.
func (g *Guard) Changed() <-chan struct{} { return g.changed.Next() }

// WaitFor returns the standbys that the guard waits for.
func (g *Guard) WaitFor() feedback.WaitFor { return g.State().WaitFor }

// Applied returns a channel that is closed at the next Apply.
func (g *Guard) Applied() <-chan struct{} { return g.applied.Next() }

// Apply has the guard wait for other standbys. One that is new to it holds everything back until it has reported.
func (g *Guard) Apply(waitFor feedback.WaitFor) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.publish(g.State().Guard, waitFor)
	g.applied.Fire()
}

func (g *Guard) publish(next feedback.Guard, waitFor feedback.WaitFor) {
	state := &State{Guard: next, WaitFor: waitFor}
	state.Position, state.Holder = next.Safe(waitFor)
	g.state.Store(state)
	g.changed.Fire()
}

func (g *Guard) update(change func(feedback.Guard) (feedback.Guard, bool)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if next, changed := change(g.State().Guard); changed {
		g.publish(next, g.WaitFor())
	}
}

// Report records how far a slot's standby has flushed the history of that timeline.
func (g *Guard) Report(slot protocol.SlotName, timeline protocol.TimelineID, flushed protocol.LSN) {
	if slices.Contains(g.WaitFor().Slots, slot) {
		g.update(func(now feedback.Guard) (feedback.Guard, bool) { return now.Report(slot, timeline, flushed) })
	}
}

// Exempt stops waiting for the slot that the primary of that timeline would use as a standby.
func (g *Guard) Exempt(slot protocol.SlotName, timeline protocol.TimelineID) {
	g.update(func(now feedback.Guard) (feedback.Guard, bool) {
		changed := now.History != nil && now.History.Tip() == timeline && now.Exempt != slot
		now.Exempt = slot
		return now, changed
	})
}

// Follow durably moves the guard to the history of a promoted server. promoted is the slot that this server used as a
// standby.
func (g *Guard) Follow(history protocol.History, promoted protocol.SlotName) error {
	g.update(func(now feedback.Guard) (feedback.Guard, bool) { return now.Follow(history, promoted), true })
	return g.Store()
}

// Store makes the present state durable.
func (g *Guard) Store() error {
	g.storeMu.Lock()
	defer g.storeMu.Unlock()
	state := g.State()
	if state == g.stored {
		return nil
	}
	if err := g.catalog.PutGuard(state.Guard); err != nil {
		return err
	}
	g.stored = state
	return nil
}
