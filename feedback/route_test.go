package feedback

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

// TestRouteAgreesWithAModel keeps, for every position, the feed that serves it.
func TestRouteAgreesWithAModel(t *testing.T) {
	const last = 30
	feeds := rapid.Map(rapid.Uint32Range(1, 4), func(n uint32) FeedID { return FeedID(n) })
	positions := rapid.IntRange(1, last)
	rapid.Check(t, func(t *rapid.T) {
		var model [last + 1]FeedID
		route, pos := Route{}, 1
		for range 8 {
			switch feed, other, at := feeds.Draw(t, "feed"), feeds.Draw(t, "other"), positions.Draw(t, "at"); {
			case route.Feed == 0 || rapid.Bool().Draw(t, "switch"):
				if route.Feed == 0 {
					at = 1
				}
				route = route.Switch(protocol.LSN(pos), ShareRef{Feed: feed}, protocol.LSN(at))
				for p := at; p <= last; p++ {
					model[p] = feed
				}
			case rapid.Bool().Draw(t, "merge"):
				route = route.Replace(feed, other)
				for p := range model {
					if model[p] == feed {
						model[p] = other
					}
				}
			default:
				pos = max(pos, at)
				route = route.From(protocol.LSN(pos))
			}

			first := map[FeedID]protocol.LSN{}
			for p := last; p >= pos; p-- {
				first[model[p]] = protocol.LSN(p)
				if leg := route.At(protocol.LSN(p)); leg.Feed != model[p] || leg.Until <= protocol.LSN(p) {
					t.Fatalf("at %d: got %+v, want feed %d", p, leg, model[p])
				}
			}
			for feed := FeedID(1); feed <= 4; feed++ {
				if got := route.Needs(feed, protocol.LSN(pos)); got != first[feed] {
					t.Fatalf("%+v needs feed %d from %d, want %d", route, feed, got, first[feed])
				}
			}
		}
	})
}

func TestCoverProtects(t *testing.T) {
	c := Cover{Start: 10, Acknowledged: 20, Verified: true}
	got := [...]bool{
		c.Protects(9, AckSpool), c.Protects(10, AckSpool), c.Protects(19, AckDownstream), c.Protects(20, AckDownstream),
		Cover{Start: 10}.Protects(30, AckSpool),
	}
	if want := [...]bool{false, true, false, true, false}; got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}
