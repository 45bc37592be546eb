package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

const promoteAfter = 3 * time.Second

// twoRelays are a pair that runs from one file, with the settings in docs/mirror.md.
type twoRelays struct {
	*harness.World
	first, mirror *harness.Relay
	// file has settings, unless a scenario has changed it.
	file, settings string
	// between has the links by which the relays reach each other.
	between []*harness.Link
}

// fencedBlocks returns the blocks of a language under a heading of the manual.
func fencedBlocks(w *harness.World, page, heading, language string) (blocks []string) {
	text, err := os.ReadFile("../docs/" + page)
	w.Must(err)
	_, section, _ := strings.Cut(string(text), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// startTwoRelays starts two relays at once on empty directories, and waits until one could take over from the other.
func startTwoRelays(w *harness.World, a, b *harness.Relay) *twoRelays {
	p := &twoRelays{World: w, first: a, mirror: b, between: []*harness.Link{w.Link(a), w.Link(b)}}
	p.settings = strings.NewReplacer(
		"host=relay1,relay2 port=6543 user=replicator", harness.Hosts(p.between[0], p.between[1]),
		"10s", promoteAfter.String(),
	).Replace(fencedBlocks(w, "mirror.md", "Setting up a pair", "toml")[0])
	p.file = w.File("pair.toml", p.settings)
	for _, r := range []*harness.Relay{a, b} {
		r.Flags = append(r.Flags, "--config", p.file)
		r.Launch()
	}
	w.Until("one is the mirror", func() bool {
		p.first, p.mirror = p.mirror, p.first
		return strings.Contains(p.mirror.Try("status").Stdout, "it takes over by itself")
	})
	return p
}

// awaitMirror waits for a relay's part in the pair. The relay may be changing its role, and not answer.
func awaitMirror(w *harness.World, r *harness.Relay, what string, holds func(admin.Mirror) bool) {
	w.Eventually(func() error {
		status, err := r.TryStatus()
		if err == nil && (status.Mirror == nil || !holds(*status.Mirror)) {
			return fmt.Errorf("%s; it has %+v", what, status.Mirror)
		}
		return err
	})
}

func (p *twoRelays) awaitWhole() {
	awaitMirror(p.World, p.mirror, "it would take over", func(m admin.Mirror) bool {
		return m.Role == "mirror" && m.Automatic && m.Connected
	})
}

// awaitTakeover waits until the mirror is the first relay of a generation.
func (p *twoRelays) awaitTakeover(generation uint32) {
	awaitMirror(p.World, p.mirror, "it has taken over", func(m admin.Mirror) bool {
		return m.Role == "first" && m.Generation == generation && !m.Refusing
	})
	p.first, p.mirror = p.mirror, p.first
}

// awaitStandoff waits until the mirror has long been without the first relay, and is still a mirror for that cause.
func (p *twoRelays) awaitStandoff(cause string) {
	since := time.Now()
	awaitMirror(p.World, p.mirror, "it stays a mirror: "+cause, func(m admin.Mirror) bool {
		long := time.Since(since) > promoteAfter*3/2
		return m.Role == "mirror" && !m.Connected && long && strings.Contains(m.Problem, cause)
	})
}

func (p *twoRelays) partition() (mend func()) {
	a, b := p.between[0].Cut(), p.between[1].Cut()
	return func() { a(); b() }
}

const markers = "SELECT string_agg(regexp_replace(slot_name, '_m[0-9]+', '_m'), ',' ORDER BY slot_name) " +
	"FROM pg_replication_slots"

// TestAMirrorTakesOverByItself follows "With a mirror" in docs/relay-gone.md, for each way of losing the first relay.
func TestAMirrorTakesOverByItself(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	uplinks := map[*harness.Relay]*harness.Link{}
	newRelay := func() *harness.Relay {
		link := w.Link(publisher)
		r := w.NewRelay(link)
		uplinks[r] = link
		return r
	}
	p := startTwoRelays(w, newRelay(), newRelay())
	steps := fencedBlocks(w, "relay-gone.md", "With a mirror", "sh")
	subscriber := subscribeToBoth(w, "s", p.first, p.mirror)
	p.first.AwaitSlot("s", "taken over", owned)
	publisher.Configure("synchronous_standby_names = 'walrelay'")
	// goesOn needs a relay that acknowledges, and one that serves the subscriber.
	goesOn := func(what string, since time.Time) {
		publisher.Insert(1)
		subscriber.AwaitEqual(publisher)
		t.Logf("%s: changes flow again after %s", what, time.Since(since).Round(10*time.Millisecond))
	}
	returns := func() {
		p.awaitWhole()
		p.mirror.Shell(w.Dir(), steps[2])
	}
	p.mirror.Run("check")

	// A partition promotes nobody, even while the primary restarts. The end of the first relay then does.
	mend := p.partition()
	publisher.Stop()
	publisher.Start()
	p.awaitStandoff("")
	w.Until("the first misses it", func() bool { return strings.Contains(p.first.Run("status"), "mirror_down") })
	p.first.Kill()
	mend()
	p.awaitTakeover(1)
	p.mirror.Start()
	returns()

	// The machine is lost with its disk, just after some commands.
	p.first.Run("slot", "pause", "s")
	publisher.Insert(1)
	p.first.Run("slot", "create", "kept")
	p.first.Run("slot", "resume", "s")
	lostAt := time.Now()
	p.first.Kill()
	w.Must(os.RemoveAll(p.first.Dir))
	p.awaitTakeover(2)
	goesOn("lost", lostAt)
	p.first.Shell(w.Dir(), steps[0])
	p.first.AwaitSlot("kept", "is kept", owned)
	contains(t, p.first.Run("status"), "has not come back since this relay took over")
	p.mirror.Start()
	returns()

	// A frozen relay holds its slots and its sessions. It thaws as the mirror.
	lostAt = time.Now()
	p.first.Signal(syscall.SIGSTOP)
	frozen := p.first
	defer frozen.Signal(syscall.SIGCONT)
	p.awaitTakeover(3)
	publisher.Insert(1)
	t.Logf("frozen: commits go on after %s", time.Since(lostAt).Round(10*time.Millisecond))
	frozen.Signal(syscall.SIGCONT)
	returns()
	subscriber.AwaitEqual(publisher)

	// A relay that reaches only its clients takes no command, and sends them away.
	lostAt = time.Now()
	uplinks[p.first].Stall()
	mendUplink, mend := uplinks[p.first].Cut(), p.partition()
	p.awaitTakeover(4)
	goesOn("cut off", lostAt)
	contains(t, p.mirror.Refused("slot", "pause", "s"), "the change is refused")
	_, err := w.TryConnect(p.mirror)
	contains(t, fmt.Sprint(err), "57P03", "may have taken over")
	equal(t, "the successor's note", p.first.Try("slot", "drop", "kept"), harness.Result{Stdout: "dropped slot kept\n"})
	mendUplink()
	mend()
	returns()
	publisher.Await(markers, "walrelay,walrelay_f1,walrelay_g4,walrelay_m")

	// A mirror that lacks a command does not promote itself, and leaves that to the operator.
	mend = p.partition()
	contains(t, p.first.Try("slot", "pause", "s").Stderr, "only this relay has the change")
	p.first.Kill()
	mend()
	p.awaitStandoff("withdrawn its permit")
	p.mirror.Shell(w.Dir(), steps[1])
	p.awaitTakeover(5)
	p.mirror.Start()
	returns()
	goesOn("promoted by hand", time.Now())
	equal(t, "actions", actionsOf(harness.Decode[[]admin.AuditEntry](p.first, "audit")),
		"promote pause create resume promote promote promote drop promote")
}

// TestAMirrorThatWasAwayOrIsDamagedMendsItself also changes both settings wait_for, and a rule, by reloads.
func TestAMirrorThatWasAwayOrIsDamagedMendsItself(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	p := startTwoRelays(w, w.NewRelay(publisher, "--spool-retain=0"), w.NewRelay(publisher, "--spool-retain=0"))
	subscriber := subscribeToBoth(w, "s", p.first, p.mirror)
	p.first.AwaitSlot("s", "taken over", owned)
	reload := func(settings string) {
		w.Must(os.WriteFile(p.file, []byte(settings), 0o600))
		equal(t, "reloaded", p.first.Reload(), true)
	}

	// The guard holds changes back from one reload to the next.
	reload("failover.wait_for = ['absent']\n" + p.settings)
	p.first.AwaitFed(publisher.Insert(1))
	p.first.Await("the guard holds", func(s admin.Status) bool { return s.Guard.HeldBytes > 0 && s.Guard.Problem != "" })
	subscriber.Expect(rowCount, "0")
	reload(p.settings)
	subscriber.AwaitEqual(publisher)

	// The first relay goes on alone, and trims what the mirror never got.
	p.mirror.Stop()
	reload(regexp.MustCompile(`wait_for.*`).ReplaceAllString(p.settings, ""))
	end := publisher.WriteSegments(3)
	publisher.Await(relaySlot("restart_lsn >= '%s'", end), "t")
	publisher.Expect(markers, "walrelay,walrelay_f1,walrelay_g0")
	contains(t, p.first.Run("status"), `the mirror "second" is not connected, and its slot keeps WAL`)
	p.first.Run("slot", "drop", "second", "--purge")
	p.first.Run("slot", "pause", "s")
	publisher.Exec("INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 20000) i")
	p.first.Await("has trimmed", func(s admin.Status) bool { return s.Spool.StartLSN >= end-2<<20 })
	publisher.RemoveWAL()
	reload(p.settings)
	p.mirror.Start()
	p.awaitWhole()
	p.mirror.AwaitFed(publisher.Flushed())

	// The mirror's copy of the backlog is damaged.
	p.mirror.Stop()
	flip(w, filepath.Join(p.mirror.Dir, "feeds", "1", "*.sst"), true)
	p.mirror.Start()
	p.mirror.Try("verify")
	p.mirror.AwaitLog("was damaged, and is replaced")
	p.awaitWhole()
	contains(t, p.mirror.Run("verify"), "no damage")

	// Only the first relay has reloaded a new rule. Its successor keeps that, until the slot's rule changes there.
	reload(p.settings + "[[slot]]\nname = 's*'\ndelay = '1h'\n")
	contains(t, p.mirror.Run("status"), `laxer for slot s than the first relay's rule "s*"`)
	p.first.Kill()
	p.awaitTakeover(1)
	reload(p.settings)
	p.first.Run("slot", "resume", "s")
	p.first.AwaitSlot("s", "is delayed", func(s admin.Slot) bool { return s.Active && s.Gate.State == "delayed" })
	contains(t, p.first.Run("status"), `slot s keeps the rule "s*"`)
	subscriber.Expect("SELECT count(*) < 20000 FROM t", "t")
	reload(p.settings + "[[slot]]\nname = 's'\n")
	subscriber.AwaitEqual(publisher)
}

// TestATakeoverOutlastsACrashAndAFailover has relays that take no WAL, and so have no slot of their own name.
func TestATakeoverOutlastsACrashAndAFailover(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	heir := w.Standby(publisher, "heir")
	uplinks := map[*harness.Relay]*harness.Link{}
	newRelay := func() *harness.Relay {
		r, link := w.NewRelay(publisher, "--upstream-physical=false"), w.Link(publisher)
		r.Conninfo, uplinks[r] = harness.Hosts(link, heir)+" sslmode=disable", link
		return r
	}
	p := startTwoRelays(w, newRelay(), newRelay())

	// The mirror never hears that the primary has given it the fence.
	uplinks[p.mirror].Intercept("WITH taken", true, func() { p.mirror.Signal(syscall.SIGKILL) })
	p.first.Kill()
	p.mirror.Wait()
	publisher.Await(markers, "heir,walrelay_g0,walrelay_g1")
	p.mirror.Start()
	p.awaitTakeover(1)

	// The old relay finds the fence on the next primary, with its successor down.
	heir.Await(markers, "walrelay_g1")
	p.first.Stop()
	publisher.Stop()
	heir.Promote()
	p.mirror.Launch()
	awaitMirror(w, p.mirror, "it has returned", func(m admin.Mirror) bool { return m.Role == "mirror" })
	contains(t, p.mirror.Refused("mirror", "promote", "--force"), "was replaced")
	p.first.Start()
	p.awaitWhole()
	p.first.Kill()
	p.awaitTakeover(2)
	heir.Await(markers, "walrelay_g2")
}
