package lives

import (
	"fmt"
	"strings"
	"time"
)

// history is the settings and the steps that a seed decides.
type history struct {
	seed uint64
	// asText gives the subscribers text columns, which keep each value as the publisher wrote it.
	// Otherwise they have the publisher's types, which binary needs.
	asText bool
	// margin is upstream.margin, or zero for the default.
	margin time.Duration
	// steps[0] sets everything up, and the last step is a comparison.
	steps []step
}

// cascaded reports whether the relay streams from a hub, which then is the one that has the history's margin.
func (h *history) cascaded() bool { return h.seed%5 == 0 }

// step is one thing that happens to a history's publisher, relay or subscribers.
type step struct {
	text string
	play func(*life)
	// after is the state that the step leaves.
	after state
	// dwell is how many transactions the fastest writer commits before the next step.
	dwell int

	// renews says that no worker with an earlier state's options outlives the step.
	renews bool
	// compares says that the step stops the writers, has both subscribers catch up, and compares them.
	compares bool
	// gates says that the step delays or pauses the relayed slot.
	gates bool
	// rewrites says, for each table, whether the step changes rows that were written before it.
	rewrites [tableCount]bool
}

// epoch says when a row was written. Epoch 2n lies wholly between step n and the next.
// The transactions of epoch 2n-1 run beside step n, so they can meet the state before it or after it.
type epoch int

func during(step int) epoch { return epoch(2*step - 1) }
func after(step int) epoch  { return epoch(2 * step) }

// states returns the first and the last step whose state a transaction of the epoch can meet.
func (e epoch) states() (first, last int) { return int(e) / 2, (int(e) + 1) / 2 }

func (e epoch) String() string {
	first, last := e.states()
	if first == last {
		return fmt.Sprint("after step ", last)
	}
	return fmt.Sprint("during step ", last)
}

// lastComparison returns the latest step before n that compares, and so left no backlog. It is 0 if there is none.
func (h *history) lastComparison(n int) int {
	for n--; n > 0 && !h.steps[n].compares; {
		n--
	}
	return n
}

// nextComparison returns the first step from n on that compares.
func (h *history) nextComparison(n int) int {
	for !h.steps[n].compares {
		n++
	}
	return n
}

// asksTooEarly reports whether a subscription in state s, after step n-1, names a publication that
// may be younger than its backlog. Before PostgreSQL 18 that fails for ever.
func (h *history) asksTooEarly(n int, s state) bool {
	oldest := h.steps[h.lastComparison(n)].after.catalog
	for p, in := range s.publications {
		if in && !oldest[p].exists {
			return true
		}
	}
	return false
}

// describe lists the steps up to and including last.
func (h *history) describe(last int) string {
	var text strings.Builder
	fmt.Fprintf(&text, "seed %d, text columns %t", h.seed, h.asText)
	if h.cascaded() {
		text.WriteString(", behind a hub")
	}
	if h.margin != 0 {
		fmt.Fprintf(&text, ", margin %s", h.margin)
	}
	for n, s := range h.steps[:last+1] {
		fmt.Fprintf(&text, "\n%3d  %s", n, s.text)
		if s.dwell > 0 {
			fmt.Fprintf(&text, "  [then %d transactions]", s.dwell)
		}
	}
	return text.String()
}
