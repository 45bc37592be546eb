package sender

import (
	"bytes"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// streamedTables has each table that a running transaction has defined.
type streamedTables map[protocol.RelationID]streamedTable

type streamedTable struct {
	// actions are what the consumer gets of the table.
	actions protocol.Actions
	// owed has its Type and Relation messages until the consumer gets a change that needs them.
	owed [][]byte
	// sent is the consumer's last Relation message, without the transaction's ID, until a change follows.
	sent []byte
	// used has the Relation messages that its changes are under, in order.
	used []usedDefinition
}

// usedDefinition is a Relation message, with the subtransaction of the first change under it.
type usedDefinition struct {
	relation []byte
	xid      protocol.XID
}

// grant sets what the consumer gets of a table, whose owed definition is outdated.
func (t streamedTables) grant(id protocol.RelationID, actions protocol.Actions) {
	table := t[id]
	table.actions, table.owed = actions, nil
	t[id] = table
}

// use notes that the consumer gets a change to a table.
func (t streamedTables) use(id protocol.RelationID, xid protocol.XID) {
	table := t[id]
	if table.sent == nil {
		return
	}
	if n := len(table.used); n == 0 || !bytes.Equal(table.used[n-1].relation, table.sent) {
		table.used = append(table.used, usedDefinition{relation: table.sent, xid: xid})
	}
	table.sent = nil
	t[id] = table
}

// rollBack forgets the changes of a subtransaction. The upstream then defines each table again.
func (t streamedTables) rollBack(xid protocol.XID) {
	for id, table := range t {
		table.used = slices.DeleteFunc(table.used, func(d usedDefinition) bool { return d.xid == xid })
		t[id] = table
	}
}

// blockWriter turns the entries of one block of a running transaction into a connection's messages. On a shared feed a
// table's grants come between its definition and its first change, so a definition waits for that change.
type blockWriter struct {
	items  *itemWriter
	seat   protocol.Seat
	tables streamedTables
	// waiting has the Type and Relation messages since the last change.
	waiting [][]byte
	// dropping says that the last change was not for this consumer, and so its further pieces are not.
	dropping bool
}

func (w *blockWriter) add(e feedlog.Entry) error {
	switch {
	case e.Size == 0:
		if !w.dropping {
			w.items.out = append(w.items.out, e.Data...)
		}
		return nil
	case protocol.IsGrants(e.Data):
		table, grants := protocol.ParseGrants(e.Data)
		w.tables.grant(table, grants.At(w.seat))
		return nil
	}
	kind, table, err := protocol.ParseStreamed(e.Data)
	if err != nil {
		return err
	}
	if kind.Op() == "" {
		if kind == protocol.OutRelation {
			w.tables.grant(table, protocol.PublishAll)
		}
		w.waiting = append(w.waiting, bytes.Clone(e.Data))
		return nil
	}
	fresh := w.owe()
	foreign := func(table protocol.RelationID) bool { return w.tables[table].actions&kind.Action() == 0 }
	if kind != protocol.OutTruncate {
		w.dropping = foreign(table)
		if !w.dropping {
			// A row may come with the definition of the partition that it is from.
			w.define(append(fresh, table), protocol.StreamedXID(e.Data))
			w.tables.use(table, protocol.StreamedXID(e.Data))
			w.items.write(e.LSN, e.Size, e.Data)
		}
		return nil
	}
	xid, whole := protocol.CutStreamedXID(e.Data)
	if _, err := protocol.ParseOutput(whole); err != nil {
		return err
	}
	if kept := slices.DeleteFunc(protocol.TruncatedRelations(whole), foreign); len(kept) > 0 {
		w.define(kept, xid)
		for _, id := range kept {
			w.tables.use(id, xid)
		}
		data := protocol.WithStreamedXID(protocol.WithTruncatedRelations(whole, kept), xid)
		w.items.write(e.LSN, len(data), data)
	}
	return nil
}

// owe keeps the waiting definitions of the tables that the consumer gets anything of, and returns those tables.
func (w *blockWriter) owe() (tables []protocol.RelationID) {
	from := 0
	for i, data := range w.waiting {
		kind, id, _ := protocol.ParseStreamed(data) // It has been accepted.
		if kind != protocol.OutRelation {
			continue
		}
		if table := w.tables[id]; table.actions != 0 {
			table.owed = slices.Clone(w.waiting[from : i+1])
			w.tables[id], tables = table, append(tables, id)
		}
		from = i + 1
	}
	w.waiting = w.waiting[:0]
	return tables
}

// define sends what is owed of some tables, as a part of the subtransaction whose change follows.
func (w *blockWriter) define(tables []protocol.RelationID, xid protocol.XID) {
	for _, id := range tables {
		table := w.tables[id]
		if table.owed == nil {
			continue
		}
		for _, message := range table.owed {
			_, whole := protocol.CutStreamedXID(message)
			w.items.write(0, len(message), protocol.WithStreamedXID(whole, xid))
			table.sent = whole
		}
		table.owed = nil
		w.tables[id] = table
		delete(w.items.defined, id) // A subscriber's leader takes it over at once, even if it is rolled back.
	}
}
