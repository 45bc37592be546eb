package logical

import (
	"bytes"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// packer turns one connection's messages into items: it finds their boundaries and their headers.
// The upstream defines a table once for a connection, and the packer has each item refer to the definitions that it
// needs.
type packer struct {
	*feedlog.Writer
	// open says that an item has begun, and items counts the finished ones.
	open  bool
	items uint64
	// item is the header of the open item, as far as it is known.
	item feedlog.Item
	// committed is the time of the last transaction that has begun, and sent that of the last message, both by the
	// upstream's clock.
	committed, sent time.Time
	// walEnds date the items that have waited on the upstream.
	walEnds feedback.WALEnds
	// opaque takes the place of the fields below for another plugin than pgoutput.
	opaque opaqueFraming

	// types are the Type messages since the last Relation.
	types [][]byte
	// pending are the definitions that have come since the last other message.
	pending []definition
	// learned are the definitions that the upstream counts on and the writer lacks, until a change needs them. They
	// came with items that the log already had, or a streamed transaction has put older ones in their place.
	learned map[protocol.RelationID][][]byte
}

// definition is a table's Type messages and then its Relation message.
type definition struct {
	table    protocol.RelationID
	messages [][]byte
}

func newPacker(writer *feedlog.Writer) *packer {
	return &packer{Writer: writer, learned: map[protocol.RelationID][][]byte{}}
}

// learn takes in a Type or Relation message of an item that the log already has.
func (p *packer) learn(out protocol.Output, data []byte) {
	p.types = append(p.types, bytes.Clone(data))
	if out.Kind == protocol.OutRelation {
		p.learned[out.Relation], p.types = p.types, nil
	}
}

func (p *packer) relearn(d definition) { p.learned[d.table] = d.messages }

func (p *packer) add(m protocol.XLogData) error {
	if m.Continued {
		return p.addData(0, m)
	}
	if p.opaque.dialect != nil {
		return p.addOpaque(m)
	}
	out, err := protocol.ParseOutput(m.Data)
	if err != nil {
		return unusable("%v at %s", err, m.Start)
	}
	if out.Kind == protocol.OutStreamAbort {
		return nil
	}
	if out.Kind.TwoPhase() {
		return p.addTwoPhase(m)
	}
	if begins := out.Position != 0; begins == p.open || begins && out.Position < p.End() {
		return unusable("a %q message out of order, at %s", byte(out.Kind), m.Start)
	}
	if !p.open {
		p.date(out.Position)
	}
	p.open, p.sent = true, m.Time
	p.describe(out, m)
	switch out.Kind {
	case protocol.OutType:
		p.types = append(p.types, bytes.Clone(m.Data))
		return nil
	case protocol.OutRelation:
		p.pending = append(p.pending, definition{table: out.Relation, messages: append(p.types, bytes.Clone(m.Data))})
		p.types = nil
		return nil
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		err = p.define(out.Relation)
	case protocol.OutTruncate:
		err = p.define(protocol.TruncatedRelations(m.Data)...)
	default:
		err = p.define()
	}
	if err != nil {
		return err
	}
	return p.addData(len(m.Data)+m.Missing, m)
}

// addData adds a message of that size, or a piece of one, and finishes the item if that ends with it.
func (p *packer) addData(size int, m protocol.XLogData) (err error) {
	if m.Continued || m.Missing > 0 {
		err = p.AddPiece(m.Start, size, m.Data)
	} else {
		err = p.Add(m.Start, m.Data)
	}
	if err != nil || p.item.End == 0 || m.Missing > 0 {
		return err
	}
	p.open, p.items = false, p.items+1
	return p.Finish(p.item)
}

// date has what comes next count as received when the upstream was first seen past a position. Call it between items.
func (p *packer) date(pos protocol.LSN) {
	if len(p.walEnds) > 0 {
		p.Stamp(p.walEnds.Passed(pos))
	}
}

// describe adds to the open item's header what a message tells.
func (p *packer) describe(out protocol.Output, m protocol.XLogData) {
	switch {
	case out.Kind == protocol.OutBegin:
		p.item = feedlog.Item{Kind: feedlog.ItemTransaction, Position: out.Position, FirstLSN: m.Start, Empty: true}
		p.item.XID, p.item.Committed = protocol.ParseBegin(m.Data)
		p.committed = p.item.Committed
	case out.Position != 0:
		p.item = feedlog.Item{Kind: feedlog.ItemMessage, Position: out.Position, FirstLSN: out.Position}
	case out.Kind == protocol.OutOrigin:
		// A walsender gives the first LSN to this message, and none to the Begin before it.
		p.item.Replicated, p.item.Origin, p.item.FirstLSN = true, protocol.ParseOrigin(m.Data), m.Start
		p.item.Empty = false
	case out.Kind != protocol.OutCommit:
		p.item.Empty = false
	}
	p.item.End = out.End
}

// define adds the pending definitions, and the others that a change to those tables needs. They go in the
// order of the tables, which is how PostgreSQL sends them to a connection that has none of them.
func (p *packer) define(tables ...protocol.RelationID) error {
	for _, table := range tables {
		upTo := 1 + slices.IndexFunc(p.pending, func(d definition) bool { return d.table == table })
		if err := p.addPending(upTo); err != nil {
			return err
		}
		if messages := p.learned[table]; messages != nil {
			if err := p.Define(table, messages); err != nil {
				return err
			}
			delete(p.learned, table)
		}
		if !p.Defined(table) {
			return unusable("a change to relation %d without its definition", table)
		}
		if err := p.Use(table); err != nil {
			return err
		}
	}
	return p.addPending(len(p.pending))
}

// addPending adds the first n pending definitions.
func (p *packer) addPending(n int) error {
	for _, d := range p.pending[:n] {
		if err := p.Define(d.table, d.messages); err != nil {
			return err
		}
		delete(p.learned, d.table)
	}
	p.pending = p.pending[n:]
	return nil
}

// unusable fails the feed, since the upstream would send the same again.
func unusable(format string, args ...any) error {
	return protocol.Errorf(protocol.InternalError, "the relay cannot use what the upstream sent: "+format, args...)
}
