package sender

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// itemWriter turns a feed's entries into one connection's messages. It leaves out the
// definitions that the connection has, and what the consumer no longer asks for.
type itemWriter struct {
	out []byte
	now time.Time

	source Source
	// narrowed says that the source has publications that the consumer does not want.
	narrowed bool

	// open says that an item has begun, and skipping that it is not sent.
	open, skipping bool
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
func (w *itemWriter) reset(source Source) {
	w.source, w.open, w.missing, w.types = source, false, 0, nil
	w.narrowed = slices.ContainsFunc(source.Has.Publications, func(name string) bool { return !slices.Contains(source.Wants.Publications, name) })
}

func (w *itemWriter) inMessage() bool { return w.missing > 0 && !w.dropped }

// skipOnly reports whether nothing of an open item has been sent.
func (w *itemWriter) skipOnly() bool { return !w.open || w.skipping }

func (w *itemWriter) begin(first protocol.Output, second spool.Entry, skip bool) {
	replicated := first.Kind == protocol.OutBegin && len(second.Data) > 0 && protocol.OutputKind(second.Data[0]) == protocol.OutOrigin
	w.open, w.end, w.skipping = true, 0, skip || replicated && w.source.Wants.NoOrigin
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
		if !w.source.Wants.Messages {
			return nil
		}
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		if w.unwanted(m.Relation) {
			return w.checkRelatives(m.Relation)
		}
		if has := w.source.Has.Settings["client_encoding"]; has != w.source.Wants.Settings["client_encoding"] {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the slot's next changes were spooled for another client_encoding").
				WithHint("Stream with client_encoding %q, as before, until the slot has passed %s.", has, w.source.Until)
		}
	case protocol.OutTruncate:
		tables := protocol.TruncatedRelations(entry.Data)
		if err := w.checkRelatives(tables...); err != nil {
			return err
		}
		if tables = slices.DeleteFunc(tables, w.unwanted); len(tables) == 0 {
			return nil
		}
		entry.Data = protocol.WithTruncatedRelations(entry.Data, tables)
		entry.Size = len(entry.Data)
	default:
	}
	w.dropped = false
	w.write(entry)
	return nil
}

func (w *itemWriter) unwanted(table protocol.RelationID) bool {
	if !w.narrowed {
		return false
	}
	_, published := slices.BinarySearch(w.source.Published.Tables, table)
	return !published
}

// checkRelatives refuses a change that the consumer wants under another name. A subscriber would ignore it.
func (w *itemWriter) checkRelatives(tables ...protocol.RelationID) error {
	for _, table := range tables {
		if _, related := slices.BinarySearch(w.source.Published.Relatives, table); related && w.narrowed {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"the slot's next changes were spooled under another partition or root than its publications now use").
				WithHint("Stream the publications %s, as before, until the slot has passed %s. Then change them while the table is not written to.",
					strings.Join(w.source.Has.Publications, ", "), w.source.Until)
		}
	}
	return nil
}

func (w *itemWriter) define(table protocol.RelationID, relation spool.Entry) {
	types, definition := w.types, relation.Data
	if w.types = nil; types != nil {
		definition = slices.Concat(append(types[:len(types):len(types)], relation.Data)...)
	}
	if w.unwanted(table) || bytes.Equal(w.defined[table], definition) {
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
	w.out = append(header.AppendHeaderFor(w.out, entry.Size, w.now), entry.Data...)
}
