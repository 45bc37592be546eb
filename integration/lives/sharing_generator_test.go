package lives

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"time"
)

const minConsumers, maxConsumers = 4, 8

// sharingStep is one thing that happens to a sharing history's publisher, relay or consumers.
type sharingStep struct {
	text string
	play func(*sharingLife)
}

// plannedConsumer is what the generator knows of a consumer.
type plannedConsumer struct {
	number       int
	publications []int
	away         bool
	// caughtUp is the latest step that the consumer has certainly passed, and asked the one at which it got its request.
	caughtUp, asked int
}

// sharingGenerator draws a sharing history. The seed and the version alone decide the steps.
type sharingGenerator struct {
	random  *rand.Rand
	version int
	steps   []sharingStep

	// These percentages are drawn for each history, so that some share throughout and some have much in the way. They
	// are those of: row filters on each kind of table; schemas; publish_via_partition_root; publish; tables with one
	// of shapedColumns; consumers with display settings.
	narrowPrivate, narrowContested, wide, viaRoot, fewerOperations, shaped, displays int
	ddl                                                                              []ddl

	catalog sharingCatalog
	// publications is how many of the catalog's the history uses.
	publications int
	// vacated has, for each publication, the latest step in which its name may have stood for none.
	vacated   [maxPublications]int
	consumers []*plannedConsumer
	joined    int
	// down says that the relay is stopped or frozen.
	down   bool
	lastID int
}

func generateSharing(seed uint64, version int) []sharingStep {
	g := &sharingGenerator{random: rand.New(rand.NewPCG(seed, 1)), version: version}
	g.drawThemes()
	g.setUp()
	// Later on, a feed can have to wait for a consumer that is away, or for a pause that has doubled several times.
	for _, limit := range []time.Duration{30 * time.Second, 5 * time.Second} {
		g.catchUp()
		g.add("wait for feeds to share", func(l *sharingLife) { l.awaitSharing(limit) })
		for range 4 {
			g.write()
		}
		if g.chance(40) {
			g.overlap()
		}
		if g.chance(50) {
			g.catchUp()
		}
		g.round()
	}
	g.run(g.insertEverywhere())
	for _, c := range g.consumers {
		if c.away {
			g.toggleAway(c)
		}
	}
	g.catchUp()
	return g.steps
}

func (g *sharingGenerator) chance(percent int) bool { return g.random.IntN(100) < percent }

func oneOf[T any](g *sharingGenerator, choices ...T) T { return choices[g.random.IntN(len(choices))] }

func (g *sharingGenerator) add(text string, play func(*sharingLife)) {
	g.steps = append(g.steps, sharingStep{text: text, play: play})
}

// run adds a step that runs SQL on the publisher.
func (g *sharingGenerator) run(sql string) {
	g.add(sql, func(l *sharingLife) { l.run(l.publisher, sql) })
}

func (g *sharingGenerator) drawThemes() {
	if g.version >= 15 {
		g.narrowPrivate, g.narrowContested = oneOf(g, 0, 60), oneOf(g, 0, 0, 20)
	}
	g.wide, g.viaRoot, g.fewerOperations = oneOf(g, 0, 20, 50), oneOf(g, 0, 0, 30, 100), oneOf(g, 0, 40)
	g.shaped, g.displays = oneOf(g, 0, 0, 25), oneOf(g, 0, 50)
	for len(g.ddl) == 0 {
		for _, theme := range [][]ddl{memberDDL, publicationDDL, tableDDL, partitionDDL} {
			if g.chance(50) {
				g.ddl = append(g.ddl, theme...)
			}
		}
	}
}

func (g *sharingGenerator) setUp() {
	consumers := minConsumers + g.random.IntN(maxConsumers-minConsumers+1)
	g.publications = consumers + 1
	schema := []string{
		"CREATE SCHEMA s1; CREATE SCHEMA s2; CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN birthday AS date",
	}
	for t := range firstPrivate + tableID(g.publications) {
		g.drawTable(t)
		schema = append(schema, g.catalog.createTable(t))
	}
	for p := range g.publications {
		g.drawPublication(p)
		schema = append(schema, g.catalog.createPublication(p))
	}
	g.run(strings.Join(schema, ";\n       "))
	for p := range consumers {
		g.joinWith(p)
	}
}

// round adds some moves, in most rounds some of them while the relay is down.
func (g *sharingGenerator) round() {
	var comeBack func()
	outage := g.random.IntN(6)
	for n := range 3 + g.random.IntN(3) {
		if n == outage {
			comeBack = g.outage()
		}
		g.move()
		g.write()
	}
	if comeBack != nil {
		comeBack()
		if g.chance(50) {
			g.move()
		}
		g.write()
	}
}

func (g *sharingGenerator) move() {
	switch n := g.random.IntN(100); {
	case n < 55:
		g.alter()
	case n < 67:
		g.changeRequest()
	case n < 79:
		g.toggleAway(oneOf(g, g.consumers...))
	case n < 86:
		g.join()
	case n < 91:
		g.leave()
	case n < 95:
		g.overlap()
	default:
		kind := oneOf(g, "physical", "logical")
		g.add("terminate the relay's "+kind+" walsenders", func(l *sharingLife) { l.terminate(kind) })
	}
}

