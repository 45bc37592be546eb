package queue

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Reader reads a source's items in order. Head shows the next item. The caller then either calls Pass, or calls Open
// and then Next for as long as InItem is true. A reader holds no file between calls, and is not safe for concurrent
// use.
type Reader struct {
	source  *Source
	entries feedlog.Reader
	view    *feedlog.View
	// fork is the last one that was made for the next item, or nil.
	fork *Reader

	// inItem says that an item has been opened, and that Next has not returned its last part.
	inItem bool
	// skip is the open item's skip, and hasSkip says that it is not empty.
	skip    feedback.Skip
	hasSkip bool
	// row is the number of the open item's latest change.
	row uint64
	// missing is how many bytes of a long message are still to come.
	missing  int
	twoPhase twoPhase
	sieve    sieve

	// part is the part that Next returned last. The fields after it are storage for what it refers to.
	part      Part
	oneChange [1]Change
	// inline is the definition that inlineMessages make up, in an item of format 1.
	inline         feedlog.Definition
	inlineMessages [][]byte
}

// Reader returns a reader that begins with a whole item, no later than the first item at or after pos.
func (s *Source) Reader(pos protocol.LSN) (*Reader, error) {
	if pos < s.from {
		return nil, fmt.Errorf("read a share of a feed at %s: %w", pos, damage.ErrMissing)
	}
	entries, err := logReader(s.Log, pos, s.wait)
	if err != nil {
		return nil, err
	}
	r := &Reader{source: s, entries: *entries}
	r.Refresh()
	return r, nil
}

// Fork returns a second reader at the same place, which must be between items. The fork can read the next item
// without consuming it for the original, and is valid until the original is used again.
func (r *Reader) Fork() *Reader {
	r.fork = &Reader{source: r.source, entries: *r.entries.Fork(), view: r.view, twoPhase: r.twoPhase, sieve: r.sieve}
	r.fork.sieve.tables = nil // Each item has all its definitions.
	if prepare := r.twoPhase.prepare; prepare != nil {
		r.fork.twoPhase.prepare = prepare.Fork()
	}
	return r.fork
}

// Held returns about how many bytes Release would free.
func (r *Reader) Held() int {
	held := r.entries.Held() + r.view.Pinned()
	if r.twoPhase.prepare != nil {
		held += r.twoPhase.prepare.Held()
	}
	if r.fork != nil {
		held += r.fork.Held()
	}
	return held
}

// Release frees the memory of the reader and of its fork, and makes their last parts invalid. They keep their places.
func (r *Reader) Release() {
	r.entries.Release()
	r.current().Release()
	r.view, r.part.Data = r.view.Bare(), nil
	if r.fork != nil {
		r.fork.Release()
	}
}

// Shorten cuts the part that Next has just returned down to size bytes, if that is a longer row or logical message, or
// a piece of one. The rest comes as a PartContinuation.
func (r *Reader) Shorten(size int) {
	p := &r.part
	rest := len(p.Data) - size
	divisible := p.Kind == PartContinuation || r.source.Has.Plugin.Opaque() ||
		len(p.Changes) == 1 && p.Changes[0].Op != protocol.OpTruncate
	if rest > 0 && divisible {
		r.current().Unread(rest)
		p.Data, r.missing, r.inItem = p.Data[:size], r.missing+rest, true
	}
}

// current returns what the entries of the item come from that Head has found.
func (r *Reader) current() *feedlog.Reader { return cmp.Or(r.twoPhase.prepare, &r.entries) }

// View returns the view that the reader goes by.
func (r *Reader) View() *feedlog.View { return r.view }

// Refresh lets the reader see the items that have been spooled since it was made, and returns its new view.
func (r *Reader) Refresh() *feedlog.View {
	r.takeView(r.source.Log.View())
	return r.view
}

// Reached returns the position before which every item has been read, once Head has found nothing.
func (r *Reader) Reached() protocol.LSN { return min(r.entries.Reached(), r.sieve.end) }

// ItemSize returns about how many bytes the item has that Head has found, with the changes of other shares.
func (r *Reader) ItemSize() int { return r.current().ItemSize() }

// Pass goes past what is unread of the item that Head has found, without reading it.
func (r *Reader) Pass() {
	r.entries.Skip()
	if r.twoPhase.item.Kind != 0 {
		r.leavePrepared()
	}
	r.inItem, r.missing, r.fork = false, 0, nil
}

// Open begins to read the item that Head has found. The changes that the skip covers are marked as skipped.
func (r *Reader) Open(skip feedback.Skip) {
	r.inItem, r.row, r.fork = true, 0, nil
	r.skip, r.hasSkip = skip, !skip.Empty()
}

// InItem reports whether the open item has further parts.
func (r *Reader) InItem() bool { return r.inItem }

// InMessage reports whether the consumer is owed further pieces of a long message.
func (r *Reader) InMessage() bool { return r.missing > 0 && !r.part.Omitted }

