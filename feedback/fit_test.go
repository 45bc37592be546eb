package feedback

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func tableName(id protocol.RelationID) protocol.QualifiedName {
	return protocol.QualifiedName{Name: fmt.Sprint("t", id)}
}

func publication(tables ...protocol.PublishedTable) protocol.Publication {
	for i := range tables {
		tables[i].Name = tableName(tables[i].ID)
	}
	return protocol.Publication{Actions: protocol.PublishAll, Tables: tables}
}

// TestFit has the tables 1 to 3, of which 3 is a partition of 4, and the table 9, which is gone.
func TestFit(t *testing.T) {
	one, two := protocol.PublishedTable{ID: 1}, protocol.PublishedTable{ID: 2}
	leaf := protocol.PublishedTable{ID: 3, Ancestors: []protocol.RelationID{4}}
	root := protocol.PublishedTable{ID: 4, Partitions: []protocol.RelationID{3}}
	inserts, all, schema := publication(one), publication(one, two), publication(one)
	inserts.Actions, all.AllTables, all.Open, schema.Open = protocol.PublishInsert, true, true, true
	today := map[string]protocol.Publication{
		"a": publication(one), "b": publication(two), "same": publication(one), "inserts": inserts,
		"all": all, "schema": schema,
		"filtered": publication(protocol.PublishedTable{ID: 1, Filter: "id > 1"}),
		"listed":   publication(protocol.PublishedTable{ID: 1, Columns: "1"}),
		"leaf":     publication(leaf), "root": publication(root), "altered": publication(one), "grown": publication(one),
		"swapped": publication(protocol.PublishedTable{ID: 1, Joined: 99}, protocol.PublishedTable{ID: 2, Joined: 100}),
	}
	census := Census{WholeSince: 5, Publications: map[string]Definition{}, Horizons: []CensusHorizon{{5, 100}, {20, 200}}}
	for name := range today {
		census.Publications[name] = Definition{Since: 5, WholeSince: 5}
	}
	census.Publications["altered"] = Definition{Since: 20, WholeSince: 20}
	census.Publications["grown"] = Definition{Since: 20, WholeSince: 5}
	census.Publications["swapped"] = Definition{Since: 20, WholeSince: 20}

	// A fate is s for sent, - for left out, and ? for a hold.
	for _, c := range []struct{ has, wants, want string }{
		{"a", "a,b", "sssss [t2]"},
		{"a,b", "a", "s---- []"},
		{"a,gone", "a", "s---- []"},
		{"a", "same", "s---- []"},
		{"a", "a,same", "sssss []"},
		{"altered", "altered,same", "sssss [t1]"},
		{"swapped", "a,b,swapped", "sssss [t2]"},
		{"altered,b", "altered", "s???? []"},
		{"b,grown", "grown", "s---- []"},
		{"b,schema", "schema", "s-??? []"},
		{"all,b", "all", "sssss []"},
		{"a", "filtered", "?---- []"},
		{"a", "inserts", "?---- []"},
		{"a", "listed", "?---- [t1]"},
		{"filtered", "a", "s---- [t1]"},
		{"b,filtered", "filtered", "s---- []"},
		{"filtered,gone", "filtered", "?---- []"},
		{"leaf", "leaf,root", "ss?ss [t4]"},
		{"leaf,root", "leaf", "--s?- []"},
	} {
		has, wants := strings.Split(c.has, ","), strings.Split(c.wants, ",")
		fit := Republishing{Has: has, Wants: wants, Today: today, Census: census, From: 10}.Fit()
		got := ""
		for _, table := range []protocol.RelationID{1, 2, 3, 4, 9} {
			switch {
			case fit.Doubts(table, 10):
				got += "?"
			case fit.Omits(table):
				got += "-"
			default:
				got += "s"
			}
		}
		if strings.Contains(got, "?") && !fit.MayDoubt(10) {
			t.Errorf("from %s to %s: a doubt would not be looked for", c.has, c.wants)
		}
		got += fmt.Sprint(" ", fit.Missing)
		if got != c.want || fit.Unknown {
			t.Errorf("from %s to %s: got %s, want %s; unknown is %t", c.has, c.wants, got, c.want, fit.Unknown)
		}
	}

	change := Republishing{Has: []string{"a", "b"}, Wants: []string{"a"}, Today: today, Census: census, From: 10}
	if fit := change.Fit(); !fit.Doubts(2, 4) || fit.Doubts(1, 4) {
		t.Errorf("a transaction that began before the first look is judged by %+v", fit)
	}
	census.WholeSince = 20
	change = Republishing{Has: []string{"a"}, Wants: []string{"same"}, Today: today, Census: census, From: 10}
	if fit := change.Fit(); !fit.Unknown {
		t.Errorf("an added publication that may have lost a table is judged by %+v", fit)
	}
}

