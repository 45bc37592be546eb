package feedback

import (
	"slices"
	"strings"
	"testing"
)

// modelStep is one atomic step in a model of the world. It changes nothing in a state in which it cannot happen.
type modelStep[World any] struct {
	name string
	run  func(*World)
}

// explore visits every state that the steps can reach from start, in any order, and returns those states. violation
// names the invariant that a state breaks, or returns "". The test fails with a shortest path to such a state.
func explore[World comparable](
	t *testing.T, start World, steps []modelStep[World], violation func(World) string,
) []World {
	t.Helper()
	type origin struct{ state, step int }
	states, origins, seen := []World{start}, []origin{{}}, map[World]bool{start: true}
	var next World
	for i := 0; i < len(states); i++ {
		if broken := violation(states[i]); broken != "" {
			var path []string
			for at := i; at != 0; at = origins[at].state {
				path = append(path, steps[origins[at].step].name)
			}
			slices.Reverse(path)
			t.Fatalf("%s after: %s\n%+v", broken, strings.Join(path, ", "), states[i])
		}
		for n, step := range steps {
			next = states[i]
			step.run(&next)
			if next != states[i] && !seen[next] {
				seen[next] = true
				states, origins = append(states, next), append(origins, origin{state: i, step: n})
			}
		}
	}
	t.Logf("visited %d states", len(states))
	return states
}

// settle takes the steps in turn until a whole round changes nothing. It reports whether the world came to rest.
func settle[World comparable](world *World, steps []modelStep[World]) (atRest bool) {
	const maxRounds = 50
	for range maxRounds {
		before := *world
		for _, step := range steps {
			step.run(world)
		}
		if *world == before {
			return true
		}
	}
	return false
}

// requireReached fails unless each goal is met in some state, since a model that goes nowhere breaks no invariant.
func requireReached[World any](t *testing.T, states []World, goals map[string]func(World) bool) {
	t.Helper()
	for name, goal := range goals {
		if !slices.ContainsFunc(states, goal) {
			t.Errorf("no state has %s", name)
		}
	}
}