// Next returns the open item's next part.
func (r *Reader) Next() (*Part, error) {
	r.inlineMessages = r.inlineMessages[:0]
	for {
		entry, found, err := r.current().Next(r.view)
		if !found {
			return nil, cmp.Or(err, damage.ErrMissing)
		}
		r.inItem = entry.End == 0
		switch {
		case entry.Definition != nil:
			return &r.part, r.setDefinition(entry.Definition)
		case entry.Size == 0:
			r.missing -= len(entry.Data)
			r.part = Part{Kind: PartContinuation, Omitted: r.part.Omitted, Data: entry.Data}
			return &r.part, nil
		case r.source.Has.Plugin.Opaque():
			r.setOpaque(&entry)
			return &r.part, nil
		}
		m, err := protocol.ParseOutput(entry.Data)
		if err != nil {
			return nil, err
		}
		if m.Kind != protocol.OutType && m.Kind != protocol.OutRelation {
			r.setMessage(m, &entry)
			if !r.inItem && r.twoPhase.item.Kind != 0 {
				r.leavePrepared()
			}
			return &r.part, nil
		}
		// An item of format 1 has its definitions among its messages: any Type messages, and then the Relation.
		r.inlineMessages = append(r.inlineMessages, bytes.Clone(entry.Data))
		if m.Kind == protocol.OutRelation {
			r.inline = feedlog.Definition{Table: m.Relation, Sent: true}
			return &r.part, r.setDefinition(&r.inline)
		}
	}
}

// DefinitionMessages returns the Type messages and then the Relation message of a definition in the open item. That of
// an item of format 1 must be the part that Next has just returned, and the list is valid as long as that part is. The
// messages stay valid, and must not be changed. withGrants keeps the relay's own first message, if there is one.
func (r *Reader) DefinitionMessages(d *feedlog.Definition, withGrants bool) ([][]byte, error) {
	if len(r.inlineMessages) > 0 {
		return r.inlineMessages, nil
	}
	messages, err := r.entries.Definition(*d)
	if err == nil && !withGrants && protocol.IsGrants(messages[0]) {
		messages = messages[1:]
	}
	return messages, err
}

func (r *Reader) setDefinition(d *feedlog.Definition) (err error) {
	granted := true
	if r.sieve.on {
		granted, err = r.noteDefinition(d)
	}
	omitted := !granted || r.twoPhase.hollow || r.source.unwanted(d.Table)
	r.part = Part{Kind: PartDefinition, Omitted: omitted, Definition: d}
	return err
}

func (r *Reader) setMessage(m protocol.Output, entry *feedlog.Entry) {
	r.missing = entry.Size - len(entry.Data)
	// This runs for every row, and assigning the fields is faster than copying a whole Part.
	p := &r.part
	p.Kind, p.LSN, p.Size, p.Data, p.Definition = PartMessage, entry.LSN, entry.Size, entry.Data, nil
	switch op := m.Kind.Op(); op {
	case "":
		p.Changes, p.Omitted = nil, false
		if r.twoPhase.form != feedback.AsSpooled {
			r.reshape(m.Kind)
		}
	case protocol.OpTruncate:
		r.setTruncate()
	default:
		if r.foreign(m.Kind, m.Relation) {
			p.Changes, p.Omitted = nil, true
			return
		}
		change := &r.oneChange[0]
		r.number(change, op, m.Relation)
		p.Changes, p.Omitted = r.oneChange[:], change.omitted()
	}
}

// number fills in the item's next change: its number, and whether the consumer gets it.
func (r *Reader) number(c *Change, op protocol.Op, table protocol.RelationID) {
	r.row++
	c.Row, c.Op, c.Relation = r.row, op, table
	c.Skipped = r.hasSkip && r.skip.Covers(r.row, table)
	if op == protocol.OpMessage {
		c.Unwanted = r.twoPhase.hollow || !r.source.Wants.Messages
	} else {
		c.Unwanted = r.twoPhase.hollow || r.source.unwanted(table)
	}
}

// setTruncate numbers the tables of the present part, which is a TRUNCATE, and removes the omitted ones from it.
func (r *Reader) setTruncate() {
	p := &r.part
	tables := protocol.TruncatedRelations(p.Data)
	all := len(tables)
	tables = slices.DeleteFunc(tables, func(id protocol.RelationID) bool { return r.foreign(protocol.OutTruncate, id) })
	p.Changes = slices.Grow(r.oneChange[:0], len(tables))[:len(tables)]
	kept, anySkipped := tables[:0], false
	for i, table := range tables {
		change := &p.Changes[i]
		r.number(change, protocol.OpTruncate, table)
		anySkipped = anySkipped || change.Skipped
		if !change.omitted() {
			kept = append(kept, table)
		}
	}
	p.Omitted = len(kept) == 0
	if p.Omitted || len(kept) == all {
		return
	}
	p.Data = protocol.WithTruncatedRelations(p.Data, kept)
	p.Size = len(p.Data)
	if anySkipped {
		protocol.ClearCascade(p.Data) // CASCADE could reach the skipped table on the consumer.
	}
}
