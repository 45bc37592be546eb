package catalog

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// storedRecords returns all of a catalog's keys and values, as Pebble has them.
func storedRecords(t *testing.T, c *Catalog) (records []string) {
	t.Helper()
	must(t, c.db.Scan(nil, nil, func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid(); iter.Next() {
			records = append(records, fmt.Sprintf("%s=%s", iter.Key(), iter.Value()))
		}
		return nil
	}))
	return records
}

func TestAJournalEntryHasItsDocumentedFormat(t *testing.T) {
	c := memCatalog(t)
	_, has, err := c.ChangesSince(Version{})
	must(t, err)
	var list changeList
	list.put(saltKeyKey, []byte("salt"))
	addRecord(&list, upstreamKey, Upstream{Slot: "not_mirrored"})
	list.delete(recordKey{kind: kindSlot, name: "s"})
	list.deletePrefix(recordKey{kind: kindSkip, name: "1/"})
	must(t, c.commit(list))

	entries, _, err := c.ChangesSince(has)

	must(t, err)
	const want = "\x01" + "\x01\x08\x00\x04salt" + "\x02\x0a\x01s\x00" + "\x03\x09\x021/\x00"
	if len(entries) != 1 || string(entries[0]) != want {
		t.Errorf("got %q, want %q", entries, want)
	}
}

func TestAMirrorStoresNothingOfAnInvalidAnswer(t *testing.T) {
	slot := recordKey{kind: kindSlot, name: "s"}
	valid := newJournalEntry().with(change{op: opPut, key: slot, value: []byte(`{"name":"s"}`)})
	then := func(op changeOp, key recordKey, value string) JournalEntry {
		return slices.Clone(valid).with(change{op: op, key: key, value: []byte(value)})
	}
	c := memCatalog(t)
	for _, test := range []struct {
		entry JournalEntry
		want  string
	}{
		{JournalEntry{}, "cut short"},
		{valid[:len(valid)-1], "cut short"},
		{JournalEntry{entryFormat + 1}, "unknown format"},
		{then(9, slot, ""), "unknown operation"},
		{then(opPut, recordKey{kind: 99}, "{}"), "unknown kind"},
		{then(opPut, roleKey, "{}"), "not one that a mirror copies"},
		{then(opDeletePrefix, recordKey{kind: kindHistory}, ""), "not one that a mirror copies"},
		{then(opPut, slot, `{"name":`), "decode record"},
		{then(opPut, slot, `{"name":1}`), "decode record"},
		{then(opPut, recordKey{kind: kindGuard, name: "x"}, "{}"), "cannot have a name"},
		{then(opDelete, slot, "{}"), "has a value"},
		{then(opDelete, recordKey{kind: kindSlot, name: strings.Repeat("s", maxRecordName+1)}, ""), "too large"},
	} {
		err := c.Apply([]JournalEntry{valid, test.entry})
		if got := storedRecords(t, c); err == nil || !strings.Contains(err.Error(), test.want) || len(got) > 0 {
			t.Errorf("%.60q: got %v and the records %q, want %q", test.entry, err, got, test.want)
		}
	}
	tooMany := slices.Repeat([]JournalEntry{make(JournalEntry, 1<<20)}, maxAppliedSize>>20+1)
	if err := c.Apply(tooMany); err == nil || !strings.Contains(err.Error(), "the limit is") {
		t.Errorf("an answer over the limit: %v", err)
	}
}

