package feedback

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
)

// diagramOf returns a table of transitions as the sorted lines of a state diagram.
func diagramOf[Phase, Event ~string](transitions map[Phase]map[Event]Phase) (lines []string) {
	name := func(phase Phase) Phase { return cmp.Or(phase, "[*]") }
	for from, steps := range transitions {
		events := map[Phase][]string{}
		for _, event := range slices.Sorted(maps.Keys(steps)) {
			events[steps[event]] = append(events[steps[event]], string(event))
		}
		for to, names := range events {
			lines = append(lines, fmt.Sprintf("%s --> %s: %s", name(from), name(to), strings.Join(names, ", ")))
		}
	}
	slices.Sort(lines)
	return lines
}

func TestTheDocumentedDiagramsHaveEveryTransition(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	for heading, want := range map[string][]string{
		"### A slot\n": diagramOf(slotTransitions), "### A feed\n": diagramOf(feedTransitions),
	} {
		_, section, _ := strings.Cut(string(page), heading)
		_, section, _ = strings.Cut(section, "stateDiagram-v2\n    ")
		section, _, _ = strings.Cut(section, "\n```")
		if got := slices.Sorted(strings.SplitSeq(section, "\n    ")); !slices.Equal(got, want) {
			t.Errorf("%sshows %q, want %q", heading, got, want)
		}
	}
}
