package feedback

import (
	"cmp"
	"strings"
	"testing"
)

// slotBench is the phase of one slot.
type slotBench struct{ phase SlotPhase }

func (b *slotBench) run(t *testing.T, words []string) {
	t.Helper()
	next, possible := b.phase.After(SlotEvent(words[0]))
	if !possible {
		t.Fatalf("the phase %q does not allow %q", b.phase, words[0])
	}
	b.phase = next
}

// outcome also lists the events that the phase allows, so a transcript that visits a phase pins down its row of the
// table of transitions.
func (b *slotBench) outcome() string {
	text := cmp.Or(string(b.phase), "absent")
	if b.phase.Tombstone() {
		text += " tombstone"
	}
	var allowed []string
	for _, event := range []SlotEvent{
		SlotCreate, SlotCreateUpstream, SlotTakeOver, SlotNamesakeGone, SlotFollow, SlotEvict, SlotRelease, SlotAbandon,
		SlotHandOver, SlotForward, SlotSettle, SlotDrop, SlotForget,
	} {
		if b.phase.Allows(event) {
			allowed = append(allowed, string(event))
		}
	}
	return text + ": " + strings.Join(allowed, " ")
}

func TestSlotTranscripts(t *testing.T) {
	runTranscripts(t, "testdata/slot.txt", func() transcriptBench { return &slotBench{} })
}

func TestReasonToKeepANamesake(t *testing.T) {
	recorded := Namesake{Position: 20}
	for name, c := range map[string]struct {
		namesake Namesake
		seen     Sighting
		want     string
	}{
		"where it was":                {recorded, Sighting{Position: 20}, ""},
		"moved back by a crash":       {recorded, Sighting{Position: 10}, ""},
		"invalidated":                 {recorded, Sighting{}, ""},
		"moved on":                    {recorded, Sighting{Position: 21}, "it has moved"},
		"used for the first time":     {Namesake{}, Sighting{Position: 1}, "it has moved"},
		"waited for by logical slots": {recorded, Sighting{Position: 20, Synchronized: true}, "synchronized_standby"},
		"replaced by a logical slot":  {recorded, Sighting{Position: 20, OtherType: true}, "a logical slot"},
		"hidden now":                  {recorded, Sighting{Position: 20, Inexact: true}, "cannot see"},
		"hidden at the takeover":      {Namesake{Position: 20, Inexact: true}, Sighting{Position: 20}, "cannot see"},
	} {
		got := c.namesake.ReasonToKeep(c.seen)
		if !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
