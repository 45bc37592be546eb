package queue

import (
	"bytes"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// tickSize is how many bytes are read between two calls of a walk's tick.
const tickSize = 256 << 10

// messageStart is enough of a long message to tell its kind and its table.
const messageStart = 64

// Change is one numbered change.
type Change struct {
	Row uint64
	Op  protocol.Op
	// Table is zero for a logical message.
	Table *Table
	// data is the message, or its beginning unless the walk wants it whole.
	data []byte
}

// Table is a table as an item defines it.
type Table struct {
	ID   protocol.RelationID
	Name protocol.QualifiedName
	// definition is its Relation message, which is parsed into columns when needed.
	definition []byte
	columns    []protocol.Column
}

// walk reads one item.
type walk struct {
	*Source
	reader *spool.FeedReader
	view   *spool.FeedView
	// tick is called now and then in a large item. Its error ends the walk.
	tick func() error
	// visit gets the changes that the consumer wants. Each is valid during the call.
	visit func(Change) error
	whole bool

	row      uint64
	unticked int
	tables   map[protocol.RelationID]*Table
	types    map[uint32]protocol.QualifiedName
}

var errCutShort = errors.New("an item in a feed's log has no end")

// run returns the item's end.
func (w *walk) run() (end protocol.LSN, err error) {
	for end == 0 {
		entry, err := w.next()
		if err == nil && len(entry.Data) < entry.Size {
			entry, err = w.rest(entry)
		}
		switch {
		case err != nil:
		case entry.Definition != nil:
			err = w.define(*entry.Definition)
		default:
			err = w.message(entry.Data)
		}
		if err != nil {
			return 0, err
		}
		end = entry.End
	}
	return end, nil
}

func (w *walk) next() (spool.Entry, error) {
	if w.unticked >= tickSize {
		w.unticked = 0
		if err := w.tick(); err != nil {
			return spool.Entry{}, err
		}
	}
	entry, found, err := w.reader.Next(w.view)
	if w.unticked += len(entry.Data); err == nil && !found {
		err = errCutShort
	}
	return entry, err
}

// rest reads the other pieces of a long message. It returns the whole if that is wanted, and otherwise the message's beginning.
func (w *walk) rest(first spool.Entry) (spool.Entry, error) {
	message := first
	if w.whole {
		message.Data = append(make([]byte, 0, first.Size), first.Data...)
	} else {
		message.Data = bytes.Clone(first.Data[:min(len(first.Data), messageStart)])
	}
	for read := len(first.Data); read < first.Size; {
		piece, err := w.next()
		if err != nil {
			return spool.Entry{}, err
		}
		read, message.End = read+len(piece.Data), piece.End
		if w.whole {
			message.Data = append(message.Data, piece.Data...)
		}
	}
	return message, nil
}

func (w *walk) define(d spool.Definition) error {
	messages, err := w.Log.Definition(d)
	if !w.whole && err == nil {
		messages = messages[len(messages)-1:] // The name is in the Relation message, and the types matter only for values.
	}
	for _, message := range messages {
		if err := w.message(message); err != nil {
			return err
		}
	}
	return err
}

func (w *walk) message(data []byte) error {
	m, err := protocol.ParseOutput(data)
	if err != nil {
		return err
	}
	switch m.Kind {
	case protocol.OutType:
		if w.whole {
			oid, name := protocol.ParseDefinedName(data)
			w.types[oid] = w.charset.qualified(name)
		}
	case protocol.OutRelation:
		_, name := protocol.ParseDefinedName(data)
		table := &Table{ID: m.Relation, Name: w.charset.qualified(name)}
		if w.tables[m.Relation] = table; w.whole {
			table.definition = bytes.Clone(data)
		}
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		return w.change(m.Kind.Op(), m.Relation, data)
	case protocol.OutTruncate:
		for _, id := range protocol.TruncatedRelations(data) {
			if err := w.change(protocol.OpTruncate, id, data); err != nil {
				return err
			}
		}
	case protocol.OutMessage:
		if w.row++; w.Wants.Messages {
			return w.visit(Change{Row: w.row, Op: protocol.OpMessage, Table: &Table{}, data: data})
		}
	default:
	}
	return nil
}

func (w *walk) change(op protocol.Op, id protocol.RelationID, data []byte) error {
	table := w.tables[id]
	switch w.row++; {
	case table == nil:
		return errors.New("a change in a feed's log has no definition")
	case w.Unwanted(id):
		return nil
	}
	return w.visit(Change{Row: w.row, Op: op, Table: table, data: data})
}

// Summary sums up an item.
type Summary struct {
	End protocol.LSN
	// All counts the changes that the consumer wants, and Left those of them that a skip leaves.
	All, Left feedback.Tally
}

// Summarize reads the item that Head has found. It calls tick now and then if that is large.
func (s *Source) Summarize(reader *spool.FeedReader, view *spool.FeedView, skip feedback.Skip, tick func() error) (summary Summary, err error) {
	var all, left counter
	w := walk{Source: s, reader: reader, view: view, tick: tick, tables: map[protocol.RelationID]*Table{}, visit: func(c Change) error {
		if all.add(c); skip.Partial() && !skip.Covers(c.Row, c.Table.ID) {
			left.add(c)
		}
		return nil
	}}
	summary.End, err = w.run()
	if summary.All, summary.Left = all.tally, left.tally; skip.Empty() {
		summary.Left = summary.All
	}
	return summary, err
}

// counter builds a tally, in the order in which its counts first occur.
type counter struct {
	tally feedback.Tally
	// index finds a count by itself without Rows, once there are two. last is the one that was added to last.
	index map[feedback.Count]int
	last  int
}

func (c *counter) add(change Change) {
	key := feedback.Count{Relation: change.Table.ID, Table: change.Table.Name, Op: change.Op}
	if len(c.tally) == 0 {
		c.tally = append(c.tally, key)
	}
	last := c.tally[c.last]
	if last.Rows = 0; last != key {
		if c.index == nil {
			c.index = map[feedback.Count]int{last: 0}
		}
		var found bool
		if c.last, found = c.index[key]; !found {
			c.last, c.index[key], c.tally = len(c.tally), len(c.tally), append(c.tally, key)
		}
	}
	c.tally[c.last].Rows++
}
