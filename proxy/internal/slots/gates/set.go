// Package gates keeps each logical slot's gate: its delay, pause, stop point, hold and
// skips. The decisions are package feedback's. This one stores them, each with its entry in
// the audit log and before it takes effect, and is the only writer of gates in the catalog.
//
// A gate's stream and its operators take turns. So when a change succeeds, it is known
// which items went by before it.
package gates

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Set holds the gates of all slots. It is safe for concurrent use.
type Set struct {
	catalog *catalog.Catalog
	commits commit.Path
	log     *zap.Logger

	// rules changes under mu.
	rules atomic.Pointer[feedback.Rulebook]
	mu    sync.Mutex
	gates map[catalog.GateID]*Gate
	// settings are the latest ones.
	settings *config.Config
}

// Open loads the gates, given the name of each one's slot.
func Open(
	settings *config.Config, cat *catalog.Catalog, commits commit.Path, log *zap.Logger,
	slots map[catalog.GateID]protocol.SlotName,
) (*Set, error) {
	records, err := cat.Gates()
	if err != nil {
		return nil, err
	}
	s := &Set{catalog: cat, commits: commits, log: log, gates: map[catalog.GateID]*Gate{}, settings: settings}
	before, err := s.startRules(settings, slices.Collect(maps.Values(slots)))
	if err != nil {
		return nil, err
	}
	for _, record := range records {
		skips, err := cat.Skips(record.ID)
		if err != nil {
			return nil, err
		}
		g := s.Get(record.ID, slots[record.ID])
		sentUnder := g.Policy()
		if before.Lineage != 0 {
			sentUnder.Delay = min(sentUnder.Delay, before.For(g.Slot).Delay)
		}
		g.stored, g.delivery = record, record.Delivery.Recover(record.Gate, sentUnder, time.Now())
		g.state.Store(&record.Gate)
		for _, skip := range skips {
			g.putSkip(skip)
		}
	}
	shapes, err := cat.Shapes()
	for _, record := range shapes {
		s.Get(record.Gate, slots[record.Gate]).Shapes.load(record)
	}
	return s, err
}

// startRules stores the rules of this run, and puts them in force. It returns those of the run before.
func (s *Set) startRules(settings *config.Config, slots []protocol.SlotName) (before feedback.Rulebook, err error) {
	before, rulesErr := s.catalog.Rules()
	role, roleErr := s.catalog.Role()
	if err := errors.Join(rulesErr, roleErr); err != nil {
		return before, err
	}
	rules := before.Started(role.Role, settings.Policies(), slots)
	s.rules.Store(&rules)
	if rules.Equal(before) {
		return before, nil
	}
	return before, s.catalog.PutRules(rules)
}

// Rules returns the rules in force.
func (s *Set) Rules() feedback.Rulebook { return *s.rules.Load() }

// Get returns a slot's gate. A new gate leaves every decision to the policy.
func (s *Set) Get(id catalog.GateID, slot protocol.SlotName) *Gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.gates[id]
	if g == nil {
		g = Blank(slot)
		g.set, g.stored.ID = s, id
		g.Shapes.catalog, g.Shapes.gate = s.catalog, id
		g.policy.Store(new(s.Rules().For(slot).Policy))
		g.ruleWorkers.Store(int32(s.settings.RuleFor(slot).Parallel))
		s.gates[id] = g
	}
	return g
}

// Blank returns an open gate that is in no set. It can only be looked at: no stream or edit may use it.
func Blank(name protocol.SlotName) *Gate {
	g := &Gate{Slot: name, Shapes: newShapes(), changed: notify.NewSignal(), skips: map[protocol.LSN]feedback.Skip{}}
	g.state.Store(&feedback.Gate{})
	g.policy.Store(&feedback.Policy{})
	return g
}

// Apply gives each gate its policy from reloaded settings. Only one call may run at a time.
func (s *Set) Apply(settings *config.Config) (err error) {
	s.applyWorkers(settings)
	rules := s.Rules().Reloaded(settings.Policies())
	if rules.Equal(s.Rules()) {
		return nil
	}
	s.mu.Lock()
	s.rules.Store(&rules)
	all := slices.Collect(maps.Values(s.gates))
	s.mu.Unlock()
	for _, g := range all {
		if policy := rules.For(g.Slot).Policy; !policy.Equal(g.Policy()) {
			err = errors.Join(err, g.setPolicy(policy))
		}
	}
	return errors.Join(err, s.catalog.PutRules(rules))
}

// setPolicy changes the gate's policy. It first stores how far the stream has come, because after a crash that is
// worked out from the delay, which is about to change.
func (g *Gate) setPolicy(policy feedback.Policy) error {
	g.turn.Lock()
	defer g.turn.Unlock()
	d := g.draft(audit.Relay)
	d.Record(audit.Set, "a reload changed its rule to a delay of %s and the hold rules %v",
		admin.Duration(policy.Delay), policy.Hold)
	if err := g.commit(d); err != nil {
		return err
	}
	g.policy.Store(&policy)
	g.Wake()
	return nil
}

// IDs returns the IDs of all gates.
func (s *Set) IDs() []catalog.GateID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.gates))
}

// Delete removes a gate that no slot refers to.
func (s *Set) Delete(id catalog.GateID) error {
	s.Get(id, "").Shapes.abandon()
	if err := s.catalog.DeleteGate(id); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.gates, id)
	return nil
}
