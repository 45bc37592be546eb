package feedback

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// The tables of shop. Its tree is root, mid and leaf, and the schemas are numbered 1 and 2.
const plain, dated, root, mid, leaf, elsewhere protocol.RelationID = 11, 12, 13, 14, 15, 16

func shop() *Inventory {
	const mood, moment = 20000, 20001
	listing := func(actions protocol.Actions, tables ...protocol.RelationID) Rules {
		return Rules{Actions: actions, Listed: tables}
	}
	all := protocol.PublishAll
	inv := &Inventory{
		BaseTypes: map[uint32]uint32{mood: pgtype.TextOID, moment: pgtype.TimestamptzOID},
		Tables:    map[protocol.RelationID]Table{},
		Publications: map[string]Rules{
			"plain": listing(all, plain), "inserts": listing(protocol.PublishInsert, plain, dated),
			"dated": listing(all, dated), "truncates": listing(protocol.PublishTruncate, dated), "leaf": listing(all, leaf),
			"all":         {Actions: all, AllTables: true},
			"all_by_root": {Actions: all, AllTables: true, ViaRoot: true},
			"but_root":    {Actions: all, AllTables: true, Listed: []protocol.RelationID{root}},
			"schema":      {Actions: all, Schemas: []walrec.OID{2}},
			"tree":        {Actions: all, Listed: []protocol.RelationID{root}, ListsPartitioned: true},
			"by_root":     {Actions: all, Listed: []protocol.RelationID{root}, ListsPartitioned: true, ViaRoot: true},
			"by_mid":      {Actions: all, Listed: []protocol.RelationID{mid}, ListsPartitioned: true, ViaRoot: true},
			"root_inserts": {
				Actions: protocol.PublishInsert, Listed: []protocol.RelationID{root}, ListsPartitioned: true, ViaRoot: true,
			},
			"filtered": {
				Actions: protocol.PublishUpdate, Listed: []protocol.RelationID{plain}, Narrowed: []protocol.RelationID{plain},
			},
			"generated": {Actions: all, Listed: []protocol.RelationID{plain}, Generated: "s"},
		},
	}
	for _, table := range []Table{
		{ID: plain, Schema: 1, Types: []uint32{pgtype.Int4OID, mood}}, {ID: dated, Schema: 1, Types: []uint32{moment}},
		{ID: root, Schema: 1, Partitioned: true}, {ID: mid, Schema: 2, Parent: root, Partitioned: true},
		{ID: leaf, Schema: 1, Parent: mid}, {ID: elsewhere, Schema: 2},
	} {
		inv.Tables[table.ID] = table
	}
	return inv
}

// keysOf reads keys such as "a+b c@Asia/Tokyo": the publications of each, and its time zone unless that is UTC.
func keysOf(text string) (keys []Asking) {
	for key := range strings.FieldsSeq(text) {
		publications, zone, _ := strings.Cut(key+"@UTC", "@")
		keys = append(keys, Asking{
			Selection: protocol.Selection{Publications: strings.Split(publications, "+")},
			Settings:  map[string]string{"timezone": strings.TrimSuffix(zone, "@UTC")},
		})
	}
	return keys
}

func TestWhichKeysCombine(t *testing.T) {
	for keys, want := range map[string]ApartReason{
		"plain inserts all schema tree leaf but_root": "",
		"by_root all_by_root root_inserts plain":      "",
		"by_root but_root":                            "",
		"by_root leaf":                                ApartRoot,
		"by_root tree":                                ApartRoot,
		"by_root by_mid":                              ApartRoot,
		"by_root schema":                              ApartRoot,
		"by_root+leaf by_root":                        "",
		"root_inserts+leaf by_root":                   ApartRoot, // Its operations differ from partition to partition.
		"filtered dated":                              "",
		"filtered+plain filtered+plain+dated":         "",
		"filtered plain":                              ApartNarrowed,
		"all filtered":                                ApartNarrowed,
		"generated plain":                             ApartNarrowed,
		"generated dated":                             "",
		"plain@Asia/Tokyo dated":                      "",
		"dated truncates@Asia/Tokyo":                  "",
		"dated inserts@Etc/UTC":                       "",
		"dated inserts@Asia/Tokyo":                    ApartSettings,
		"plain missing":                               ApartMissing,
	} {
		if _, apart := shop().Combine(keysOf(keys)); apart.Reason != want {
			t.Errorf("%s: got %+v, want %q", keys, apart, want)
		}
	}
}

