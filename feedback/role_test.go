package feedback

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// parseRoleEvent reads an event of a transcript.
func parseRoleEvent(t *testing.T, words []string) RoleEvent {
	t.Helper()
	event, noCluster := RoleEvent{Kind: RoleEventKind(words[0])}, false
	if !slices.ContainsFunc(roleTransitions, func(row roleTransition) bool { return row.on == event.Kind }) {
		t.Fatalf("unknown event %q", words[0])
	}
	if event.Kind == OnStart {
		event.Lineage = 7
	}
	facts := map[string]*bool{
		"mirror-of": &event.MirrorOf, "waits": &event.WaitsForMirror, "used": &event.HasUpstream,
		"awaits-hello": &event.AwaitsHello, "newer": &event.Newer, "named": &event.Named,
		"force": &event.Force, "first-answers": &event.FirstAnswers, "no-cluster": &noCluster,
	}
	for _, word := range words[1:] {
		if fact := facts[word]; fact != nil {
			*fact = true
		} else if _, err := fmt.Sscanf(word, "%d/%d", &event.Lineage, &event.Generation); err != nil {
			t.Fatalf("unknown fact %q", word)
		}
	}
	event.KnowsCluster = !noCluster
	return event
}

func describeRoleStep(step RoleStep) string {
	text := fmt.Sprintf("%s %d/%d", step.Next.State, step.Next.Lineage, step.Next.Generation)
	if step.Next.MustEvict {
		text += ", must evict"
	}
	if step.Store {
		text += ", stored"
	}
	if step.Refusal != "" {
		text += ", refused: " + string(step.Refusal)
	}
	return text
}

func TestRoleTranscripts(t *testing.T) {
	content, err := os.ReadFile("testdata/role.txt")
	if err != nil {
		t.Fatal(err)
	}
	for _, scenario := range strings.Split(string(content), "\n== ")[1:] {
		name, script, _ := strings.Cut(scenario, "\n")
		t.Run(name, func(t *testing.T) {
			stored := Role{State: RoleNew}
			step := RoleStep{Next: stored}
			for line := range strings.SplitSeq(strings.TrimSpace(script), "\n") {
				events, want, _ := strings.Cut(line, "->")
				for event := range strings.SplitSeq(events, ";") {
					if words := strings.Fields(event); words[0] == "crash" {
						step = RoleStep{Next: stored}
					} else {
						step = step.Next.Step(parseRoleEvent(t, words))
					}
					if step.Store {
						stored = step.Next.Stored()
					}
				}
				if got := describeRoleStep(step); got != strings.TrimSpace(want) {
					t.Fatalf("%s\ngot: %s", line, got)
				}
			}
		})
	}
}
