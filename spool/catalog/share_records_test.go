package catalog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// sharedFeed has the key a from its start, b from 10 to 30, and c from 20 on.
func sharedFeed() *Feed {
	key := func(publication string) FeedKey {
		return FeedKey{Selection: protocol.Selection{Publications: []string{publication}}}
	}
	f := &Feed{Key: key("a")}
	f.EditShares(func(s *Sharing) { s.Add(key("b"), 10, false) })
	f.EditShares(func(s *Sharing) { s.Add(key("c"), 20, true) })
	f.EditShares(func(s *Sharing) { s.End(feedback.Doubts{1: {}}, 30) })
	return f
}

func describeShares(f *Feed) string {
	var parts []string
	for _, s := range f.Shares() {
		parts = append(parts, fmt.Sprintf("%s:%d-%d", s.Key.Publications[0], s.From, s.Until))
	}
	return fmt.Sprintf("%s; asks for %s; held at %d", strings.Join(parts, " "), f.Key.Publications, f.HeldAt())
}

func TestAFeedAskedForTheSharesThatCoverAPosition(t *testing.T) {
	var got []string
	for pos, f := protocol.LSN(1), sharedFeed(); pos != protocol.MaxLSN; {
		var selection protocol.Selection
		selection, pos = f.SelectionAt(pos)
		got = append(got, fmt.Sprint(selection.Publications, selection.Messages))
	}

	if want := "[a] false, [a b] false, [a b c] true, [a c] true"; strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
}

func TestAFeedAlwaysKeepsOneShare(t *testing.T) {
	endAll := func(s *Sharing) { s.End(feedback.Doubts{0: {}, 1: {}, 2: {}}, 40) }
	for want, edit := range map[string]func(*Sharing){
		"a:0-0 b:10-30 c:20-40; asks for [a]; held at 30": endAll,
		"a:0-0 b:10-15 c:15-15; asks for [a]; held at 15": func(s *Sharing) { s.CutBack(15) },
		"a:0-15 b:10-0 c:15-15; asks for [b]; held at 15": func(s *Sharing) {
			s.End(feedback.Doubts{0: {}}, 25)
			s.CutBack(15)
		},
	} {
		f := sharedFeed()
		f.EditShares(edit)
		if got := describeShares(f); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAnEndedSharesSeatIsFree(t *testing.T) {
	f := sharedFeed()
	f.EditShares(func(s *Sharing) { s.Add(f.Share(1).Key, 30, false) })

	if again := f.Share(3); again.Seat != f.Share(1).Seat || !again.Open() || f.Share(4).End() != f.Share(4).From {
		t.Errorf("the shares are %+v", f.Shares())
	}
}