// outage takes the relay away, and returns the function that brings it back.
func (g *sharingGenerator) outage() (comeBack func()) {
	back := sharingStep{"start the relay", func(l *sharingLife) { l.relay.Start() }}
	switch g.random.IntN(3) {
	case 0:
		g.add("stop the relay", func(l *sharingLife) { l.noteShares(); l.relay.Stop() })
	case 1:
		g.add("kill the relay", func(l *sharingLife) { l.noteShares(); l.relay.Kill() })
	default:
		g.add("freeze the relay", func(l *sharingLife) { l.noteShares(); l.relay.Signal(syscall.SIGSTOP) })
		back = sharingStep{"thaw the relay", func(l *sharingLife) { l.relay.Signal(syscall.SIGCONT) }}
	}
	g.down = true
	return func() {
		g.steps, g.down = append(g.steps, back), false
	}
}

// catchUp has all consumers that are not away read all that was written.
func (g *sharingGenerator) catchUp() {
	g.run(g.insert(lasting, 1, 1)) // Its commit flushes any message before it.
	for _, c := range g.consumers {
		if !c.away {
			c.caughtUp = len(g.steps)
		}
	}
	g.add("the consumers catch up", (*sharingLife).catchUp)
}

// awaited reports whether a consumer has asked for a publication, and the relay may not have seen that yet. The relay
// refuses a new request for a publication that does not exist.
func (g *sharingGenerator) awaited(p int) bool {
	return slices.ContainsFunc(g.consumers, func(c *plannedConsumer) bool {
		return c.asked >= c.caughtUp && slices.Contains(c.publications, p)
	})
}

// nameable returns a publication that has had its name ever since a step. The relay holds a slot whose backlog is
// older than its new publication. The publication 0 always qualifies.
func (g *sharingGenerator) nameable(since int) int {
	for {
		p := g.random.IntN(g.publications)
		if state := g.catalog.publications[p]; state.exists && !state.renamed && g.vacated[p] < since {
			return p
		}
	}
}

// drawRequest gives a consumer the publication p, perhaps another, and new options.
func (g *sharingGenerator) drawRequest(c *plannedConsumer, p int) request {
	c.publications, c.asked = []int{p}, len(g.steps)
	if other := g.nameable(c.caughtUp); other != p && g.chance(25) {
		c.publications = append(c.publications, other)
	}
	r := request{messages: g.chance(40), binary: g.chance(3), localOnly: g.version >= 16 && g.chance(30)}
	for _, p := range c.publications {
		r.publications = append(r.publications, fmt.Sprint("p", p))
	}
	r.streaming = oneOf(g, "", "on")
	if g.version >= 16 && g.chance(25) {
		r.streaming = "parallel"
	}
	if g.chance(g.displays) {
		r.setting = oneOf(g, "DateStyle=ISO,DMY", "DateStyle=SQL,DMY", "DateStyle=German", "TimeZone=Asia/Tokyo",
			"IntervalStyle=iso_8601", "bytea_output=escape", "extra_float_digits=0", "extra_float_digits=3", "search_path=s1")
	}
	return r
}

func (g *sharingGenerator) join() {
	if len(g.consumers) < maxConsumers {
		g.joinWith(g.nameable(len(g.steps)))
	}
}

func (g *sharingGenerator) joinWith(p int) {
	c := &plannedConsumer{number: g.joined, caughtUp: len(g.steps)}
	g.consumers, g.joined = append(g.consumers, c), g.joined+1
	r := g.drawRequest(c, p)
	g.add(fmt.Sprintf("c%d joins with %s", c.number, r), func(l *sharingLife) { l.join(r) })
}

func (g *sharingGenerator) leave() {
	if g.down || len(g.consumers) <= minConsumers {
		return
	}
	i := g.random.IntN(len(g.consumers))
	n := g.consumers[i].number
	g.consumers = slices.Delete(g.consumers, i, i+1)
	g.add(fmt.Sprintf("c%d drops its slot", n), func(l *sharingLife) { l.leave(l.consumers[n]) })
}

func (g *sharingGenerator) changeRequest() {
	c := oneOf(g, g.consumers...)
	r := g.drawRequest(c, g.nameable(c.caughtUp))
	c.away = false
	g.add(fmt.Sprintf("c%d reconnects with %s", c.number, r), func(l *sharingLife) { l.ask(l.consumers[c.number], r) })
}

func (g *sharingGenerator) toggleAway(c *plannedConsumer) {
	c.away = !c.away
	if c.away {
		g.add(fmt.Sprintf("c%d disconnects", c.number), func(l *sharingLife) { l.consumers[c.number].disconnect() })
		return
	}
	g.add(fmt.Sprintf("c%d comes back", c.number), func(l *sharingLife) { l.consumers[c.number].connect() })
}
