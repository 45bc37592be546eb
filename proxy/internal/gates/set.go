// Package gates keeps each logical slot's gate: its delay, pause, stop point, hold and
// skips. The decisions are package feedback's. This one stores them, each with its entry in
// the audit log and before it takes effect, and is the only writer of gates in the catalog.
//
// A gate's stream and its operators take turns. So when a change succeeds, it is known
// which items went by before it.
package gates

import (
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/spool"
)

// Set is all gates. It is safe for concurrent use.
type Set struct {
	config  *config.Config
	catalog *spool.Catalog
	log     *zap.Logger

	mu    sync.Mutex
	gates map[spool.GateID]*Gate
}

// Open loads the gates, given the name of each one's slot.
func Open(settings *config.Config, catalog *spool.Catalog, log *zap.Logger, slots map[spool.GateID]protocol.SlotName) (*Set, error) {
	records, err := catalog.Gates()
	if err != nil {
		return nil, err
	}
	s := &Set{config: settings, catalog: catalog, log: log, gates: map[spool.GateID]*Gate{}}
	for _, record := range records {
		skips, err := catalog.Skips(record.ID)
		if err != nil {
			return nil, err
		}
		g := s.Get(record.ID, slots[record.ID])
		g.stored, g.delivery = record, record.Delivery.Recover(record.Gate, g.Policy, time.Now())
		g.state.Store(&record.Gate)
		for _, skip := range skips {
			g.putSkip(skip)
		}
	}
	return s, nil
}

// Get returns a slot's gate. A new one leaves all to the policy.
func (s *Set) Get(id spool.GateID, slot protocol.SlotName) *Gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.gates[id]
	if g == nil {
		g = Blank(slot)
		g.set, g.Policy, g.stored.ID = s, s.config.PolicyFor(slot), id
		s.gates[id] = g
	}
	return g
}

// Blank returns an open gate that is in no set, and must not be edited.
func Blank(name protocol.SlotName) *Gate {
	g := &Gate{Slot: name, changed: make(chan struct{}, 1), skips: map[protocol.LSN]feedback.Skip{}}
	g.state.Store(&feedback.Gate{})
	return g
}

// IDs returns those of all gates.
func (s *Set) IDs() []spool.GateID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.gates))
}

// Delete removes a gate that no slot refers to.
func (s *Set) Delete(id spool.GateID) error {
	s.mu.Lock()
	delete(s.gates, id)
	s.mu.Unlock()
	return s.catalog.DeleteGate(id)
}
