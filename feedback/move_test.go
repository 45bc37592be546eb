package feedback

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// moveBench is a slot and its namesake. Each line of a transcript ends with one run of the slot's move.
type moveBench struct {
	move     Move
	upstream Sighting
	// begins is where a new namesake would begin. At zero it is gone as soon as it is created.
	begins protocol.LSN
	// crashAfter is the action after which the next run ends, if any.
	crashAfter MoveAction
}

func (b *moveBench) run(t *testing.T, words []string) {
	t.Helper()
	switch words[0] {
	case "slot":
		b.move = Move{Name: "s", Phase: SlotPhase(words[1])}
		b.run(t, append([]string{"is"}, words[2:]...))
	case "is":
		setFacts(t, words[1:], map[string]*bool{
			"logical": &b.move.Logical, "protected": &b.move.Protected, "invalidated": &b.move.Invalidated,
		})
	case "flushed":
		b.move.Flushed = parsePosition(t, words[1])
	case "recorded":
		b.move.Namesake = Namesake{Position: parsePosition(t, words[1])}
	case "upstream":
		b.upstream = sightingAt(parsePosition(t, words[1]))
		setFacts(t, words[2:], map[string]*bool{
			"exists": &b.upstream.Exists, "inexact": &b.upstream.Inexact, "other-type": &b.upstream.OtherType,
			"active": &b.upstream.Active, "synchronized": &b.upstream.Synchronized, "usable": &b.upstream.Usable,
		})
	case "begins":
		b.begins = parsePosition(t, words[1])
	case "crash-after":
		b.crashAfter = MoveAction(words[1])
	case "again":
	default:
		t.Fatalf("unknown command %q", words[0])
	}
}

// outcome runs the move until it rests, finishes or crashes, and lists its steps.
func (b *moveBench) outcome() string {
	const maxSteps = 10
	b.move.Run = MoveRun{}
	var steps []string
	for range maxSteps {
		step := b.move.Next()
		steps = append(steps, b.carryOut(step))
		if step.Action == b.crashAfter {
			b.crashAfter = ""
			break
		}
		if step.Action == MoveRest || step.Action == MoveFinish {
			break
		}
	}
	return strings.Join(steps, ", ")
}

// carryOut does what a step asks for, and describes it.
func (b *moveBench) carryOut(step MoveStep) string {
	text, run := string(step.Action), &b.move.Run
	switch step.Action {
	case MoveRest:
	case MoveSecure:
		run.Secured = true
	case MoveLook:
		run.Seen = new(b.upstream)
	case MoveDrop:
		b.upstream, run.Seen = Sighting{}, &Sighting{}
	case MoveCreate:
		run.Seen, run.Created = nil, true
		if b.move.Logical && b.begins > b.move.Flushed {
			run.Ahead = b.begins
		} else {
			b.upstream = sightingAt(b.begins)
		}
	case MoveRecord:
		b.move.Namesake = step.Namesake
		text += fmt.Sprintf(" %d", step.Namesake.Position)
	case MoveHandOver:
		run.HandedOver = new(b.move.Namesake)
		if b.move.Logical {
			b.upstream.Position = max(b.upstream.Position, b.move.Flushed)
			run.HandedOver.Position = b.upstream.Position
		}
	case MoveFinish:
		next, possible := b.move.Phase.After(step.Event)
		if !possible {
			return "impossible " + string(step.Event)
		}
		b.move.Phase, b.move.Namesake = next, step.Namesake
		text = cmp.Or(string(next), "absent")
		if step.Namesake.Position != 0 {
			text += fmt.Sprintf(" at %d", step.Namesake.Position)
		}
	}
	if step.Note != "" {
		text += " (" + abridge(step.Note) + ")"
	}
	return text
}

// abridge returns the first clause of a note's cause.
func abridge(note string) string {
	note = strings.TrimPrefix(note, "the original stays on the upstream, where it holds WAL: ")
	note, _, _ = strings.Cut(note, ",")
	note, _, _ = strings.Cut(note, " (")
	return note
}

func TestMoveTranscripts(t *testing.T) {
	runTranscripts(t, "testdata/move.txt", func() transcriptBench { return &moveBench{} })
}

func TestAReleasedSlotStaysUpstreamUntilItHasMoved(t *testing.T) {
	for name, c := range map[string]struct {
		phase SlotPhase
		seen  Sighting
		want  bool
	}{
		"unmoved":                 {SlotReleased, sightingAt(20), true},
		"moved back by a crash":   {SlotReleased, sightingAt(10), true},
		"moved":                   {SlotReleased, sightingAt(21), false},
		"hidden":                  {SlotReleased, Sighting{Exists: true, Position: 30, Inexact: true}, true},
		"gone":                    {SlotReleased, Sighting{}, false},
		"moved through the relay": {SlotForwarded, sightingAt(21), true},
		"never released":          {SlotUpstream, sightingAt(20), false},
	} {
		move := Move{Phase: c.phase, Namesake: Namesake{Position: 20}}
		if move.StaysUpstream(c.seen) != c.want {
			t.Errorf("%s: want %t", name, c.want)
		}
	}
}

func TestOnlyAnOriginalDoesNotBlockARelease(t *testing.T) {
	physical := Move{Phase: SlotTakingOver, Namesake: Namesake{Position: 20}}
	logical := Move{Phase: SlotTakingOver, Namesake: Namesake{Position: 20}, Logical: true}
	for name, c := range map[string]struct {
		move Move
		seen Sighting
		want bool
	}{
		"a free name":                        {Move{Phase: SlotOwned}, Sighting{}, false},
		"a stranger's slot":                  {Move{Phase: SlotOwned}, sightingAt(20), true},
		"a physical original":                {physical, sightingAt(20), false},
		"a physical original that has moved": {physical, sightingAt(21), false},
		"a logical slot in its place":        {physical, Sighting{Exists: true, OtherType: true}, true},
		"a logical original":                 {logical, sightingAt(20), false},
		"a logical original that has moved":  {logical, sightingAt(21), true},
		"a logical original that is invalid": {logical, Sighting{Exists: true, Position: 20}, true},
	} {
		if c.move.BlocksRelease(c.seen) != c.want {
			t.Errorf("%s: want %t", name, c.want)
		}
	}
}
