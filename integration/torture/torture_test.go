//go:build torture

// Package torture runs a whole installation under random faults, and checks the relay's promises against
// evidence that does not come from a relay. docs/reliability.md has the method and the settings.
//
// One goroutine injects faults and audits. The workload and the taps run beside it. They take any error
// for a fault and try again, so all that they ever report is a broken promise.
package torture

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

func TestTorture(t *testing.T) {
	seed := setting(t, "SEED", fmt.Sprint(rand.Uint32()), strconv.Atoi)
	faults, duration := setting(t, "FAULTS", "0", strconv.Atoi), setting(t, "TIME", "2m", time.ParseDuration)
	soak := setting(t, "SOAK", "false", strconv.ParseBool)

	site, err := harness.NewSite()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := site.Close(); err != nil {
			t.Error(err)
		}
	})
	if site.Version < 16 {
		t.Fatalf("PostgreSQL %d cannot keep logical slots on a standby; use 16 or later", site.Version)
	}

	s := &schedule{random: rand.New(rand.NewPCG(uint64(seed), 0)), counts: map[string]int{}}
	t.Logf("seed %d, PostgreSQL %d", seed, site.Version)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("make torture SEED=%d SOAK=%t FAULTS=%d has this schedule:\n%s",
				seed, soak, s.injected, strings.Join(s.lines, "\n"))
		}
	})
	c := newCluster(t, site.NewWorld(t), uint64(seed), &s.journal)
	defer c.describe()
	if soak {
		defer c.checkFlat()
	}
	s.cards = slices.DeleteFunc(c.cards(), func(f card) bool { return soak && f.endsRelay })

	c.audit()
	began := time.Now()
	for s.injected < faults || time.Since(began) < duration {
		s.playRound(c)
	}
	c.audit()
	c.checkArchive()
	t.Logf("%d faults in %s: %v", s.injected, time.Since(began).Round(time.Second), s.counts)
	t.Logf("%d audits; %d transactions in the reference, %d compared with it, %d acknowledged as synchronous; "+
		"%d MiB of WAL compared; peak memory %d MiB",
		len(c.samples), len(c.reference.all), c.reference.compared, c.workload.acknowledged.Load(),
		c.timelines.compared.Load()>>20, c.peakMemory>>20)
	t.Logf("%d transactions of test_decoding were compared", c.textReference.compared)
	c.checkStreamed()
	c.checkShared()
	c.checkGrouped(s.counts["burst"])
	t.Logf("%d transactions were prepared", c.workload.prepared.Load())
	if c.workload.prepared.Load() == 0 {
		t.Error("no transaction was prepared")
	}
	t.Logf("%d of %d adoptions were accepted", c.adoptions.Load(), s.counts["adoption"])
	if c.adoptions.Load() == 0 && s.counts["adoption"] >= 4 {
		t.Error("no relay has adopted a slot")
	}
	// A single full disk can be over before a relay writes anything, so only ten or more must leave a trace.
	noticed := slices.ContainsFunc(c.relays(), func(r *relay) bool {
		return strings.Contains(r.Log(), "what its volume can give")
	})
	if !noticed && s.counts["full disk"] >= 10 {
		t.Error("no relay has met a full disk")
	}
}

// setting parses the environment variable WALRELAY_TORTURE_<name>, or otherwise if that is empty.
func setting[T int | bool | time.Duration](t *testing.T, name, otherwise string, parse func(string) (T, error)) T {
	value, err := parse(cmp.Or(os.Getenv("WALRELAY_TORTURE_"+name), otherwise))
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return value
}

// promise names one of the promises in docs/reliability.md, by its number and its gist.
type promise string

const (
	durableFirst promise = "1, durable first"
	sameStream   promise = "2, the primary's stream"
	continuity   promise = "3, no gap and no other cluster"
	independence promise = "4, no consumer holds up another"
	outage       promise = "5, service in an outage"
	rights       promise = "6, no further rights"
	boundedUse   promise = "7, bounded memory"
	awaited      promise = "of synchronous consumers"
	keptRows     promise = "of feedback"
)

// verdict keeps the first broken promise that any goroutine has seen.
type verdict struct{ first atomic.Pointer[string] }

func (v *verdict) broken(p promise, format string, args ...any) {
	v.first.CompareAndSwap(nil, new(fmt.Sprintf("%s BROKEN: promise %s: %s", clock(), p, fmt.Sprintf(format, args...))))
}

func clock() string { return time.Now().Format("15:04:05.000") }
