package feedback

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// maxWatched is the most tables, and the most open transactions, that a Watch keeps track of.
const maxWatched = 1 << 16

// Sharer is a key that shares a feed with others.
type Sharer struct {
	ID   ShareID
	Seat protocol.Seat
	Asking
	Basis Basis
}

// Watch decides what each of a feed's keys gets of one stream, and finds the keys for which that is in doubt.
//
// It is given the WAL from the upstream slot's restart_lsn on. A key's publications are those of its basis until a
// commit there touches one. Where a table lies among schemas and partitions comes from an inventory, and holds for a
// change if the inventory has seen the table's last move and that came before the change.
type Watch struct {
	// Doubts only grows. The feed must not go on for those shares, at any position that the watch has yet to clear.
	Doubts Doubts

	major   int
	union   Asking
	sharers []Sharer
	// resumed is where the feed's log ended when the stream began.
	resumed protocol.LSN
	// rules is the first inventory, which has the publications of each basis. tables is the latest.
	rules, tables *Inventory
	touches       touchFinder

	// highest is the newest transaction that has written a record.
	highest protocol.XID
	// straddling has for a share the newest transaction that may have written before its publications last changed.
	straddling map[ShareID]protocol.XID
	// moves has the last commit that may have put a table into another schema or partition tree.
	moves map[protocol.RelationID]move
	// replicated has the open transactions that have written under a replication origin. It is nil unless some keys want
	// those, and others do not.
	replicated map[protocol.XID]struct{}
	// sawRunning says that there has been a list of running transactions.
	sawRunning bool
}

type move struct {
	end protocol.LSN
	// xid is the transaction, and highest was Watch.highest at its commit.
	xid, highest protocol.XID
}

// NewWatch begins to watch a stream of a union, from a server of that version, into a log that ends at a position.
func NewWatch(major int, union Asking, sharers []Sharer, inv *Inventory, end protocol.LSN) *Watch {
	w := &Watch{
		Doubts: Doubts{}, major: major, union: union, sharers: sharers, resumed: end, rules: inv, tables: inv,
		touches: newTouchFinder(inv), straddling: map[ShareID]protocol.XID{}, moves: map[protocol.RelationID]move{},
	}
	for _, s := range sharers {
		if s.Basis.Since == end && s.Basis.Commands != inv.Commands { // The stream has no notes from before the share.
			w.doubt(s, ApartChanged.Because("a command may have changed its publications as it began to share"))
		}
		if s.NoOrigin && !union.NoOrigin {
			w.replicated = map[protocol.XID]struct{}{}
		}
	}
	w.checkBases(inv)
	return w
}

func (w *Watch) checkBases(inv *Inventory) {
	w.doubtIf(func(s Sharer) bool { return s.Basis.Digest != inv.Digest(s.Publications) },
		ApartChanged.Because("its publications, or the evidence of changes to them, are no longer the same"))
}

// Flat reports whether no key depends on where tables lie. Otherwise an inventory is of use only once the watch has
// taken the WAL up to its position.
func (w *Watch) Flat() bool { return w.rules.Flat(w.union.Publications) }

// Relook takes in a later inventory.
func (w *Watch) Relook(inv *Inventory) {
	w.tables = inv
	w.checkBases(inv)
}

func (w *Watch) doubt(s Sharer, why Apart) {
	if _, known := w.Doubts[s.ID]; !known {
		w.Doubts[s.ID] = why
	}
}

func (w *Watch) doubtIf(which func(Sharer) bool, why Apart) {
	for _, s := range w.sharers {
		if which(s) {
			w.doubt(s, why)
		}
	}
}

// DoubtAll puts every share in doubt.
func (w *Watch) DoubtAll(why Apart) { w.doubtIf(func(Sharer) bool { return true }, why) }

func (w *Watch) placed(s Sharer) bool { return !w.rules.Flat(s.Publications) }

