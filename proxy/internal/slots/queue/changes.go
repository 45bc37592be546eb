package queue

import (
	"cmp"
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// checkInterval is how many bytes of an item are read between two checks of the context.
const checkInterval = 256 << 10

// KeepAlive is called now and then while a large item is read, so that a stream can answer its consumer meanwhile.
// Its error ends the read. It may be nil.
type KeepAlive func() error

// table is a table as an item defines it.
type table struct {
	name protocol.QualifiedName
	// relation is its Relation message. columns are parsed from that when they are first needed.
	relation []byte
	columns  []protocol.Column
	// inAll and inLeft say that a summary has its shape in Shapes, and in LeftShapes.
	inAll, inLeft bool
}

// noTable stands in for the table of a logical message.
var noTable = &table{}

func (t *table) parseColumns() (_ []protocol.Column, err error) {
	if t.columns == nil {
		t.columns, err = protocol.ParseColumns(t.relation)
	}
	return t.columns, err
}

// changeWalk goes through the changes of one item, for those who look at an item and do not send it.
type changeWalk struct {
	reader    *Reader
	keepAlive KeepAlive
	// types gets the names of the types that the item defines, unless it is nil.
	types map[uint32]protocol.QualifiedName

	// unchecked is how many bytes have been read since the context was checked.
	unchecked int
}

var errNoDefinition = errors.New("a change in a feed's log has no definition")

// run reads the item that Head has found, and visits all its changes, also the unwanted and the skipped ones.
// A change is valid during its visit. The table of a logical message has no name.
func (w *changeWalk) run(ctx context.Context, skip feedback.Skip, visit func(*Change, *table) error) error {
	tables := map[protocol.RelationID]*table{}
	w.reader.Open(skip)
	for w.reader.InItem() {
		part, err := w.next(ctx)
		if err != nil {
			return err
		}
		if part.Kind == PartDefinition {
			tables[part.Definition.Table], err = w.define()
			if err != nil {
				return err
			}
		}
		for i := range part.Changes {
			change := &part.Changes[i]
			t := tables[change.Relation]
			if t == nil && change.Op != protocol.OpMessage {
				return errNoDefinition
			}
			if err := visit(change, cmp.Or(t, noTable)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *changeWalk) next(ctx context.Context) (*Part, error) {
	if w.unchecked >= checkInterval {
		w.unchecked = 0
		err := ctx.Err()
		if err == nil && w.keepAlive != nil {
			err = w.keepAlive()
		}
		if err != nil {
			return nil, err
		}
	}
	part, err := w.reader.Next()
	if err == nil {
		w.unchecked += len(part.Data)
	}
	return part, err
}

// define returns the table that the reader's present part defines.
func (w *changeWalk) define() (*table, error) {
	messages, err := w.reader.DefinitionMessages(w.reader.part.Definition, false)
	if err != nil {
		return nil, err
	}
	charset, last := w.reader.source.charset, len(messages)-1
	for i, message := range messages {
		if _, err := protocol.ParseOutput(message); err != nil {
			return nil, err
		}
		if i < last && w.types != nil {
			oid, name := protocol.ParseDefinedName(message)
			w.types[oid] = charset.qualified(name)
		}
	}
	_, name := protocol.ParseDefinedName(messages[last])
	return &table{name: charset.qualified(name), relation: messages[last]}, nil
}

// wholeMessage returns the message of the change that is being visited. It joins the pieces of a long message, so it
// may be called only once for each change.
func (w *changeWalk) wholeMessage(ctx context.Context) ([]byte, error) {
	first := &w.reader.part
	if len(first.Data) == first.Size {
		return first.Data, nil
	}
	message := append(make([]byte, 0, first.Size), first.Data...)
	for w.reader.missing > 0 {
		piece, err := w.next(ctx)
		if err != nil {
			return nil, err
		}
		message = append(message, piece.Data...)
	}
	return message, nil
}
