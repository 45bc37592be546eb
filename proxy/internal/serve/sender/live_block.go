package sender

import (
	"bytes"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// streamedTables has what a consumer gets of each table that a running transaction has defined.
type streamedTables map[protocol.RelationID]protocol.Actions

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
		w.tables[table] = grants.At(w.seat)
		return nil
	}
	kind, table, err := protocol.ParseStreamed(e.Data)
	if err != nil {
		return err
	}
	if kind.Op() == "" {
		if kind == protocol.OutRelation {
			w.tables[table] = protocol.PublishAll
		}
		w.waiting = append(w.waiting, bytes.Clone(e.Data))
		return nil
	}
	w.sendDefinitions()
	foreign := func(table protocol.RelationID) bool { return w.tables[table]&kind.Action() == 0 }
	if kind != protocol.OutTruncate {
		w.dropping = foreign(table)
		if !w.dropping {
			w.items.write(e.LSN, e.Size, e.Data)
		}
		return nil
	}
	xid, whole := protocol.CutStreamedXID(e.Data)
	if _, err := protocol.ParseOutput(whole); err != nil {
		return err
	}
	if kept := slices.DeleteFunc(protocol.TruncatedRelations(whole), foreign); len(kept) > 0 {
		data := protocol.WithStreamedXID(protocol.WithTruncatedRelations(whole, kept), xid)
		w.items.write(e.LSN, len(data), data)
	}
	return nil
}

// sendDefinitions sends the waiting ones of the tables that the consumer gets anything of.
func (w *blockWriter) sendDefinitions() {
	from := 0
	for i, data := range w.waiting {
		kind, table, _ := protocol.ParseStreamed(data) // It has been accepted.
		if kind != protocol.OutRelation {
			continue
		}
		if w.tables[table] != 0 {
			for _, message := range w.waiting[from : i+1] {
				w.items.write(0, len(message), message)
			}
			delete(w.items.defined, table) // A subscriber's leader takes it over at once, even if it is rolled back.
		}
		from = i + 1
	}
	w.waiting = w.waiting[:0]
}
