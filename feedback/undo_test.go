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
	}
	const float8 = 701
	for want, change := range map[string]func(*world){
		"2 columns, key [id], hidden false": func(*world) {},
		"3 columns":                         func(w *world) { w.published = append(w.published, "twice") },
		"key [],":                           func(w *world) { w.table.Key = []string{"twice"} },
		"hidden true":                       func(w *world) { w.table.Referenced[0].ChildLeaves[0] = 3 },
		"column list":                       func(w *world) { w.published = w.published[:1] },
		"row filter":                        func(w *world) { w.listed.Filter = "id > 0" },
		"not all published":                 func(w *world) { w.actions &^= protocol.PublishDelete },
		"altered since":                     func(w *world) { w.listed.Joined = 101 },
		"rounded":                           func(w *world) { w.digits = "0" },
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
			listed:  protocol.PublishedTable{ID: 1, Joined: 100, Partitions: []protocol.RelationID{2}},
			actions: protocol.PublishAll, published: []string{"id", "v"}, digits: "3",
		}
		change(&w)
		p := protocol.Publication{Actions: w.actions, Tables: []protocol.PublishedTable{w.listed}}
		view := UndoView{
			Publications: map[string]protocol.Publication{"p": p},
			Oldest:       100, Settings: map[string]string{"extra_float_digits": w.digits},
		}
		table, err := view.Admit(w.table, w.published)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%d columns, key %v, hidden %t", len(table.Columns), table.Key, table.Referenced[0].Hidden)
		}
		if !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
