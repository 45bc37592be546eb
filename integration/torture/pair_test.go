//go:build torture

package torture

import (
	"math/rand/v2"
	"os"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// The mirror always has a permit. Its mirror.promote_after is eager during the faults that are about a takeover, and
// otherwise patient, so that the schedule knows which relay is the first.
const eager, patient = 3 * time.Second, time.Hour

const onePromise promise = "of one first relay"

func (c *cluster) partitionCards() []card {
	partition := func(target string, endsRelay bool, run func()) card {
		inject := func(*rand.Rand) func() { run(); return nil }
		return card{kind: "partition", target: target, holds: trunk, probe: true, endsRelay: endsRelay, inject: inject}
	}
	return []card{
		partition("of the pair", false, func() {
			c.setPromoteAfter(eager)
			mend := c.cut(mirrorPath)
			c.requireNoTakeover()
			mend()
			c.setPromoteAfter(patient)
		}),
		partition("of the pair, with a command that the mirror lacks", true, func() {
			c.setPromoteAfter(eager)
			mend := c.cut(mirrorPath)
			c.first().Run("slot", "create", "unmirrored")
			c.kill(c.first())
			c.requireNoTakeover()
			mend()
			c.first().Start()
			c.setPromoteAfter(patient)
			c.first().Run("slot", "drop", "unmirrored", "--purge")
		}),
	}
}

// requireNoTakeover gives the mirror more than the time that a takeover takes.
func (c *cluster) requireNoTakeover() {
	for began := time.Now(); time.Since(began) < eager+2*time.Second; nap(c.ctx, 200*time.Millisecond) {
		status, err := c.mirror().TryStatus()
		c.require(err == nil && status.IsMirror(), onePromise, "the mirror has promoted itself: %+v, %v", status.Mirror, err)
	}
}

// awaitPart waits for a relay's part in the pair. The relay does not answer while it changes its role.
func (c *cluster) awaitPart(r *relay, what string, holds func(admin.Mirror) bool) {
	c.await(func() error {
		status, err := r.TryStatus()
		if err != nil {
			return err
		}
		return unless(status.Mirror != nil && holds(*status.Mirror), "%s: %+v", what, status.Mirror)
	})
}

func (c *cluster) awaitFirst(generation uint32) {
	c.awaitPart(c.first(), "no first relay", func(m admin.Mirror) bool {
		return m.Role == "first" && m.Generation == generation
	})
}

// awaitMirror waits until the mirror would take over after that time.
func (c *cluster) awaitMirror(after time.Duration) {
	c.awaitPart(c.mirror(), "no mirror that would take over", func(m admin.Mirror) bool {
		return m.Role == "mirror" && m.Connected && m.Automatic && time.Duration(m.PromoteAfter) == after
	})
}

func (c *cluster) reloadPromoteAfter(r *relay, after time.Duration) {
	r.promoteAfter = after
	c.configure(r, "spool.retain = '5s'")
	if !r.Reload() {
		c.t.Fatal("a relay refused valid settings")
	}
}

func (c *cluster) setPromoteAfter(after time.Duration) {
	c.reloadPromoteAfter(c.mirror(), after)
	c.awaitMirror(after)
}

// replaceFirst has the mirror take the place of the first relay, which lose gets rid of and bringBack brings back. A
// slot that the first has just confirmed must be on its successor.
func (c *cluster) replaceFirst(after time.Duration, lose func(*relay), bringBack func(*relay)) {
	c.setPromoteAfter(after)
	old, generation := c.first(), c.first().Status().Mirror.Generation
	note := old.Try("slot", "create", "confirmed")
	c.require(note.Status == 0 && note.Stderr == "", onePromise, "a whole pair did not confirm a command: %+v", note)
	lostAt := time.Now()
	lose(old)
	c.serving = 1 - c.serving
	c.awaitFirst(generation + 1)
	tookOver := time.Since(lostAt)
	c.first().AwaitDurable(c.mark())
	c.note("  the mirror took over after %s, and had new WAL after %s",
		tookOver.Round(time.Millisecond), time.Since(lostAt).Round(time.Millisecond))
	dropped := c.first().Try("slot", "drop", "confirmed", "--purge")
	c.require(dropped.Status == 0, durableFirst, "the successor lacks a slot that was confirmed: %+v", dropped)
	c.reloadPromoteAfter(c.first(), patient)

	bringBack(old)
	late := old.Try("slot", "create", "late")
	c.require(late.Status != 0, onePromise, "the replaced relay took a command: %+v", late)
	c.awaitMirror(patient)
}

func (c *cluster) promoteMirror() {
	c.replaceFirst(patient, func(r *relay) {
		c.kill(r)
		c.alterNow()
		c.mirror().Run("mirror", "promote")
	}, func(r *relay) { r.Launch() })
}

func (c *cluster) takeOverFromKilled(deleteDirectory bool) {
	c.replaceFirst(eager, func(r *relay) {
		c.kill(r)
		c.alterNow()
		if deleteDirectory {
			c.Must(os.RemoveAll(r.Dir))
		}
	}, func(r *relay) { r.Launch() })
}

func (c *cluster) takeOverFromFrozen() {
	var thaw func()
	c.replaceFirst(eager, func(r *relay) {
		thaw = r.Freeze()
		c.alterNow()
	}, func(*relay) { thaw() })
}
