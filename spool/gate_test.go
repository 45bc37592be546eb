package spool

import (
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

func TestGatesAndTheAuditLogSurviveAPowerCut(t *testing.T) {
	mem := vfs.NewCrashableMem()
	s := openMem(t, mem)
	gate := Gate{ID: 7, Gate: feedback.Gate{
		OwnDelay: true, Delay: time.Hour, Paused: true, Stop: feedback.Stop{Time: time.Unix(5, 0).UTC()}, Approved: 3, Stepped: 4,
		Hold: feedback.Hold{Position: 9, Rule: feedback.Match{Table: protocol.QualifiedName{Name: "A.b"}}},
	}}
	skips := []feedback.Skip{
		{Position: 1, Whole: true}, {Position: 2, Rows: []uint64{1, 5}, Numbering: 1<<64 - 1},
		{Position: 1 << 63, Tables: map[protocol.RelationID]protocol.QualifiedName{16384: {Schema: "s", Name: `"`}}},
	}
	must(t, s.Catalog().PutGate(gate, skips, make([]AuditEntry, auditLength)...))
	must(t, s.Catalog().PutGate(gate, []feedback.Skip{{Position: 1}}, AuditEntry{What: "unskip"}))
	must(t, s.Catalog().PutGate(Gate{ID: 8}, skips))
	must(t, s.Catalog().DeleteGate(8))
	crashed := openMem(t, mem.CrashClone(vfs.CrashCloneCfg{}))
	must(t, s.Close())
	c := crashed.Catalog()
	defer func() { must(t, crashed.Close()) }()

	gates, err := c.Gates()
	must(t, err)
	kept, err := c.Skips(7)
	must(t, err)
	deleted, err := c.Skips(8)
	if must(t, err); !reflect.DeepEqual(gates, []Gate{gate}) || !reflect.DeepEqual(kept, skips[1:]) || deleted != nil {
		t.Errorf("got %+v with %+v, and %+v", gates, kept, deleted)
	}
	must(t, c.ChangeSlots(SlotChanges{Audit: []AuditEntry{{What: "drop"}}}))
	first, err := c.AuditAfter(0)
	must(t, err)
	last, err := c.AuditAfter(auditLength)
	want := []AuditEntry{{Serial: auditLength + 1, What: "unskip"}, {Serial: auditLength + 2, What: "drop"}}
	if must(t, err); first[0].Serial != 3 || !reflect.DeepEqual(last, want) {
		t.Errorf("the log begins with %+v, and ends with %+v", first[0], last)
	}
}

// TestAnItemIsReceivedWithItsLastByte also reads each item twice through a fork, or skips it.
func TestAnItemIsReceivedWithItsLastByte(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	log, rng := createFeed(t, s), rand.New(rand.NewPCG(1, 2))
	defer func() { must(t, log.Close()); must(t, s.Close()) }()
	w := log.Writer()
	var items []modelItem
	finished := map[protocol.LSN]time.Time{}
	for end := testFeed.Begin + 1; len(items) < 200; end++ {
		item := randomItem(rng, end)
		must(t, item.addTo(w))
		finished[end] = time.Now().Truncate(time.Microsecond)
		if must(t, item.finish(w)); len(item.sizes) > 0 {
			items = append(items, item)
		}
	}
	must(t, w.Close())

	reader, err := log.Reader(testFeed.Begin)
	must(t, err)
	view, large := log.View(), 0
	for i, item := range items {
		header, _, err := reader.Peek(view)
		if must(t, err); header.End != item.end || header.Received.Before(finished[item.end]) {
			t.Fatalf("item %s, finished at %s: got %s, received at %s", item.end, finished[item.end], header.End, header.Received)
		}
		if !reader.at.whole() {
			large++
		}
		must(t, readItem(t, reader.Fork(), view, item))
		if i%2 == 0 {
			reader.Skip()
		} else {
			must(t, readItem(t, reader, view, item))
		}
	}
	if large < 2 {
		t.Errorf("only %d items had blocks of their own", large)
	}
}
