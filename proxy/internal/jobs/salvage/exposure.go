package salvage

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// exposure finds the transactions that cannot be trusted to decode rightly.
//
// A change is decoded when its transaction commits, against the catalogs as they were when it was made.
// So a transaction is affected if it had begun to write before another committed a change to the
// catalogs, and the rows from before that change were cleaned up before its own commit.
type exposure struct {
	// began has the first record of each open transaction and subtransaction.
	began map[protocol.XID]protocol.LSN
	// changes are the commits that changed catalogs, and were not cleaned up after yet.
	changes []catalogChange
	// lost has, for each database, the last such commit that was. Database zero counts for all.
	lost map[walrec.OID]protocol.LSN
}

type catalogChange struct {
	xid      protocol.XID
	at       protocol.LSN
	database walrec.OID
}

func newExposure() exposure {
	return exposure{began: map[protocol.XID]protocol.LSN{}, lost: map[walrec.OID]protocol.LSN{}}
}

func (e *exposure) wrote(xid protocol.XID, at protocol.LSN) {
	if xid != 0 && e.began[xid] == 0 {
		e.began[xid] = at
	}
}

// ended returns the transaction's first record.
func (e *exposure) ended(o walrec.Outcome, at protocol.LSN) (began protocol.LSN) {
	began = at
	for _, xid := range o.XIDs {
		if first, open := e.began[xid]; open {
			began = min(began, first)
		}
		delete(e.began, xid)
	}
	if o.Committed && o.ChangedCatalogs {
		e.changes = append(e.changes, catalogChange{xid: o.XIDs[0], at: at, database: o.Database})
	}
	if o.Committed && o.ChangedShared {
		e.changes = append(e.changes, catalogChange{xid: o.XIDs[0], at: at})
	}
	return began
}

func (e *exposure) cleanedUp(database walrec.OID, horizon protocol.XID) {
	e.changes = slices.DeleteFunc(e.changes, func(c catalogChange) bool {
		gone := c.database == database && !walrec.Precedes(horizon, c.xid)
		if gone {
			e.lost[database] = max(e.lost[database], c.at)
		}
		return gone
	})
}

// rewritten notes a catalog that was written anew, which drops its old rows without a record that says which.
func (e *exposure) rewritten(at protocol.LSN) { e.lost[0] = at }

func (e *exposure) affects(database walrec.OID, began protocol.LSN) bool {
	return began < max(e.lost[database], e.lost[0])
}

// forget drops what ended in a crash, and the changes that nothing open began before.
func (e *exposure) forget(oldestRunning protocol.XID, since protocol.LSN) {
	maps.DeleteFunc(e.began, func(xid protocol.XID, _ protocol.LSN) bool { return walrec.Precedes(xid, oldestRunning) })
	for _, first := range e.began {
		since = min(since, first)
	}
	e.changes = slices.DeleteFunc(e.changes, func(c catalogChange) bool { return c.at < since })
}
