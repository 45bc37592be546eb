package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestAReaderDiscardsNothingThatItWasNotShown(t *testing.T) {
	const anywhere = protocol.MaxLSN
	short := func(reader string, at protocol.LSN) ChangesOutcome {
		return ChangesOutcome{Reader: reader, Reached: at, Short: true}
	}
	whole := func(reader string, at protocol.LSN) ChangesOutcome {
		return ChangesOutcome{Reader: reader, Reached: at}
	}
	get := ChangesCall{Get: true, Reader: "me", From: 100, Present: 900}
	var none Delivery
	cut := none.Peeked(short("me", 300))
	for name, c := range map[string]struct {
		after        Delivery
		get, advance protocol.LSN
	}{
		"no call":                         {none, 900, anywhere},
		"a short peek":                    {cut, 300, 300},
		"a later short peek":              {cut.Peeked(short("me", 400)), 400, 400},
		"a later whole peek":              {cut.Peeked(whole("me", 800)), 900, anywhere},
		"a later peek at less":            {cut.Peeked(whole("me", 200)), 300, 300},
		"another's later peek":            {cut.Peeked(whole("monitor", 800)), 300, 300},
		"another's later short peek":      {none.Peeked(whole("me", 800)).Peeked(short("monitor", 300)), 900, anywhere},
		"only others' peeks":              {none.Peeked(short("a", 300)).Peeked(short("b", 400)), 400, 400},
		"a peek that the slot has passed": {none.Peeked(short("me", 50)), 900, anywhere},
		"a get of a part":                 {cut.Got(whole("me", 200)), 300, 300},
		"a short get of a part":           {cut.Got(short("me", 200)), 300, 300},
		"a get up to the peek's end":      {cut.Got(whole("me", 300)), 900, anywhere},
		"a get that the peek has limited": {cut.Got(get.Outcome(cut, 300, false)), 900, 300},
		"a short get":                     {none.Got(short("me", 300)), 900, 300},
		"a whole get after that":          {none.Got(short("me", 300)).Got(whole("me", 800)), 900, anywhere},
		"a stream":                        {cut.Streamed(), 900, anywhere},
		"a fork":                          {none.Peeked(whole("me", 800)).CutBack(200), 200, 200},
	} {
		end, limit := get.End(c.after), c.after.Cutoffs.AdvanceLimit("me", get.From)
		if end != c.get || limit != c.advance {
			t.Errorf("after %s a get ends at %s and an advance at %s, not at %s and %s", name, end, limit, c.get, c.advance)
		}
	}
	for upTo, want := range map[protocol.LSN]protocol.LSN{0: 900, 500: 500, 1000: 900} {
		if got := (ChangesCall{Reader: "me", Present: 900, UpToLSN: upTo}).End(cut); got != want {
			t.Errorf("a peek up to %s ends at %s, not at %s", upTo, got, want)
		}
	}
}

func TestRepeatedPeeksMakeNoSuspect(t *testing.T) {
	var d Delivery
	for range 2 * suspectAfter {
		d = d.Begin(100).Pass(Item{Position: 200}, true).Read(ChangesCall{}, d).End()
	}
	if d.Suspect(0) || d.Standing(Item{Position: 200}, 0) != SentBefore {
		t.Errorf("the delivery is %+v", d)
	}
}

func TestAPeekKeepsWhatIsKnownOfTheConsumer(t *testing.T) {
	before := Delivery{Started: 300, Doubt: Doubt{Position: 500}}
	if after := before.Begin(100).Read(ChangesCall{}, before).End(); after != before {
		t.Errorf("the delivery is %+v", after)
	}
}

func TestRowsAreLimitedAsByPostgreSQL(t *testing.T) {
	for limit, want := range map[int]bool{0: false, -1: true, 3: true, 4: false} {
		if got := (ChangesCall{UpToRows: limit}).Satisfied(3); got != want {
			t.Errorf("3 rows satisfy the limit %d: %t", limit, got)
		}
	}
}
