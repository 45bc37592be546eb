package salvage

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// exposure finds the transactions that may be decoded wrongly, because catalog rows that they need are gone.
//
// A change is decoded when its transaction commits, against the catalogs as they were when it was made.
// So a transaction is affected if it had begun to write before another committed a change to the
// catalogs, and the rows from before that change were cleaned up before its own commit.
type exposure struct {
	// began has the LSN of the first record of each open transaction and subtransaction.
	began map[protocol.XID]protocol.LSN
	// changes are the commits that changed catalogs, and whose old catalog rows are not cleaned up yet.
	changes []catalogChange
	// lost has, for each database, the last commit whose old catalog rows are cleaned up. The entry for database zero
	// applies to all databases.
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

// ended notes a transaction's commit or abort, and returns the LSN of its first record.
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

// cleanedUp notes that a database's catalog rows are gone, if they were deleted by transactions up to horizon.
func (e *exposure) cleanedUp(database walrec.OID, horizon protocol.XID) {
	e.changes = slices.DeleteFunc(e.changes, func(c catalogChange) bool {
		gone := c.database == database && !walrec.Precedes(horizon, c.xid)
		if gone {
			e.lost[database] = max(e.lost[database], c.at)
		}
		return gone
	})
}

// rewritten notes that a catalog was rewritten, as by VACUUM FULL. That drops its old rows, and no record says which.
func (e *exposure) rewritten(at protocol.LSN) { e.lost[0] = at }

// affects reports whether a transaction that began to write at began may need catalog rows that are gone.
func (e *exposure) affects(database walrec.OID, began protocol.LSN) bool {
	return began < max(e.lost[database], e.lost[0])
}

// forget drops the transactions before oldestRunning, which must have ended in a crash. It also drops the catalog
// changes that are older than since and than every open transaction.
func (e *exposure) forget(oldestRunning protocol.XID, since protocol.LSN) {
	maps.DeleteFunc(e.began, func(xid protocol.XID, _ protocol.LSN) bool { return walrec.Precedes(xid, oldestRunning) })
	for _, first := range e.began {
		since = min(since, first)
	}
	e.changes = slices.DeleteFunc(e.changes, func(c catalogChange) bool { return c.at < since })
}
