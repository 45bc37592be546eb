package sender

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/queue"
	"github.com/walrelay/walrelay/spool"
)

// itemWriter turns a feed's entries into one connection's messages. It leaves out the
// definitions that the connection has, what the consumer no longer asks for, and what is skipped.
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
	// end is the item's, once its last message has begun.
	end protocol.LSN
	// missing is how much of a long message is still to come, and dropped says that it is not sent.
	missing int
	dropped bool

	// types are the Type messages since the last Relation.
	types [][]byte
	// defined has each table's Type and Relation messages, as last sent.
	defined map[protocol.RelationID][]byte
}

func newItemWriter() itemWriter { return itemWriter{defined: map[protocol.RelationID][]byte{}} }

// reset goes over to a source. No item may have been sent in part.
func (w *itemWriter) reset(source *queue.Source) {
	w.source, w.open, w.missing, w.types = source, false, 0, nil
}

func (w *itemWriter) inMessage() bool { return w.missing > 0 && !w.dropped }

// skipOnly reports whether nothing of an open item has been sent.
func (w *itemWriter) skipOnly() bool { return !w.open || w.skipping }

func (w *itemWriter) begin(verdict feedback.Verdict, received time.Time) {
	if w.asReceived {
		w.received = received
	}
	w.open, w.end, w.skipping, w.skip, w.row = true, 0, verdict.Action == feedback.Omit, verdict.Skip, 0
}

// add takes the open item's next entry. After its last, it returns the item's end.
func (w *itemWriter) add(entry spool.Entry) (end protocol.LSN, err error) {
	if entry.Size == 0 {
		if w.missing -= len(entry.Data); !w.dropped {
			w.out = append(w.out, entry.Data...)
		}
	} else {
		m, err := protocol.ParseOutput(entry.Data)
		if err != nil {
			return 0, err
		}
		w.end, w.missing, w.dropped = m.End, entry.Size-len(entry.Data), true
		if !w.skipping {
			if err := w.message(m, entry); err != nil {
				return 0, err
			}
		}
	}
	if w.missing > 0 || w.end == 0 {
		return 0, nil
	}
	w.open = false
	return w.end, nil
}

func (w *itemWriter) message(m protocol.Output, entry spool.Entry) error {
	switch m.Kind {
	case protocol.OutType:
		w.types = append(w.types, bytes.Clone(entry.Data))
		return nil
	case protocol.OutRelation:
		w.define(m.Relation, entry)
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

func (w *itemWriter) define(table protocol.RelationID, relation spool.Entry) {
	types, definition := w.types, relation.Data
	if w.types = nil; types != nil {
		definition = slices.Concat(append(types[:len(types):len(types)], relation.Data)...)
	}
	if w.source.Unwanted(table) || bytes.Equal(w.defined[table], definition) {
		return
	}
	w.defined[table] = bytes.Clone(definition)
	for _, data := range types {
		w.write(spool.Entry{Size: len(data), Data: data})
	}
	w.write(relation)
}

func (w *itemWriter) write(entry spool.Entry) {
	header := protocol.XLogData{Start: entry.LSN, ServerEnd: entry.LSN}
	w.out = append(header.AppendHeaderFor(w.out, entry.Size, cmp.Or(w.received, w.now)), entry.Data...)
}
