package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestIsAncestor(t *testing.T) {
	ours := protocol.History{{ID: 1}, {ID: 2, Begin: 100}, {ID: 4, Begin: 200}}
	if !IsAncestor(ours[:1], ours) || !IsAncestor(ours[:2], ours) {
		t.Error("an earlier timeline is no ancestor")
	}
	for _, other := range []protocol.History{ours, {{ID: 1}, {ID: 2, Begin: 90}}, {{ID: 1}, {ID: 3, Begin: 100}}} {
		if IsAncestor(other, ours) {
			t.Errorf("%v is an ancestor", other)
		}
	}
}

func TestEndToRecord(t *testing.T) {
	for _, c := range []struct{ recorded, known, spooled, want protocol.LSN }{
		{0, 10, 10, 0}, {0, 20, 10, 20}, {20, 30, 10, 20}, {20, 30, 20, 30}, {20, 5, 5, 5},
	} {
		if got := EndToRecord(c.recorded, c.known, c.spooled); got != c.want {
			t.Errorf("%+v gives %d", c, got)
		}
	}
}
