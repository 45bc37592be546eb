package lives

import (
	"math/rand/v2"
	"slices"
	"time"
)

// generator draws a history. It needs no server, so the seed and the version alone decide the steps.
type generator struct {
	*history
	random  *rand.Rand
	version int
	// selective allows row filters, column lists and the option publish.
	selective bool
}

// move adds one random step to the history, after any steps that it needs. It adds nothing if the state forbids it.
type move func(*generator)

// themes group the moves. Each history uses only some themes, so that their moves meet each other often.
var themes = []struct {
	percent int
	moves   []move
}{
	{80, []move{
		(*generator).addPublication, (*generator).addPublication,
		(*generator).dropPublication, (*generator).setPublication,
	}},
	{40, []move{
		(*generator).alterMember, (*generator).alterActions, (*generator).refresh, (*generator).createPublication,
	}},
	{30, []move{(*generator).changeOption}},
	{20, []move{(*generator).changeSetting}},
	{40, []move{(*generator).swapTable, (*generator).swapTable, (*generator).alterTable, (*generator).rewriteRows}},
	{35, []move{(*generator).look, (*generator).look}},
	{35, []move{(*generator).restart}},
	{25, []move{(*generator).gate}},
}

func generate(seed uint64, version int) *history {
	g := &generator{history: &history{seed: seed}, random: rand.New(rand.NewPCG(seed, 0)), version: version}
	g.asText, g.selective = g.chance(50), g.chance(40)
	if g.chance(25) {
		g.margin = pick(g, time.Millisecond, 100*time.Millisecond)
	}
	var moves []move
	for len(moves) < 2 {
		for _, theme := range themes {
			if g.chance(theme.percent) {
				moves = append(moves, theme.moves...)
			}
		}
	}
	moves = append(moves, (*generator).fallBehind)

	g.setUp()
	for range 1 + g.random.IntN(2) {
		if g.chance(85) {
			g.fallBehind()
		}
		// The bound on tries ends a round in which no move is possible.
		for end, tries := len(g.steps)+2+g.random.IntN(4), 0; len(g.steps) < end && tries < 50; tries++ {
			pick(g, moves...)(g)
		}
		g.compare()
	}
	return g.history
}

func (g *generator) chance(percent int) bool { return g.random.IntN(100) < percent }

func pick[T any](g *generator, choices ...T) T { return choices[g.random.IntN(len(choices))] }

// now returns a copy of the state after the latest step.
func (g *generator) now() state { return g.steps[len(g.steps)-1].after }

// add appends a step, and draws how many transactions are written before the next one.
func (g *generator) add(s step) {
	s.dwell = pick(g, 0, 5, 20, 50)
	g.steps = append(g.steps, s)
}

// safe reports whether PostgreSQL can go on replicating in the state next, however far a subscriber lags. Now
// and then it allows a publication that is younger than the backlog, since the relay must cope with that too.
func (g *generator) safe(next state) bool {
	n := len(g.steps)
	states := []state{next}
	for _, s := range g.steps[g.lastComparison(n):] {
		states = append(states, s.after)
	}
	for _, written := range states {
		if slices.ContainsFunc(states, func(worker state) bool { return written.catalog.clashes(worker.publications) }) {
			return false
		}
	}
	return g.version >= 18 || !g.asksTooEarly(n, next) || g.chance(30)
}

// anyTable returns a table other than the paced one.
func (g *generator) anyTable() table { return table(1 + g.random.IntN(tableCount-1)) }

func (g *generator) anyPublication() publicationID {
	for {
		if p := publicationID(g.random.IntN(publicationCount)); g.now().catalog[p].exists {
			return p
		}
	}
}

// somePublications returns a set of one or two publications that exist.
func (g *generator) somePublications() (set publicationSet) {
	for range 1 + g.random.IntN(2) {
		set[g.anyPublication()] = true
	}
	return set
}