func TestALargeCatalogGoesOverAsAWhole(t *testing.T) {
	from, to := memCatalog(t), memCatalog(t)
	var changes SlotChanges
	for i := range 4096 {
		changes.Put = append(changes.Put, Slot{Name: protocol.SlotName(fmt.Sprint("s", i))})
	}
	changes.Audit = slices.Repeat([]AuditEntry{{Slot: "s1", Action: "skip"}}, auditLength+1)
	must(t, from.ChangeSlots(changes))
	skips := make([]feedback.Skip, 100_000)
	for i := range skips {
		skips[i] = feedback.Skip{Position: protocol.LSN(1 + i), Whole: true}
	}
	must(t, from.PutGate(Gate{ID: 1}, skips))
	must(t, from.AddFeed(Feed{ID: 1}))
	must(t, from.PutGuard(feedback.Guard{}))
	must(t, from.PutStandby(Standby{Address: "db2:5432"}))
	must(t, from.PutLogin(Login{LoginKey: LoginKey{Role: "not UTF-8: \xff"}}))
	_, err := from.SaltKey()
	must(t, err)

	entries, _, err := from.ChangesSince(Version{})
	must(t, err)
	must(t, to.Apply(entries))

	if slices.ContainsFunc(entries, func(e JournalEntry) bool { return len(e) > 2*wholeEntrySize }) {
		t.Error("the catalog was not split into small entries")
	}
	if !slices.Equal(storedRecords(t, to), storedRecords(t, from)) || to.audited != auditLength+1 {
		t.Errorf("the copy differs; its last audit entry is %d", to.audited)
	}
}

func TestNoKindsPrefixCoversAnothers(t *testing.T) {
	for kind, spec := range kindSpecs {
		for otherKind, other := range kindSpecs {
			if kind != otherKind && strings.HasPrefix(other.prefix, spec.prefix) {
				t.Errorf("deleting all of %q would delete %q", spec.prefix, other.prefix)
			}
		}
	}
}

func FuzzJournalEntry(f *testing.F) {
	f.Add([]byte("\x01\x01\x08\x00\x04salt\x02\x0a\x01s\x00\x03\x09\x01\xff\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		changes, _ := JournalEntry(data).decode()
		for _, c := range changes {
			if !c.mirrored() || string(c.key.prefixEnd()) <= c.key.String() {
				t.Errorf("accepted %+v", c)
			}
		}
	})
}

func TestAMirrorsCatalogFollowsByChangesOrAsAWhole(t *testing.T) {
	from, to := memCatalog(t), memCatalog(t)
	must(t, to.ChangeSlots(SlotChanges{Put: []Slot{{Name: "stale"}}}))
	must(t, to.PutUpstream(Upstream{Slot: "mirror"}))
	dump := func(c *Catalog) string {
		slots, err1 := c.Slots()
		skips, err2 := c.Skips(1)
		entries, err3 := c.AuditAfter(0)
		feeds, err4 := c.Feeds()
		next, err5 := c.NextFeedID()
		return fmt.Sprint(slots, skips, entries, feeds, next, err1, err2, err3, err4, err5)
	}
	var has Version
	for round, want := range []int{1, 4, 2, 4} {
		size := []int{1, 1, journalSize, 1}[round]
		must(t, from.DeleteGate(1))
		skips := []feedback.Skip{{Position: protocol.LSN(1 + round), Whole: true}}
		must(t, from.PutGate(Gate{ID: 1}, skips, AuditEntry{What: strings.Repeat("x", size)}))
		slot := Slot{Name: protocol.SlotName(fmt.Sprint("s", round))}
		must(t, from.ChangeSlots(SlotChanges{Put: []Slot{slot}, Delete: []protocol.SlotName{"s0"}}))
		must(t, from.AddFeed(Feed{ID: feedback.FeedID(1 + round)}))
		must(t, from.PutUpstream(Upstream{Slot: "first"}))
		changes, now, err := from.ChangesSince(has)
		must(t, err)
		must(t, to.Apply(changes))
		if len(changes) != want || dump(to) != dump(from) {
			t.Fatalf("round %d: %d changes gave %.300s", round, len(changes), dump(to))
		}
		has = now
	}
	if own, err := to.Upstream(); err != nil || !reflect.DeepEqual(own, Upstream{Slot: "mirror"}) {
		t.Errorf("its own record: %+v, %v", own, err)
	}
}
