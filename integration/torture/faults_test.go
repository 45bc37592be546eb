//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// cards returns the whole deck: one card for each kind of fault on each of its targets.
func (c *cluster) cards() []card {
	subscriber := func(name string) func() *harness.Server { return func() *harness.Server { return c.subscribers[name] } }
	return slices.Concat(
		serverCards("the primary", primary, c.primary),
		serverCards("the candidate", candidate, c.candidate),
		serverCards("the standby", standby, func() *harness.Server { return c.standby }),
		serverCards("the live subscriber", liveSubscriber, subscriber("live")),
		serverCards("the delayed subscriber", delayedSubscriber, subscriber("delayed")),
		serverCards("the tier's subscriber", tierSubscriber, subscriber("tiered")),
		c.relayCards("the first relay", first, c.first),
		c.relayCards("the mirror", mirror, c.mirror),
		c.relayCards("the tier relay", tier, func() *relay { return c.tier }),
		c.pathCards("to the nodes", upstreamPath),
		c.pathCards("of the mirror", mirrorPath),
		c.pathCards("of the consumers", consumerPath),
		c.pathCards("of the tier relay", tierPath),
		c.pathCards("of the tier's consumers", tierConsumerPath),
		c.powerCards(),
		c.probeCards(),
		c.promotionCards(),
		c.partitionCards(),
		c.archiveCards(),
		[]card{c.guestCard(false, false), c.guestCard(false, true), c.guestCard(true, false), c.guestCard(true, true)},
		[]card{c.adoptionCard(false), c.adoptionCard(true), c.pollCard()},
		c.keyCards(),
		[]card{c.abandonedCard(true), c.abandonedCard(false)},
		[]card{c.unusedFeedCard()},
		c.synchronousCards(),
		c.resyncCards(),
		[]card{c.undoCard()},
		slices.Repeat([]card{c.burstCard()}, 4),
	)
}

func serverCards(target string, holds parts, server func() *harness.Server) []card {
	return []card{
		{kind: "SIGKILL", target: target, holds: holds, inject: func(*rand.Rand) func() {
			server().KillAll()
			return server().Start
		}},
		{kind: "SIGSTOP", target: target, holds: holds, inject: func(*rand.Rand) func() { return server().Freeze() }},
	}
}

func (c *cluster) relayCards(target string, holds parts, r func() *relay) []card {
	return []card{
		{kind: "SIGKILL", target: target, holds: holds, endsRelay: true, inject: func(*rand.Rand) func() {
			c.kill(r())
			return r().Start
		}},
		{kind: "SIGSTOP", target: target, holds: holds, inject: func(*rand.Rand) func() { return r().Freeze() }},
		{kind: "full disk", target: target, holds: holds, inject: func(*rand.Rand) func() {
			r().disk.Fill()
			return r().disk.Free
		}},
		{kind: "reload", target: target, holds: holds, inject: func(random *rand.Rand) func() {
			c.reload(r(), random)
			return nil
		}},
	}
}

// kill sends a relay SIGKILL. It first checks the relay's peak memory, which cannot be read afterwards.
func (c *cluster) kill(r *relay) {
	c.checkMemory(r)
	r.Kill()
	r.killedAt = time.Now()
}

// reload requires that a relay refuses invalid settings, and then takes random valid ones.
func (c *cluster) reload(r *relay, random *rand.Rand) {
	c.configure(r, "spool.retain = 'briefly'")
	if r.Reload() {
		c.t.Fatal("a relay took invalid settings")
	}
	c.configure(r, fmt.Sprintf("spool.retain = '%ds'\nconsumer.timeout = '%ds'", random.IntN(10), 2+random.IntN(3)))
	if !r.Reload() {
		c.t.Fatal("a relay refused valid settings")
	}
}

func (c *cluster) pathCards(target string, path parts) []card {
	each := func(do func(*harness.Link)) {
		for _, link := range c.paths[path] {
			do(link)
		}
	}
	return []card{
		{kind: "cut links", target: target, holds: path, inject: func(*rand.Rand) func() { return c.cut(path) }},
		// The reset stands for TCP's keepalive: between commands PostgreSQL's own clients would wait for ever.
		{kind: "stalled links", target: target, holds: path, inject: func(*rand.Rand) func() {
			each((*harness.Link).Stall)
			return func() { each((*harness.Link).Reset) }
		}},
	}
}

func (c *cluster) cut(path parts) (mend func()) {
	var mends []func()
	for _, link := range c.paths[path] {
		mends = append(mends, link.Cut())
	}
	return func() {
		for _, mend := range mends {
			mend()
		}
	}
}
