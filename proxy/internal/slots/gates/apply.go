package gates

import (
	"cmp"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/config"
)

// Workers returns with how many workers the slot's subscriber may apply a backlog.
func (g *Gate) Workers() int { return cmp.Or(g.state.Load().Parallel, g.RuleWorkers()) }

// RuleWorkers returns what Workers would without a setting of the slot's own.
func (g *Gate) RuleWorkers() int { return max(1, int(g.ruleWorkers.Load())) }

func (s *Set) applyWorkers(settings *config.Config) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settings = settings
	for _, g := range s.gates {
		g.ruleWorkers.Store(int32(settings.RuleFor(g.Slot).Parallel))
	}
}

// Apply is what a slot's streams tell the status of parallel apply. It is not stored, and is safe for concurrent use.
type Apply struct {
	mu           sync.Mutex
	state        feedback.ApplyState
	transactions uint64
}

// Note says how the running stream sends its transactions. The state is empty if no stream runs.
func (a *Apply) Note(state feedback.ApplyState) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.state = state
}

// Count adds transactions that were sent to a parallel worker.
func (a *Apply) Count(transactions int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.transactions += uint64(transactions)
}

// Status returns the last state, and the transactions since the relay's start.
func (a *Apply) Status() (state feedback.ApplyState, transactions uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state, a.transactions
}
