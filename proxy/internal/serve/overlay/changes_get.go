package overlay

import (
	"context"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// get is a call that has had its rows read, and is to confirm them if it runs.
type get struct {
	slot protocol.SlotName
	// lease is open if held is set.
	lease *slots.Lease
	held  bool
	// The rows are those of the items in [from, outcome.Reached).
	from    protocol.LSN
	outcome feedback.ChangesOutcome
	// ran says that the server has reported the call.
	ran bool
}

// gets are those of a session's last query that has read from the relay, by the IDs of their readings.
//
// A get keeps its slot until the server has answered the query, and confirms its rows only then. So it confirms nothing
// if the call does not run, if either connection is lost first, or if the relay fails another call of the query. A
// cursor runs its call in a later query. It takes the slot again for that, and fails if the slot has moved.
type gets struct {
	mu   sync.Mutex
	byID map[uint64]*get
}

func (g *gets) add(id uint64, added *get) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byID == nil {
		g.byID = map[uint64]*get{}
	}
	g.byID[id] = added
}

// hold reports whether one of the gets has that slot.
func (g *gets) hold(slot protocol.SlotName) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, call := range g.byID {
		if call.held && call.slot == slot {
			return true
		}
	}
	return false
}

// run notes that the server has run a get, or returns the error that the client gets in place of its rows.
func (g *gets) run(ctx context.Context, id uint64) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	call := g.byID[id]
	if call == nil {
		return refusal{reason: superseded}.describe()
	}
	if !call.held && !call.ran {
		lease, err := call.lease.Renew(ctx, call.slot, call.from)
		if err != nil {
			return err
		}
		call.lease, call.held = lease, true
	}
	call.ran = true
	return nil
}

// settle lets go of the slots. If confirm is set, the gets that have run confirm their rows first.
func (g *gets) settle(confirm bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, call := range g.byID {
		if !call.held {
			continue
		}
		if call.ran && confirm {
			call.lease.Confirm(call.outcome)
		}
		call.lease.Close()
		call.held = false
	}
}

// forget settles the gets, and has those fail that have yet to run.
func (g *gets) forget() {
	g.settle(true)
	g.mu.Lock()
	defer g.mu.Unlock()
	clear(g.byID)
}

// Close lets go of the slots that the session's calls have. It comes after the last Request and Response.
func (o *Overlay) Close() { o.gets.settle(false) }
