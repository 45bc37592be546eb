package catalog

import (
	"reflect"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

func TestGatesAndTheAuditLogSurviveAPowerCut(t *testing.T) {
	mem := vfs.NewCrashableMem()
	before := openOn(t, mem, true)
	gate := Gate{ID: 7, Gate: feedback.Gate{
		OwnDelay: true, Delay: time.Hour, Paused: true, Stop: feedback.Stop{Time: time.Unix(5, 0).UTC()},
		Approved: 3, Stepped: 4,
		Hold: feedback.Hold{Position: 9, Rule: feedback.Match{Table: protocol.QualifiedName{Name: "A.b"}}},
	}}
	skips := []feedback.Skip{
		{Position: 1, Whole: true}, {Position: 2, Rows: []uint64{1, 5}, Numbering: 1<<64 - 1},
		{Position: 1 << 63, Tables: map[protocol.RelationID]protocol.QualifiedName{16384: {Schema: "s", Name: `"`}}},
	}
	must(t, before.PutGate(gate, skips, make([]AuditEntry, auditLength)...))
	must(t, before.PutGate(gate, []feedback.Skip{{Position: 1}}, AuditEntry{What: "unskip"}))
	must(t, before.PutGate(Gate{ID: 8}, skips))
	must(t, before.DeleteGate(8))
	c := openOn(t, mem.CrashClone(vfs.CrashCloneCfg{}), false)

	gates, err := c.Gates()
	must(t, err)
	kept, err := c.Skips(7)
	must(t, err)
	deleted, err := c.Skips(8)
	must(t, err)
	if !reflect.DeepEqual(gates, []Gate{gate}) || !reflect.DeepEqual(kept, skips[1:]) || deleted != nil {
		t.Errorf("got %+v with %+v, and %+v", gates, kept, deleted)
	}
	must(t, c.ChangeSlots(SlotChanges{Audit: []AuditEntry{{What: "drop"}}}))
	first, err := c.AuditAfter(0)
	must(t, err)
	last, err := c.AuditAfter(auditLength)
	want := []AuditEntry{{Serial: auditLength + 1, What: "unskip"}, {Serial: auditLength + 2, What: "drop"}}
	must(t, err)
	if first[0].Serial != 3 || !reflect.DeepEqual(last, want) {
		t.Errorf("the log begins with %+v, and ends with %+v", first[0], last)
	}
}