func TestCensus(t *testing.T) {
	digests := func(a string) map[string]string { return map[string]string{"a": a} }
	var census Census
	for _, c := range []struct {
		what         string
		look         Look
		since, whole protocol.LSN
	}{
		{"the first look", Look{Position: 10, Digests: digests("x"), Members: 3, Deleted: 7}, 10, 10},
		{"nothing has changed", Look{Position: 20, Digests: digests("x"), Members: 3, Older: 3, Deleted: 7}, 10, 10},
		{"it has gained a table", Look{Position: 30, Digests: digests("y"), Members: 4, Older: 3, Deleted: 7}, 30, 10},
		{"another has lost one", Look{Position: 40, Digests: digests("y"), Members: 3, Older: 3, Deleted: 7}, 30, 10},
		{"that is counted late", Look{Position: 50, Digests: digests("y"), Members: 3, Older: 3, Deleted: 8}, 30, 10},
		{"a table has come and gone", Look{Position: 60, Digests: digests("y"), Members: 3, Older: 3, Deleted: 9}, 60, 60},
		{"it has lost a table", Look{Position: 70, Digests: digests("z"), Members: 2, Older: 2, Deleted: 10}, 70, 70},
		{"the statistics were reset", Look{Position: 80, Digests: digests("z"), Members: 2, Older: 2}, 80, 80},
		{"the server does not count", Look{Position: 90, Digests: digests("z"), Members: 2, Older: 2, Deleted: -1}, 90, 90},
		{"it still does not", Look{Position: 95, Digests: digests("z"), Members: 2, Older: 2, Deleted: -1}, 95, 95},
		{"it is counted again", Look{Position: 96, Digests: digests("1:z"), Members: 2, Older: 2}, 96, 96},
		{"another has taken its name", Look{Position: 97, Digests: digests("2:z"), Members: 2, Older: 2}, 97, 97},
		{"it has an exception", Look{Position: 98, Digests: digests("2:y"), Members: 3, Older: 2, Exclusions: "e"}, 98, 98},
		{"it is dropped", Look{Position: 99, Deleted: -1}, protocol.MaxLSN, 0},
	} {
		census = census.With(c.look)
		if since, whole := census.Since("a"), census.Publications["a"].WholeSince; since != c.since || whole != c.whole {
			t.Errorf("%s: as it is since %d and whole since %d, want %d and %d", c.what, since, whole, c.since, c.whole)
		}
	}
}

func TestAFirstLookReachesBackOnlyIfNoTransactionHasEnded(t *testing.T) {
	slot := CensusHorizon{Position: 5, Xmin: 100}
	quiet := NewCensus(Look{Position: 10, Xmin: 100, Xmax: 100}, slot)
	busy := NewCensus(Look{Position: 10, Xmin: 100, Xmax: 101}, slot)
	if quiet.WholeSince != 5 || busy.WholeSince != 10 ||
		!busy.EndedBy(99, 5) || busy.EndedBy(100, 5) || busy.EndedBy(99, 4) {
		t.Errorf("got %+v and %+v", quiet, busy)
	}
}

func TestGapHoldsUntilItIsAcceptedOrGone(t *testing.T) {
	here, look := Stretch{Key: 1, Until: 50}, Stretch{Key: 2, Until: 50}
	var gate Gate
	meet := func(what string, gap Gap, wantClosed, wantHeld bool) {
		t.Helper()
		var closed bool
		closed, gate = gate.MeetGap(gap, Item{Position: 10})
		if closed != wantClosed || (gate.Hold.Position != 0) != wantHeld {
			t.Errorf("%s: closed is %t, and the hold %+v", what, closed, gate.Hold)
		}
	}
	meet("a table is missing", Gap{Stretch: here, Cause: "t"}, true, true)
	meet("it was copied", Gap{Stretch: here}, false, false)
	meet("an item is in doubt", Gap{Stretch: here, Cause: "t", OfItem: true}, true, true)
	meet("the stream enters the leg again", Gap{Stretch: here}, false, true)
	gate, _ = gate.Resume()
	meet("it was accepted", Gap{Stretch: here, Cause: "u", OfItem: true}, false, false)
	meet("another key was not", Gap{Stretch: look, Cause: "t"}, true, true)
	meet("the first key is back", Gap{Stretch: here, Cause: "t"}, false, false)
	gate = gate.Rewind()
	meet("it was rewound", Gap{Stretch: here, Cause: "t"}, true, true)
}

func TestSparesKeepTheOldestRoute(t *testing.T) {
	var spares Spares
	for feed := FeedID(1); feed <= 5; feed++ {
		left := Spare{Route: Route{Feed: feed}, Left: protocol.LSN(feed), Until: protocol.LSN(10 * feed)}
		spares = spares.With(left, ShareRef{Feed: feed + 1})
	}
	feeds := func(spares Spares) (ids []FeedID) {
		for _, spare := range spares {
			ids = append(ids, spare.Feed)
		}
		return ids
	}
	got := fmt.Sprint(feeds(spares), feeds(spares.With(Spare{Route: Route{Feed: 6}}, ShareRef{Feed: 1})),
		feeds(spares.With(Spare{Route: Route{Feed: 6}, Left: 5}, ShareRef{Feed: 7})),
		feeds(spares.Keeping(4, func(FeedID) bool { return false })),
		feeds(spares.Keeping(10, func(id FeedID) bool { return id != 4 })),
		feeds(spares.Keeping(11, func(FeedID) bool { return true })))
	if want := "[1 4 5] [4 5 6] [1 4 5] [4 5] [1 5] [4 5]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