func TestAUnionHasTheSettingsThatMatter(t *testing.T) {
	union, apart := shop().Combine(keysOf("plain dated@Asia/Tokyo truncates@Europe/Paris"))

	if got := fmt.Sprint(union.Publications, union.Settings, apart.Set()); got !=
		"[dated plain truncates] map[timezone:Asia/Tokyo] false" {
		t.Error(got)
	}
}

func watchOver(inv *Inventory, keys string) *Watch {
	var sharers []Sharer
	askings := keysOf(keys)
	for i, key := range askings {
		sharers = append(sharers, Sharer{
			ID: ShareID(i), Seat: protocol.Seat(i), Asking: key, Basis: Basis{Digest: inv.Digest(key.Publications)},
		})
	}
	union, _ := inv.Combine(askings)
	return NewWatch(18, union, sharers, inv, 100)
}

func TestWhoGetsATable(t *testing.T) {
	const unknown = 99
	for _, c := range []struct {
		keys  string
		table protocol.RelationID
		want  string
	}{
		{"plain inserts dated all", plain, "[15 1 0 15] 0"},
		{"schema tree leaf but_root plain", leaf, "[15 15 15 0 0] 0"},
		{"by_root root_inserts plain", root, "[15 1 0] 0"},
		{"filtered dated", plain, "[15 0] 0"}, // A filter turns updates into inserts and deletes.
		{"plain all", unknown, "[0 15] 0"},
		{"plain all schema tree", unknown, "[] 2"},
	} {
		verdict := watchOver(shop(), c.keys).Judge(c.table, nil, 200)
		if got := fmt.Sprintf("%d %d", verdict.Grants, len(verdict.Doubts)); got != c.want {
			t.Errorf("%s, table %d: grants and doubts are %s, want %s", c.keys, c.table, got, c.want)
		}
	}
}

func TestAMovedTableIsJudgedOnlyByAnInventoryThatHasSeenTheMove(t *testing.T) {
	w := watchOver(shop(), "plain tree")
	w.moves[mid] = move{end: 150, xid: 7}
	judge := func(at protocol.LSN) string {
		verdict := w.Judge(leaf, nil, at)
		return fmt.Sprint(len(verdict.Doubts), verdict.Stale)
	}
	seen := func(running ...protocol.FullXID) {
		later := shop()
		later.Snapshot = protocol.Snapshot{Xmin: 5, Xmax: 9, Running: running}
		w.Relook(later)
	}

	seen(7)
	invisible := judge(200)
	seen()

	if got := fmt.Sprint(invisible, ", ", judge(200), ", ", judge(149)); got != "1 true, 0 false, 1 false" {
		t.Error(got)
	}
}

func TestACommitThatMayWaitForAStandbyPutsSharesInDoubt(t *testing.T) {
	for _, c := range []struct {
		snapshot protocol.Snapshot
		want     int
	}{
		{protocol.Snapshot{Xmin: 8, Xmax: 8}, 0},
		{protocol.Snapshot{Xmin: 7, Xmax: 9, Running: []protocol.FullXID{7}}, 1},
		{protocol.Snapshot{Xmin: 7, Xmax: 7}, 1}, // No later transaction has ended.
	} {
		inv := shop()
		inv.Synchronous, inv.Snapshot = true, c.snapshot
		w := watchOver(inv, "plain tree")
		w.takeRunning(walrec.Running{Oldest: 7, Next: 8}, false)
		if len(w.Doubts) != c.want {
			t.Errorf("%+v: the doubts are %v, want %d", c.snapshot, w.Doubts, c.want)
		}
	}
}

