// Package lives plays random histories against a direct subscriber and a relayed one, and compares their tables.
// docs/reliability.md has the method and the settings.
//
// A generator turns a seed into a history: steps, each with the state that it leaves. A life plays those beside
// concurrent writers, whose rows say during or after which step they were written. From the states alone, the oracle
// lists all that PostgreSQL may do with such a row. A row is compared if that is one thing.
//
// The files that begin with sharing have another kind of history, in which many clients are compared with direct slots
// message for message.
package lives

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// lanes is how many histories run at once. They spend much of their time waiting.
const lanes = 3

// run is what the histories of one test share.
type run struct {
	site  *harness.Site
	tally tally
}

func TestLives(t *testing.T) {
	first, count := setting(t, "SEED", "1"), setting(t, "HISTORIES", "6")
	site := newSite(t)
	r := &run{site: site, tally: tally{seeds: map[string][]uint64{}}}

	began := time.Now()
	var taken atomic.Uint64
	var running sync.WaitGroup
	var all [lanes]lane
	for i := range all {
		running.Go(func() {
			for n := taken.Add(1); n <= count; n = taken.Add(1) {
				seed := first + n - 1
				t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { r.play(t, &all[i], seed) })
			}
		})
	}
	running.Wait()
	for i := range all {
		t.Run(fmt.Sprint("close", i), all[i].close)
	}
	t.Logf("%d histories on PostgreSQL %d in %s: %s",
		r.tally.histories, site.Version, time.Since(began).Round(time.Second), &r.tally)
	if r.tally.vacuous() {
		t.Error("the run proves too little: too few histories ended equal, or most rows were up to timing")
	}
	if site.Version >= 15 && r.tally.histories > 2 && r.tally.streaming.staged == 0 {
		t.Error("the run proves too little: no transaction was streamed")
	}
}

// play runs one history and counts its outcome.
func (r *run) play(t *testing.T, on *lane, seed uint64) {
	l := &life{history: generate(seed, r.site.Version), t: t, lane: on}
	if harness.OtherRelay() != "" {
		// An earlier release may not know the setting.
		l.margin = 0
	}
	t.Cleanup(func() {
		gated := slices.ContainsFunc(l.steps[:l.step], func(s step) bool { return s.gates })
		l.result.suspect = (l.result.outcome == held || l.result.outcome == refused) && l.margin == 0 && !gated
		if t.Failed() {
			l.result = result{outcome: failed, compared: l.result.compared, undetermined: l.result.undetermined}
		}
		if l.result.outcome != equal {
			t.Logf("%s %s\n%s\nTo run it again: make test-lives PG=%d SEED=%d HISTORIES=1",
				l.result.outcome, l.result.cause, l.describe(l.step), r.site.Version, seed)
		}
		r.tally.add(seed, l.result)
	})
	on.enter(t, r.site)
	l.w = r.site.NewWorld(t)
	l.live()
}

func newSite(t *testing.T) *harness.Site {
	site, err := harness.NewSite()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := site.Close(); err != nil {
			t.Error(err)
		}
	})
	return site
}

func setting(t *testing.T, name, otherwise string) uint64 {
	value, err := strconv.ParseUint(cmp.Or(os.Getenv("WALRELAY_LIVES_"+name), otherwise), 10, 64)
	if err != nil || value == 0 {
		t.Fatalf("%s must be a positive number", name)
	}
	return value
}
