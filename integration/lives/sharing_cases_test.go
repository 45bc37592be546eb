package lives

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// testComparison shows that the comparison objects to a wrong way of sharing. That way decodes the union of the
// publications mine and theirs, and gives the consumer of mine the tables that mine has in the end.
func testComparison(t *testing.T, site *harness.Site, server harness.Endpoint) {
	l := &sharingLife{t: t, w: site.NewWorld(t), name: "cases", server: server}
	l.createDatabase()
	l.run(l.publisher, "CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE PUBLICATION theirs FOR TABLE a, b; "+
		"CREATE PUBLICATION mine")
	l.run(l.publisher, "SELECT pg_create_logical_replication_slot('cases', 'pgoutput')")
	slot := slotAddress{source: server, database: l.name, name: "cases"}

	const rows = "INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)"
	const add, drop = "ALTER PUBLICATION mine ADD TABLE b", "ALTER PUBLICATION mine DROP TABLE b"
	play := func(statements ...string) (direct, filtered *transcript) {
		l.run(l.publisher, "ALTER PUBLICATION mine SET TABLE a")
		from := l.flushed()
		for _, sql := range statements {
			l.run(l.publisher, sql)
		}
		to := l.flushed()
		members := l.run(l.publisher,
			"SELECT tablename::text::regclass::oid FROM pg_publication_tables WHERE pubname = 'mine'")
		union := slot.readDirect(l.w, request{publications: []string{"mine", "theirs"}}, from, to)
		return slot.readDirect(l.w, request{publications: []string{"mine"}}, from, to), only(union, strings.Fields(members))
	}
	expect := func(name string, direct, filtered *transcript, want string) {
		t.Helper()
		if got := fmt.Sprint(difference(direct, filtered)); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %q", name, got, want)
		}
	}

	for _, c := range []struct {
		name       string
		statements []string
		want       string
	}{
		{"nothing changes", []string{rows, rows}, "<nil>"},
		{"a table joins", []string{rows, add, rows}, "differs from its message 2 on"},
		{"a table leaves", []string{add, rows, drop}, "differs from its message 2 on"},
		{"a table comes and goes", []string{rows, add, "INSERT INTO b VALUES (3)", drop, rows}, "the item at"},
	} {
		direct, filtered := play(c.statements...)
		expect(c.name, direct, filtered, c.want)
	}

	for want, spoil := range map[string]func(*transcript){
		"only the direct slot has the item":        func(f *transcript) { f.items = nil },
		"only the relayed slot has the item":       func(f *transcript) { f.items = append(f.items, f.items...) },
		"differs from its message 0 on":            func(f *transcript) { f.items[0].messages[0].start++ },
		"differs from its message 1 on":            func(f *transcript) { f.items[0].messages[1].definitions = "" },
		"only the relayed slot has the definition": func(f *transcript) { f.definitions[message{data: "Rb"}] = true },
		"the relayed stream failed":                func(f *transcript) { f.failure = &finalError{code: "42704"} },
	} {
		direct, filtered := play(rows)
		spoil(filtered)
		expect("a spoilt stream", direct, filtered, want)
	}
}

// only takes the inserts and definitions of all but some tables out of a transcript.
func only(t *transcript, oids []string) *transcript {
	foreign := func(m message) bool {
		kind := protocol.OutputKind(m.data[0])
		return (kind == protocol.OutInsert || kind == protocol.OutRelation) &&
			!slices.Contains(oids, fmt.Sprint(binary.BigEndian.Uint32([]byte(m.data[1:]))))
	}
	for i := range t.items {
		t.items[i].messages = slices.DeleteFunc(t.items[i].messages, foreign)
	}
	maps.DeleteFunc(t.definitions, func(m message, _ bool) bool { return foreign(m) })
	return t
}