func TestWhichPublicationsACommitTouches(t *testing.T) {
	const ours, theirs, schema, table, catalogFile = 501, 502, 503, 504, 6106
	pair := func(member, publication walrec.OID) walrec.Hash {
		return walrec.HashOf(member).First(walrec.HashOf(publication))
	}
	for name, c := range map[string]struct {
		commit walrec.Outcome
		writes catalogWrites
		want   bool
	}{
		"its own row":   {commit: walrec.Outcome{Hashes: []walrec.Hash{walrec.HashOf(ours)}}, want: true},
		"another's row": {commit: walrec.Outcome{Hashes: []walrec.Hash{walrec.HashOf(theirs)}}},
		"its table": {
			commit: walrec.Outcome{Hashes: []walrec.Hash{pair(table, ours)}, Relations: []walrec.OID{table}},
			writes: catalogWrites{listings: 1}, want: true,
		},
		"another's table": {
			commit: walrec.Outcome{Hashes: []walrec.Hash{pair(table, theirs)}, Relations: []walrec.OID{table}},
			writes: catalogWrites{listings: 1},
		},
		"its schema": {
			commit: walrec.Outcome{Hashes: []walrec.Hash{pair(schema, ours)}}, writes: catalogWrites{listings: 1}, want: true,
		},
		"a new publication's schema": {
			commit: walrec.Outcome{Hashes: []walrec.Hash{walrec.HashOf(600), pair(schema, 600)}},
			writes: catalogWrites{listings: 1, objects: true},
		},
		"a row that no hash accounts for": {
			commit: walrec.Outcome{Hashes: []walrec.Hash{pair(schema, theirs), pair(700, ours)}},
			writes: catalogWrites{listings: 2}, want: true,
		},
		"a rewritten catalog": {commit: walrec.Outcome{DroppedFiles: []walrec.OID{catalogFile}}, want: true},
	} {
		finder := newTouchFinder(&Inventory{
			Objects: []walrec.OID{ours, theirs, schema}, Files: CatalogFiles{ListedTables: catalogFile},
		})
		if got := finder.find(c.commit, c.writes)(Rules{OID: ours}); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestATriggersNoteOnlyRaisesDoubt(t *testing.T) {
	for text, want := range map[string]string{"77": "[0]", "78": "[]", "tables": "[2]", "78 tables x": "[0 1 2]"} {
		inv := shop()
		inv.ByTrigger, inv.Publications["plain"] = true, Rules{OID: 77}
		w := watchOver(inv, "plain all tree")
		note, is := protocol.ParseDDLNote(
			protocol.XLogData{Data: protocol.NoticeTransaction(1, 1, 2, time.Unix(1e9, 0), "walrelay.ddl", text)[1]})
		w.Hear(note, 200)
		if got := fmt.Sprint(slices.Sorted(maps.Keys(w.Doubts))); !is || got != want {
			t.Errorf("%q: the shares in doubt are %s, want %s", text, got, want)
		}
	}
}

// EXPLAIN ANALYZE CREATE TABLE AS fires no event trigger, and the table may be gone before the next inventory.
func TestATableThatTheTriggerHasNotNotedIsInDoubt(t *testing.T) {
	const unknown = 99
	inv := shop()
	inv.ByTrigger = true

	verdict := watchOver(inv, "all schema").Judge(unknown, nil, 200)

	if got := fmt.Sprint(slices.Sorted(maps.Keys(verdict.Doubts)), verdict.Stale); got != "[1] false" {
		t.Error(got)
	}
}

func TestAKeyThatKeepsLeavingWaitsEverLonger(t *testing.T) {
	var (
		splits Splits
		waits  []time.Duration
	)
	now := time.Unix(1e9, 0)
	for _, after := range []time.Duration{0, 2 * time.Second, 5 * time.Second, time.Minute, time.Hour} {
		now = now.Add(after)
		splits = splits.With(now, Limited)
		waits = append(waits, splits.Wait(now))
	}

	if got := fmt.Sprint(waits); got != "[1s 2s 4s 8s 1s]" {
		t.Error(got)
	}
}

func TestALegIsHandedOnFromWhereItsShareEnds(t *testing.T) {
	old, next := ShareRef{Feed: 1, Share: 2}, ShareRef{Feed: 3}
	route := Route{Legs: []Leg{{Feed: 4, Until: 10}, {Feed: 1, Share: 2, Until: 30}}, Feed: 1, Share: 5}
	for start, want := range map[protocol.LSN]string{5: "4.0 3.0 1.5", 20: "4.0 1.2 3.0 1.5", 30: "4.0 1.2 1.5"} {
		var got []string
		for _, leg := range route.HandOn(old, next, start).AllLegs() {
			got = append(got, fmt.Sprint(leg.Feed, ".", leg.Share))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("from %d: got %s, want %s", start, got, want)
		}
	}
}

func TestOnlyKeysWithoutALaggardDepartFromASharedFeed(t *testing.T) {
	for from, want := range map[protocol.LSN]string{900: "[] false", 800: "[] true", 700: "[live] true"} {
		open := func(from protocol.LSN) Span { return Span{From: from, To: protocol.MaxLSN} }
		plan := Crowd{
			Limit: 1000, Feeds: map[FeedID]FeedFlow{1: {}},
			Backlogs: []Backlog{
				{Slot: "laggard", Log: 1, Span: open(from)}, {Slot: "its_twin", Log: 1, Span: open(999)},
				{Slot: "live", Log: 1, Share: 1, Span: open(999)},
			},
			SizeOf: func(_ FeedID, span Span) uint64 { return uint64(1000 - span.From) },
		}.Plan()
		if got := fmt.Sprint(plan.Departures[1], plan.Burdened[1]); got != want || len(plan.Splits) > 0 {
			t.Errorf("a laggard at %d: got %s, want %s", from, got, want)
		}
	}
}
