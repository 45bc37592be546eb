package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestAGetGoesNoFurtherThanAPeekThatWasCutShort(t *testing.T) {
	peek, get := ChangesCall{Present: 900, UpToLSN: 500}, ChangesCall{Get: true, Present: 900}
	cut := Delivery{}.Peeked(Delivery{}, 300)
	for name, c := range map[string]struct{ got, want protocol.LSN }{
		"no peek":                        {get.End(Delivery{}), 900},
		"upto_lsn past the present":      {ChangesCall{Present: 900, UpToLSN: 1000}.End(Delivery{}), 900},
		"another peek":                   {peek.End(cut), 500},
		"a get":                          {get.End(cut), 300},
		"after a get of a part":          {get.End(cut.Got(200)), 300},
		"after a get of all":             {get.End(cut.Got(300)), 900},
		"after a peek that was complete": {get.End(cut.Peeked(cut, 0)), 900},
	} {
		if c.got != c.want {
			t.Errorf("%s: the call ends at %s, not at %s", name, c.got, c.want)
		}
	}
}

func TestRepeatedPeeksMakeNoSuspect(t *testing.T) {
	var d Delivery
	for range 2 * suspectAfter {
		d = d.Begin(100).Pass(Item{Position: 200}, true).Peeked(d, 0).End()
	}
	if d.Suspect(0) || d.Standing(Item{Position: 200}, 0) != SentBefore {
		t.Errorf("the delivery is %+v", d)
	}
}

func TestRowsAreLimitedAsByPostgreSQL(t *testing.T) {
	for limit, want := range map[int]bool{0: false, -1: true, 3: true, 4: false} {
		if got := (ChangesCall{UpToRows: limit}).Satisfied(3); got != want {
			t.Errorf("3 rows satisfy the limit %d: %t", limit, got)
		}
	}
}
