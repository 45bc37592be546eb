package feedback

import (
	"fmt"
	"slices"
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
		"own-name": &event.OwnName, "complete": &event.Complete, "promote-after": &event.PromoteAfter,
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

// roleBench is a relay's role on disk, and the outcome of its latest event.
type roleBench struct {
	stored Role
	last   RoleStep
}

func (b *roleBench) run(t *testing.T, words []string) {
	t.Helper()
	if words[0] == "crash" {
		b.last = RoleStep{Next: b.stored}
		return
	}
	b.last = b.last.Next.Step(parseRoleEvent(t, words))
	if b.last.Store {
		b.stored = b.last.Next.Stored()
	}
}

func (b *roleBench) outcome() string {
	step := b.last
	text := fmt.Sprintf("%s %d/%d", step.Next.State, step.Next.Lineage, step.Next.Generation)
	if step.Next.MustEvict {
		text += ", must evict"
	}
	if step.Next.Unbacked {
		text += ", unbacked"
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
	runTranscripts(t, "testdata/role.txt", func() transcriptBench {
		empty := Role{State: RoleNew}
		return &roleBench{stored: empty, last: RoleStep{Next: empty}}
	})
}
