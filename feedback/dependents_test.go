package feedback

import (
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// parseQueue reads changes such as "-u12", each a transaction of its own. The letter is the operation, and the
// digits are its keys: the old one, and then a new one that differs. A key of 0 is none. Before the letter,
// - is for a change that the command skips, = one that was skipped before, + one that the command unskips,
// and ! one that must be found. After the keys, * keeps large values, ~ is another shape of key, and ' another table.
func parseQueue(text string, wholeKey bool) (changes []QueuedChange, want []protocol.LSN) {
	ops := map[byte]protocol.Op{
		'i': protocol.OpInsert, 'u': protocol.OpUpdate, 'd': protocol.OpDelete, 't': protocol.OpTruncate,
	}
	for i, word := range strings.Fields(text) {
		has := func(signs string) bool { return strings.ContainsAny(word, signs) }
		body := strings.Trim(word, "-=+!*~'")
		c := QueuedChange{
			Position: protocol.LSN(i + 1), Op: ops[body[0]], Relation: 1, Table: protocol.QualifiedName{Name: "a"},
			WholeKey: wholeKey, KeepsValues: has("*"), Skipped: has("-="), Edited: has("-+"),
		}
		if c.Op == protocol.OpUpdate || c.Op == protocol.OpDelete {
			c.Old = RowKey(body[1] - '0')
		}
		if c.Op == protocol.OpUpdate || c.Op == protocol.OpInsert {
			c.New = RowKey(body[len(body)-1] - '0')
		}
		if has("~") {
			c.KeyShape = 1
		}
		if has("'") {
			c.Relation, c.Table.Name = 2, "b"
		}
		if has("!") {
			want = append(want, c.Position)
		}
		changes = append(changes, c)
	}
	return changes, want
}

func expectDependents(t *testing.T, wholeKey bool, queues map[string]string) {
	t.Helper()
	for name, text := range queues {
		d := Dependents{MaxRows: 4}
		changes, want := parseQueue(text, wholeKey)
		for _, c := range changes {
			d.Add(c)
		}
		if !slices.Equal(d.Found(), want) || d.Overflowed != strings.Contains(name, "too many") {
			t.Errorf("%s: %q gives %v, and overflowed is %t; want %v", name, text, d.Found(), d.Overflowed, want)
		}
	}
}

func TestDependentsByKey(t *testing.T) {
	expectDependents(t, false, map[string]string{
		"an update between a mistake and its repair": "-u1 !u1 u2 -u1",
		"updates after what may be no repair":        "-u1 -u1 !u1 !u1",
		"earlier changes and other tables":           "u1 -u1 u1' t'",
		"a skipped insert":                           "-i1 i2 !u1 !d1",
		"a skipped delete":                           "-d1 !i1",
		"a key that moves onto a skipped delete":     "-d1 !u21",
		"a skipped change of key":                    "-u12 !i1 !u2",
		"a row that is followed to its new key":      "-u1 !u12 !u2",
		"keys that shift":                            "-u23 -u12 !u2",
		"a row that came and went":                   "-i1 -u1 -d1 i1 u1",
		"an undone delete":                           "-d1 -d2 i3 -i1 -i2 u1 u1* d2 i2",
		"large values of a reinserted row":           "-d1 -i1 !u1*",
		"a reinserted row that is repaired later":    "-d1 -i1 !u1 -u1",
		"a skipped truncate":                         "-t !i1 !u1 i1'",
		"a truncate that is sent":                    "-u1 -i2 t i1 i2 u1",
		"inserts without a key":                      "-i0 i0",
		"a change without a key":                     "-i0 !d0",
		"another shape of key":                       "-u1 !u2~",
		"an earlier skip of other rows":              "=u1 u1 -u2",
		"an earlier skip of this row":                "=u1 !u1 -u1",
		"an earlier skip under another key":          "=u1 !u12 -u2",
		"an earlier skip, and then a truncate":       "=u1 !u1 -t",
		"unskipping what builds on a skip":           "=u1 !+u1",
		"unskipping half of an undone delete":        "+d1 =i1 !u1",
		"unskipping a truncate before its repair":    "+t =i1 !u1",
		"unskipping all":                             "+u1 u1 +u1",
		"as many rows as are remembered":             "-d1 -d2 -d3 -d4 -i1 -i2 -i3 -i4 u1 i5",
		"too many rows":                              "-d1 -d2 -d3 -d4 -d5 !i6 -u1' u2'",
	})
}

func TestDependentsByWholeRow(t *testing.T) {
	expectDependents(t, true, map[string]string{
		"an update between a mistake and its repair": "-u12 !u23 -u34",
		"the same, with the mistake skipped before":  "=u12 !u23 -u34",
		"an exact repair":                "-u12 -u21 u13 d3",
		"a repair to other values":       "-u12 -u23 !d3",
		"one of two equal rows put back": "-d1 -d1 -i1 !d1",
		"an update that changes nothing": "-u1 u12",
	})
}

func TestDependentsFollowATableByNameAndByID(t *testing.T) {
	for name, change := range map[string]func(*QueuedChange){
		"renamed":  func(c *QueuedChange) { c.Table.Name = "new" },
		"replaced": func(c *QueuedChange) { c.Relation = 9 },
		"swapped":  func(c *QueuedChange) { c.Table.Name = "b" },
	} {
		d := Dependents{MaxRows: 4}
		changes, want := parseQueue("-u1 -u2' !u1", false)
		change(&changes[2])
		for _, c := range changes {
			d.Add(c)
		}
		if !slices.Equal(d.Found(), want) {
			t.Errorf("%s: got %v", name, d.Found())
		}
	}
}
