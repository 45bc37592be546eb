package lives

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

// outcome is how a history ended.
type outcome string

const (
	undecided outcome = ""
	equal     outcome = "equal"
	held      outcome = "held"
	refused   outcome = "refused"
	// directStuck and relayedStuck are PostgreSQL's own failures, which leave nothing to compare.
	directStuck  outcome = "the direct subscriber is stuck"
	relayedStuck outcome = "the relayed subscriber is stuck as a direct one can be"
	failed       outcome = "FAILED"
)

// result is what a history adds to the tally.
type result struct {
	outcome outcome
	cause   string
	// suspect marks a hold or a refusal that came with the default margin and no gate, which should cause neither.
	suspect bool
	// compared and undetermined count rows, once for each comparison.
	compared, undetermined int
	streaming              streaming
}

// streaming counts the signs that a history has met streamed transactions.
type streaming struct {
	// staged counts those that the hub's feeds were sent, as far as the publisher still knows at the end.
	staged int
	// workers counts the parallel workers of the relayed subscription.
	workers int
}

// tally counts the outcomes of a run. It is safe for concurrent use.
type tally struct {
	mu sync.Mutex
	// seeds lists the seeds of the histories that ended with each outcome and cause.
	seeds                  map[string][]uint64
	histories, equal       int
	compared, undetermined int
	streaming              streaming
}

func (t *tally) add(seed uint64, r result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	label := string(r.outcome)
	if r.suspect {
		label = "SUSPECT, with the default margin and no gate: " + label
	}
	if r.cause != "" {
		label += ": " + withoutNumbers(r.cause)
	}
	t.seeds[label] = append(t.seeds[label], seed)
	t.histories++
	if r.outcome == equal {
		t.equal++
	}
	t.compared += r.compared
	t.undetermined += r.undetermined
	t.streaming.staged += r.streaming.staged
	t.streaming.workers += r.streaming.workers
}

// vacuous reports whether the run proved too little. A relay that held every slot would fail no history.
// A fifth of the histories may end otherwise than equal, and two more, so that chance does not fail a short run.
func (t *tally) vacuous() bool {
	return t.histories-t.equal > t.histories/5+2 || t.histories > 2 && t.compared < t.undetermined
}

func (t *tally) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d rows compared, %d left out as up to timing", t.compared, t.undetermined)
	fmt.Fprintf(&text, "; at least %d transactions streamed to a relay, and %d parallel workers behind one",
		t.streaming.staged, t.streaming.workers)
	for _, label := range slices.Sorted(maps.Keys(t.seeds)) {
		fmt.Fprintf(&text, "\n%5d %s", len(t.seeds[label]), label)
		if label != string(equal) {
			fmt.Fprintf(&text, "; seeds %v", slices.Sorted(slices.Values(t.seeds[label])))
		}
	}
	return text.String()
}
