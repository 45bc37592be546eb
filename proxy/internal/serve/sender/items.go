package sender

import (
	"bytes"
	"cmp"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

// itemWriter turns a feed's entries into one connection's messages. It sends a table's definition
// before the connection's first change to it, and again wherever the upstream did. It leaves out what the consumer
// no longer asks for, and what is skipped.
type itemWriter struct {
	out []byte
	// A message has the time now, or with asReceived the time at which its item was received.
	now, received time.Time
	asReceived    bool

	source *queue.Source

	// open says that an item has begun, and skipping that it is not sent.
	open, skipping bool
	// skip says which of its changes are left out, and row is the number of the last one.
	skip feedback.Skip
	row  uint64
	// missing is how much of a long message is still to come, and dropped says that it is not sent.
	missing int
	dropped bool

	// types are the Type messages since the last Relation.
	types [][]byte
	// defined has the Since of each table's definition, as last sent from the source's log. If the upstream sent
	// the definition again in an item that this connection did not get, the table's next change has another.
	defined map[protocol.RelationID]protocol.LSN
}

func newItemWriter() itemWriter { return itemWriter{defined: map[protocol.RelationID]protocol.LSN{}} }

// reset goes over to a source. No item may have been sent in part.
func (w *itemWriter) reset(source *queue.Source) {
	if w.source != nil && w.source.Log != source.Log {
		clear(w.defined)
	}
	w.source, w.open, w.missing, w.types = source, false, 0, nil
}

func (w *itemWriter) inMessage() bool { return w.missing > 0 && !w.dropped }

// skipOnly reports whether nothing of an open item has been sent.
func (w *itemWriter) skipOnly() bool { return !w.open || w.skipping }

func (w *itemWriter) begin(verdict feedback.Verdict, received time.Time) {
	if w.asReceived {
		w.received = received
	}
	w.open, w.skipping, w.skip, w.row = true, verdict.Action == feedback.Omit, verdict.Skip, 0
}

// add takes the open item's next entry. After its last, it returns the item's end.
func (w *itemWriter) add(entry spool.Entry) (end protocol.LSN, err error) {
	switch {
	case w.skipping:
	case entry.Definition != nil:
		err = w.define(*entry.Definition)
	case entry.Size == 0:
		w.missing -= len(entry.Data)
		if !w.dropped {
			w.out = append(w.out, entry.Data...)
		}
	default:
		w.missing, w.dropped = entry.Size-len(entry.Data), true
		err = w.message(entry)
	}
	if err != nil {
		return 0, err
	}
	w.open = entry.End == 0
	return entry.End, nil
}

func (w *itemWriter) message(entry spool.Entry) error {
	m, err := protocol.ParseOutput(entry.Data)
	if err != nil {
		return err
	}
	switch m.Kind {
	case protocol.OutType:
		w.types = append(w.types, bytes.Clone(entry.Data))
		return nil
	case protocol.OutRelation:
		w.defineInline(m.Relation, entry.Data)
		return nil
	case protocol.OutMessage:
		if w.skipped(0) || !w.source.Wants.Messages {
			return nil
		}
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		if w.skipped(m.Relation) {
			return nil
		}
		if w.source.Unwanted(m.Relation) {
			return nil
		}
		if has, other := w.source.OtherEncoding(); other {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the slot's next changes were spooled for another client_encoding").
				WithHint("Connect with client_encoding %q, as by PGCLIENTENCODING, until the slot has passed %s.", has, w.source.Until)
		}
	case protocol.OutTruncate:
		return w.truncate(entry)
	default:
	}
	w.dropped = false
	w.write(entry)
	return nil
}

// skipped counts a change, and reports whether the item's skip covers it.
func (w *itemWriter) skipped(table protocol.RelationID) bool {
	w.row++
	return w.skip.Covers(w.row, table)
}

func (w *itemWriter) truncate(entry spool.Entry) error {
	var tables []protocol.RelationID
	spared := false
	for _, table := range protocol.TruncatedRelations(entry.Data) {
		if w.skipped(table) {
			spared = true
		} else if !w.source.Unwanted(table) {
			tables = append(tables, table)
		}
	}
	if len(tables) > 0 {
		data := protocol.WithTruncatedRelations(entry.Data, tables)
		if spared {
			protocol.ClearCascade(data)
		}
		w.write(spool.Entry{LSN: entry.LSN, Size: len(data), Data: data})
	}
	return nil
}

// define sends a definition, unless the connection has it and the upstream has not sent it since.
func (w *itemWriter) define(d spool.Definition) error {
	if w.source.Unwanted(d.Table) || !d.Sent && w.defined[d.Table] == d.Since {
		return nil
	}
	messages, err := w.source.Log.Definition(d)
	if err != nil {
		return err
	}
	w.defined[d.Table] = d.Since
	w.writeDefinition(messages)
	return nil
}

// defineInline sends a definition that an item of format 1 has among its messages. Nothing says whether
// the upstream sent it there, so it always goes out: a consumer may depend on each one that did.
func (w *itemWriter) defineInline(table protocol.RelationID, relation []byte) {
	if !w.source.Unwanted(table) {
		delete(w.defined, table)
		w.writeDefinition(append(w.types, relation))
	}
	w.types = nil
}

// writeDefinition writes Type and Relation messages, to which a walsender gives no LSN.
func (w *itemWriter) writeDefinition(messages [][]byte) {
	for _, data := range messages {
		w.write(spool.Entry{Size: len(data), Data: data})
	}
}

func (w *itemWriter) write(entry spool.Entry) {
	header := protocol.XLogData{Start: entry.LSN, ServerEnd: entry.LSN}
	w.out = append(header.AppendHeaderFor(w.out, entry.Size, cmp.Or(w.received, w.now)), entry.Data...)
}