// Take takes in the next record. received is how far the feed has come.
func (w *Watch) Take(record walrec.Record, received protocol.LSN) {
	if record.XID != 0 && (w.highest == 0 || walrec.Precedes(w.highest, record.XID)) {
		w.highest = record.XID
	}
	if write, is := record.CatalogWrite(); is {
		w.touches.noteWrite(write)
		return
	}
	if record.Replicated && w.replicated != nil {
		w.takeReplicated(record)
	}
	switch event := record.TransactionEvent(w.major).(type) {
	case walrec.Outcome:
		w.takeOutcome(record, event)
	case walrec.Running:
		w.takeRunning(event, record.End <= received)
	}
	if len(w.touches.open)+len(w.replicated) > maxWatched || len(w.moves) > maxWatched {
		w.DoubtAll(ApartLimit.Because("more than %d transactions or tables had to be watched", maxWatched))
	}
}

// takeReplicated is for a record with an origin. PostgreSQL leaves out each such record for a key without origins,
// whereas the stream shows only the origin of a commit.
func (w *Watch) takeReplicated(record walrec.Record) {
	if record.LooseMessage() == w.rules.Database && record.End > w.resumed {
		w.doubtIf(func(s Sharer) bool { return s.NoOrigin && s.Messages },
			ApartChanged.Because("the logical message before %s has an origin, which the stream does not show", record.End))
	} else if record.XID != 0 {
		w.replicated[record.XID] = struct{}{}
	}
}

func (w *Watch) takeOutcome(record walrec.Record, o walrec.Outcome) {
	xid, watched := o.XIDs[0], len(w.replicated)
	for _, each := range o.XIDs {
		delete(w.replicated, each)
	}
	writes := w.touches.end(xid)
	if !o.Committed || o.Database != w.rules.Database {
		return
	}
	if len(w.replicated) < watched && !record.Replicated && record.End > w.resumed {
		w.doubtIf(func(s Sharer) bool { return s.NoOrigin },
			ApartChanged.Because("only a part of transaction %d has an origin, which the stream does not show", xid))
	}
	for _, s := range w.sharers {
		if len(w.straddling) == 0 {
			break
		}
		if last, has := w.straddling[s.ID]; has && !walrec.Precedes(last, xid) && record.End > s.Basis.Since {
			w.doubt(s, ApartChanged.Because("transaction %d was open while its publications changed", xid))
		}
	}
	if o.ChangedCatalogs {
		w.takeDDL(record, o, writes)
	}
}

func (w *Watch) takeDDL(record walrec.Record, o walrec.Outcome, writes catalogWrites) {
	touched, regrafts := w.touches.find(o, writes), writes.inherits
	if !w.Flat() && (writes.inherits || writes.unlinks || w.touches.leavesCatalog(o)) {
		for _, oid := range o.Relations {
			id := protocol.RelationID(oid)
			w.moves[id] = move{end: record.End, xid: o.XIDs[0], highest: w.highest}
			regrafts = regrafts || w.tables.Tables[id].Partitioned || w.tables.Tables[id].Parent != 0
		}
	}
	for _, s := range w.sharers {
		var why Apart
		switch {
		case w.rules.anyOf(s.Publications, touched):
			why = ApartChanged.Because("the commit at %s may have changed its publications", record.Start)
		// A partition's changes would go under another name, or be left out, before the stream shows anything of it.
		case regrafts && w.rules.anyOf(s.Publications, Rules.rooted):
			why = ApartChanged.Because("the commit at %s may have changed a partition tree", record.Start)
		default:
			continue
		}
		if record.End > s.Basis.Since || !s.Basis.Snapshot.Ended(o.XIDs[0]) {
			w.doubt(s, why)
		}
		w.straddling[s.ID] = w.highest
	}
}

