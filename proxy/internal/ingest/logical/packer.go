package logical

import (
	"bytes"
	"errors"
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

	// sifter is nil unless the feed is shared, and this is its own stream. A mirror's copy has the grants already.
	sifter *sifter
	// grants has those of the writer's definitions. forAll says that the open item has a change without any.
	grants map[protocol.RelationID]protocol.Grants
	forAll bool

	// types are the messages of a definition that have come before its Relation.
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
	return &packer{
		Writer: writer, learned: map[protocol.RelationID][][]byte{}, grants: map[protocol.RelationID]protocol.Grants{},
	}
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
	if protocol.IsGrants(m.Data) {
		p.types = append(p.types, bytes.Clone(m.Data))
		return nil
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
		if err := p.sifter.clear(out.Position + 1); err != nil {
			return err
		}
		p.date(out.Position)
		p.forAll = false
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
		err = p.define(out.Kind, m.Start, out.Relation)
	case protocol.OutTruncate:
		err = p.define(out.Kind, m.Start, protocol.TruncatedRelations(m.Data)...)
	case protocol.OutMessage:
		err = errors.Join(p.sifter.hear(m), p.define(out.Kind, m.Start))
	default:
		err = p.define(out.Kind, m.Start)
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

// reach records that there is no further item before a position. Call it between items.
func (p *packer) reach(pos protocol.LSN) error {
	if err := p.sifter.clear(pos); err != nil {
		return err
	}
	p.date(pos - 1)
	return p.Advance(pos)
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
		// Only a transaction with an origin begins without an LSN. No Origin message follows if the origin was created
		// after its first change.
		p.item.Replicated = m.Start == 0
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

// define adds the pending definitions, and the others that a message of that kind and LSN needs for its tables. They
// go in the order of the tables, which is how PostgreSQL sends them to a connection that has none of them.
func (p *packer) define(kind protocol.OutputKind, at protocol.LSN, tables ...protocol.RelationID) error {
	for _, table := range tables {
		upTo := 1 + slices.IndexFunc(p.pending, func(d definition) bool { return d.table == table })
		if err := p.addPending(upTo, at); err != nil {
			return err
		}
		if messages := p.learned[table]; messages != nil {
			if err := p.addDefinition(definition{table: table, messages: messages}, at); err != nil {
				return err
			}
		}
		if !p.Defined(table) {
			return unusable("a change to relation %d without its definition", table)
		}
		if err := p.Use(table); err != nil {
			return err
		}
		p.address(kind, table)
	}
	if kind == protocol.OutMessage && p.item.Kind == feedlog.ItemTransaction {
		p.item.HasMessage, p.item.Addressed = true, !p.forAll
	}
	return p.addPending(len(p.pending), at)
}

// address adds to the open item's header who gets a change of that kind to a table.
func (p *packer) address(kind protocol.OutputKind, table protocol.RelationID) {
	grants := p.grants[table]
	p.forAll = p.forAll || grants == nil
	p.item.Addressed = !p.forAll
	for seat, actions := range grants {
		if actions&kind.Action() != 0 {
			p.item.Audience.Add(protocol.Seat(seat))
		}
	}
}

// addPending adds the first n pending definitions, for a message at an LSN.
func (p *packer) addPending(n int, at protocol.LSN) error {
	for _, d := range p.pending[:n] {
		if err := p.addDefinition(d, at); err != nil {
			return err
		}
	}
	p.pending = p.pending[n:]
	return nil
}

func (p *packer) addDefinition(d definition, at protocol.LSN) error {
	messages, err := p.sifter.address(d, at)
	if err != nil {
		return err
	}
	delete(p.learned, d.table)
	delete(p.grants, d.table)
	if protocol.IsGrants(messages[0]) {
		_, p.grants[d.table] = protocol.ParseGrants(messages[0])
	}
	return p.Define(d.table, messages)
}

// unusable fails the feed, since the upstream would send the same again.
func unusable(format string, args ...any) error {
	return protocol.Errorf(protocol.InternalError, "the relay cannot use what the upstream sent: "+format, args...)
}
