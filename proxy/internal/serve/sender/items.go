package sender

import (
	"cmp"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// itemWriter turns the parts of items into one connection's messages. It sends a table's definition before the
// connection's first change to that table, and again wherever the upstream did. Which parts are left out is decided by
// queue.Reader.
type itemWriter struct {
	out []byte
	// Each message carries the time now. In a mirror's copy it carries the time at which its item was received instead,
	// and definitions have their grants.
	now, received time.Time
	copies        bool

	// log is the log that the items come from.
	log *feedlog.Log
	// defined has the Since of each table's definition, as last sent from that log. If the upstream sent the definition
	// again in an item that this connection did not get, the table's next change refers to another Since.
	defined map[protocol.RelationID]protocol.LSN
	// encodingErr refuses the source's rows if the consumer wants them in another encoding. Otherwise it is nil.
	encodingErr error
	opaque      opaqueEditor
	postponed   postponed
	shapes      shapeNoter
	groups      groupWriter
}

func newItemWriter() itemWriter {
	return itemWriter{
		defined:   map[protocol.RelationID]protocol.LSN{},
		postponed: postponed{owed: map[protocol.RelationID]feedlog.Definition{}},
	}
}

// reset goes over to a source. No item may have been sent in part.
func (w *itemWriter) reset(source *queue.Source) {
	if w.log != source.Log {
		clear(w.defined)
	}
	w.log, w.encodingErr, w.opaque.dialect = source.Log, nil, source.Has.Dialect()
	w.shapes.source = source
	if has, other := source.OtherEncoding(); other {
		w.encodingErr = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the slot's next changes were spooled for another client_encoding").
			WithHint("Connect with client_encoding %q, as by PGCLIENTENCODING, until the slot has passed %s.",
				has, source.Until)
	}
}

// begin prepares for the parts of an item that the relay received at that time.
func (w *itemWriter) begin(received time.Time) {
	w.postponed.reset()
	if w.copies {
		w.received = received
	}
}

// add appends the part that the reader has just returned, unless the consumer does not get it.
func (w *itemWriter) add(part *queue.Part, reader *queue.Reader) error {
	if sifts, lateBeginning := reader.Sifts(); sifts {
		return w.addSifted(part, reader, lateBeginning)
	}
	return w.addPlain(part, reader)
}

func (w *itemWriter) addPlain(part *queue.Part, reader *queue.Reader) error {
	switch {
	case part.Omitted:
	case part.Kind == queue.PartDefinition:
		return w.define(part.Definition, reader)
	case part.Kind == queue.PartContinuation:
		w.out = append(w.out, part.Data...)
	case w.opaque.dialect != nil:
		w.addOpaque(part)
	case w.encodingErr != nil && part.ChangesRow():
		reader.Pass() // The consumer is owed no further piece of a message that was never begun.
		return w.encodingErr
	default:
		w.shapes.use(part.Changes)
		w.groups.beforeChange(part)
		w.write(part.LSN, part.Size, part.Data)
	}
	return nil
}

// define sends a definition, unless the connection has it and the upstream has not sent it since.
func (w *itemWriter) define(d *feedlog.Definition, reader *queue.Reader) error {
	if !d.Sent && w.defined[d.Table] == d.Since {
		return nil
	}
	messages, err := reader.DefinitionMessages(d, w.copies)
	if err != nil {
		return err
	}
	w.groups.beforeDefinition(d, messages[len(messages)-1])
	w.defined[d.Table] = d.Since
	w.shapes.define(d.Table, messages[len(messages)-1])
	for _, data := range messages {
		w.write(0, len(data), data) // A walsender gives no LSN to Type and Relation messages.
	}
	return nil
}

// write begins a message of that size with its first bytes, which may be all of them.
func (w *itemWriter) write(lsn protocol.LSN, size int, data []byte) {
	if w.groups.current != nil {
		w.groups.add(size, data)
	} else {
		w.put(lsn, size, data)
	}
}

// put is write for a message that goes out as it is.
func (w *itemWriter) put(lsn protocol.LSN, size int, data []byte) {
	header := protocol.XLogData{Start: lsn, ServerEnd: lsn}
	w.out = append(header.AppendHeaderFor(w.out, size, cmp.Or(w.received, w.now)), data...)
}
