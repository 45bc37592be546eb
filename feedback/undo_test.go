package feedback

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhatAnUndoAdmits(t *testing.T) {
	type world struct {
		table     protocol.TableFacts
		listed    protocol.PublishedTable
		actions   protocol.Actions
		published []string
		digits    string
		dates     string
		listings  Listings
	}
	const float8, timestamptz = 701, 1184
	for want, change := range map[string]func(*world){
		"2 columns, key [id], hidden false": func(*world) {},
		"3 columns":                         func(w *world) { w.published = append(w.published, "twice") },
		"key [],":                           func(w *world) { w.table.Key = []string{"twice"} },
		"], hidden true":                    func(w *world) { w.table.Referenced[0].ChildLeaves[0] = 3 },
		"column list":                       func(w *world) { w.published = w.published[:1] },
		"row filter":                        func(w *world) { w.listed.Filter = "id > 0" },
		"not all published":                 func(w *world) { w.actions &^= protocol.PublishDelete },
		"altered since":                     func(w *world) { w.listed.Joined = 100 },
		"has been altered":                  func(w *world) { w.listings = Listings{1: 101} },
		"extra_float_digits = 0":            func(w *world) { w.digits = "0" },
		"datestyle = SQL":                   func(w *world) { w.dates, w.table.Columns[0].Type = "SQL", timestamptz },
		"truncate hidden true":              func(w *world) { w.table.Referenced[0].Child.ID = 2 },
		"truncate hidden true,":             func(w *world) { w.actions &^= protocol.PublishTruncate },
		"truncate hidden false, sibling t":  func(w *world) { w.table.Siblings = []protocol.RelationID{2, 3} },
		"sibling false":                     func(w *world) { w.table.Siblings = []protocol.RelationID{2} },
		"ALWAYS":                            func(w *world) { w.table.Always = "audit" },
		"PERIOD":                            func(w *world) { w.table.Referenced[0].Temporal = true },
		"generated column":                  func(w *world) { w.table.Referenced[0].ParentColumns = []string{"twice"} },
	} {
		w := world{
			table: protocol.TableFacts{
				TableRef: protocol.TableRef{ID: 1}, Key: []string{"id"},
				Columns:    []protocol.ColumnFacts{{Name: "id"}, {Name: "v", Type: float8}, {Name: "twice", Generated: true}},
				Referenced: []protocol.ForeignKey{{ParentColumns: []string{"id"}, ChildLeaves: []protocol.RelationID{2}}},
			},
			listed:  protocol.PublishedTable{ID: 1, Joined: 99, Partitions: []protocol.RelationID{2}},
			actions: protocol.PublishAll, published: []string{"id", "v"}, digits: "3",
		}
		change(&w)
		p := protocol.Publication{Actions: w.actions, Tables: []protocol.PublishedTable{w.listed}}
		view := UndoView{
			Publications: map[string]protocol.Publication{"p": p},
			Listings:     map[string]Listings{"p": w.listings},
			Oldest:       100, Settings: map[string]string{"extra_float_digits": w.digits, "datestyle": w.dates},
		}
		table, err := view.Admit(w.table, w.published)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%d columns, key %v, hidden %t, truncate hidden %t, sibling %t", len(table.Columns), table.Key,
				table.Referenced[0].Hidden, table.Referenced[0].HiddenTruncate, table.HiddenSibling)
		}
		if !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestWhyAConsumerDiffers(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{Gate{Skipped: true}.WhyConsumerDiffers(false), "left the spool"},
		{Gate{}.WhyConsumerDiffers(true), "left the spool"},
		{Gate{Accepted: Stretch{Until: 5}}.WhyConsumerDiffers(false), "did not fit"},
		{Gate{Paused: true, Revived: 5}.WhyConsumerDiffers(false), ""},
	} {
		if !strings.Contains(c.got, c.want) || c.want == "" && c.got != "" {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}

func TestWhichEncodingsAnUndoCanRead(t *testing.T) {
	for pair, want := range map[[2]string]string{
		{"UTF8", "SQL_ASCII"}: "false true", {"EUC_JP", "EUC_JP"}: "false true", {"SJIS", "EUC_JP"}: "true true",
		{"SQL_ASCII", "UTF8"}: "true true", {"SQL_ASCII", "LATIN1"}: "true false", {"LATIN1", "SQL_ASCII"}: "true false",
	} {
		if got := fmt.Sprint(Recoded(pair[0], pair[1])); got != want {
			t.Errorf("%v: got %s, want %s", pair, got, want)
		}
	}
}

func TestWhichOfASubscribersValuesAreThePrimarys(t *testing.T) {
	const stamp, refused = "timestamp with time zone", "refused"
	theirs, ours := []string{"theirs"}, []string{"ours"}
	for name, c := range map[string]struct {
		fill        Fill
		typeSQL     string
		missing     []string
		isKey       bool
		value, want string
	}{
		"now()":                    {Fill{Missing: theirs, Varies: true}, stamp, ours, false, "theirs", "ours"},
		"sent since":               {Fill{Missing: theirs, Varies: true}, stamp, ours, false, "sent", "sent"},
		"a day":                    {Fill{Missing: theirs, Varies: true}, "date", ours, false, "theirs", refused},
		"now(), primary rewritten": {Fill{Missing: theirs, Varies: true}, stamp, nil, false, "theirs", refused},
		"one constant":             {Fill{Missing: ours}, "text", ours, false, "ours", "ours"},
		"constant, rewritten":      {Fill{Missing: ours}, "text", nil, false, "ours", "ours"},
		"two constants":            {Fill{Missing: theirs}, stamp, ours, false, "theirs", refused},
		"no default there":         {Fill{Bare: true}, "text", ours, false, "NULL", refused},
		"no default anywhere":      {Fill{Bare: true}, "text", nil, false, "NULL", "NULL"},
		"copied later":             {Fill{}, "text", ours, false, "NULL", "NULL"},
		"volatile":                 {Fill{Rewrites: []string{"7"}}, "uuid", nil, false, "theirs", refused},
		"volatile, sent since":     {Fill{Rewrites: []string{"6"}}, "uuid", nil, false, "sent", "sent"},
		"a widened serial key":     {Fill{Rewrites: []string{"7"}}, "bigint", nil, true, "1", "1"},
	} {
		value, got := &c.value, "NULL"
		if c.value == "NULL" {
			value = nil
		}
		rule := c.fill.Rule(protocol.ColumnFacts{TypeSQL: c.typeSQL, Missing: c.missing}, c.isKey)
		switch value, known := rule.Primary(value, "7"); {
		case !known:
			got = refused
		case value != nil:
			got = *value
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAnUndoWritesValuesExactly(t *testing.T) {
	got := fmt.Sprint(SplitSettings(UndoSettings(map[string]string{
		"datestyle": "German", "extra_float_digits": "-3", "client_encoding": "SJIS", "timezone": "UTC", "search_path": "a",
	})))
	if want := "map[datestyle:ISO extra_float_digits:3 timezone:UTC] map[search_path:a]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