// takeRunning forgets what only ended transactions needed. passed says that the feed has all of those.
func (w *Watch) takeRunning(running walrec.Running, passed bool) {
	// A commit from before the first record can still be waiting for a standby, unseen by both kinds of evidence.
	// If no later transaction has ended, the snapshot does not list it, and its Xmin equals its Xmax.
	if snapshot := w.rules.Snapshot; !w.sawRunning && w.rules.Synchronous &&
		snapshot.Xmin < snapshot.Xmax.Widen(running.Next) {
		w.doubtIf(func(s Sharer) bool { return s.Basis.Since == w.resumed || w.placed(s) },
			ApartChanged.Because("transaction %d may have changed its publications unseen", snapshot.Xmin.XID()))
	}
	w.sawRunning = true
	ended := func(xid protocol.XID) bool { return walrec.Precedes(xid, running.Oldest) }
	maps.DeleteFunc(w.touches.open, func(xid protocol.XID, _ catalogWrites) bool { return ended(xid) })
	maps.DeleteFunc(w.replicated, func(xid protocol.XID, _ struct{}) bool { return ended(xid) })
	maps.DeleteFunc(w.straddling, func(_ ShareID, xid protocol.XID) bool { return ended(xid) })
	maps.DeleteFunc(w.moves, func(id protocol.RelationID, m move) bool {
		_, listed := w.tables.Tables[id]
		return passed && ended(m.highest) && (!listed || w.tables.Snapshot.Ended(m.xid))
	})
}

// TableVerdict says who gets a table's changes. Its grants are exact only if it has no doubts.
type TableVerdict struct {
	Grants protocol.Grants
	Doubts Doubts
	// Stale says that a later inventory might remove the doubts.
	Stale bool
}

// Judge says who gets the changes of a table with columns of some types, from one at an LSN until the upstream next
// defines the table.
func (w *Watch) Judge(id protocol.RelationID, types []uint32, at protocol.LSN) TableVerdict {
	line, known := w.tables.lineage(id)
	v := TableVerdict{Doubts: Doubts{}, Stale: !known}
	movedLater := false
	// The first commit of a concurrent detachment names only the parent.
	for _, table := range append(line, Table{ID: line[len(line)-1].Leaving}) {
		if m, moved := w.moves[table.ID]; moved && table.ID != 0 {
			movedLater, v.Stale = movedLater || m.end > at, v.Stale || !w.tables.Snapshot.Ended(m.xid)
		}
	}
	if (movedLater || v.Stale) && !w.Flat() {
		for _, s := range w.sharers {
			if w.placed(s) {
				v.Doubts[s.ID] = ApartChanged.Because(
					"%s may have been in another schema or partition tree at %s", line[0].Name, at)
			}
		}
		v.Stale = !movedLater && !w.rules.ByTrigger // There a new table would change the basis.
		return v
	}
	// The publications are those of the first inventory, and the types may be newer.
	inv := Inventory{Publications: w.rules.Publications, BaseTypes: w.tables.BaseTypes}
	all := inv.outcome(w.union.Publications, line)
	for _, s := range w.sharers {
		actions, apart := inv.grant(s.Asking, w.union, all, line, types)
		if apart.Set() {
			v.Doubts[s.ID] = apart
		}
		v.Grants = append(v.Grants, make(protocol.Grants, max(0, int(s.Seat)+1-len(v.Grants)))...)
		v.Grants[s.Seat] = actions
	}
	v.Stale = slices.ContainsFunc(slices.Collect(maps.Values(v.Doubts)), func(a Apart) bool {
		return a.Reason == ApartSettings && w.tables.Position < at
	})
	return v
}

// Blame returns the shares to give up when the stream has failed for no known cause. Row filters can fail, so those
// with one go first. Otherwise each key gets a stream of its own.
func (w *Watch) Blame(failure string) Doubts {
	why := ApartFailed.Because("the shared stream failed: %s", failure)
	w.doubtIf(func(s Sharer) bool { return w.rules.Narrows(s.Publications) }, why)
	if len(w.Doubts) == 0 {
		w.DoubtAll(why)
	}
	return w.Doubts
}
