package lives

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pglogrepl"

	"github.com/walrelay/walrelay/protocol"
)

// message is a pgoutput message as it is compared.
type message struct {
	start, serverEnd protocol.LSN
	data             string
	// definitions are the Type and Relation messages that were in force for a change's tables.
	definitions string
}

func (m message) String() string {
	text := fmt.Sprintf("%s %s %.100q (%d bytes)", m.start, m.serverEnd, m.data, len(m.data))
	if m.definitions != "" {
		text += fmt.Sprintf(" under %q", m.definitions)
	}
	return text
}

// item is a whole transaction, or a logical message outside one. It has no Type or Relation messages.
type item struct {
	position protocol.LSN
	messages []message
	// streamed says that the item came in blocks, and was put together.
	streamed bool
}

// transcript is what a client has received, over any number of connections.
type transcript struct {
	// direct says that the client is connected to the publisher, and has not asked for streaming.
	direct bool
	items  []item
	// definitions has every Type and Relation message, also those of transactions that never ended.
	definitions map[message]bool
	// reached is the position before which the client has all items.
	reached protocol.LSN
	// failure is the error that ended the stream for good, or nil.
	failure *finalError
}

// streamedMessage is a message of a block, with its subtransaction taken out of it.
type streamedMessage struct {
	protocol.XLogData
	subtransaction protocol.XID
}

// assembler adds the messages of one connection to a transcript. It treats blocks as a subscriber does.
type assembler struct {
	*transcript
	types     map[uint32]string
	relations map[protocol.RelationID]string
	open      *item
	// block is the transaction whose block is open, or zero.
	block   protocol.XID
	streams map[protocol.XID][]streamedMessage
}

func newAssembler(into *transcript) *assembler {
	if into.definitions == nil {
		into.definitions = map[message]bool{}
	}
	return &assembler{
		transcript: into, types: map[uint32]string{}, relations: map[protocol.RelationID]string{},
		streams: map[protocol.XID][]streamedMessage{},
	}
}

// add takes the next message, which it does not keep.
func (a *assembler) add(m protocol.XLogData) error {
	kind := protocol.OutputKind(m.Data[0])
	if a.direct && kind == protocol.OutStreamAbort {
		return nil // PostgreSQL 18 sends stray ones, which the relay leaves out.
	}
	if protocol.IsStreamControl(m.Data) {
		return a.control(m)
	}
	var subtransaction protocol.XID
	if a.block != 0 && kind != protocol.OutOrigin {
		subtransaction, m.Data = protocol.CutStreamedXID(bytes.Clone(m.Data))
	}
	if kind == protocol.OutRelation || kind == protocol.OutType {
		a.definitions[message{start: m.Start, serverEnd: m.ServerEnd, data: string(m.Data)}] = true
	}
	if a.block == 0 {
		return a.addWhole(m)
	}
	m.Data = bytes.Clone(m.Data)
	a.streams[a.block] = append(a.streams[a.block], streamedMessage{XLogData: m, subtransaction: subtransaction})
	return nil
}

func (a *assembler) addWhole(m protocol.XLogData) error {
	output, err := protocol.ParseOutput(m.Data)
	if err != nil {
		return err
	}
	var tables []protocol.RelationID
	switch output.Kind {
	case protocol.OutType, protocol.OutRelation:
		return a.define(m.Data)
	case protocol.OutTruncate:
		tables = protocol.TruncatedRelations(m.Data)
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		tables = []protocol.RelationID{output.Relation}
	default:
	}
	next := message{start: m.Start, serverEnd: m.ServerEnd, data: string(m.Data)}
	for _, t := range tables {
		next.definitions += a.relations[t]
	}
	if begins := output.Position != 0; begins == (a.open != nil) {
		return fmt.Errorf("a message is out of place: %s", next)
	} else if begins {
		a.open = &item{position: output.Position}
	}
	a.open.messages = append(a.open.messages, next)
	if output.End != 0 {
		a.items, a.open, a.reached = append(a.items, *a.open), nil, max(a.reached, output.End)
	}
	return nil
}

func (a *assembler) define(data []byte) error {
	parsed, err := pglogrepl.Parse(data)
	switch m := parsed.(type) {
	case *pglogrepl.TypeMessage:
		a.types[m.DataType] = string(data)
	case *pglogrepl.RelationMessage:
		var types string
		for _, column := range m.Columns {
			types += a.types[column.DataType]
		}
		a.relations[protocol.RelationID(m.RelationID)] = types + string(data)
	}
	return err
}

func (a *assembler) control(m protocol.XLogData) error {
	c, err := protocol.ParseStreamControl(m.Data)
	if err != nil {
		return err
	}
	received, known := a.streams[c.XID]
	switch {
	case c.Kind == protocol.OutStreamStop:
		a.block = 0
	case c.Kind == protocol.OutStreamStart && c.First != known:
		a.block, a.streams[c.XID] = c.XID, received
	case !known || c.Kind == protocol.OutStreamStart:
		return fmt.Errorf("a message is out of place: %q", m.Data)
	case c.Kind == protocol.OutStreamCommit:
		delete(a.streams, c.XID)
		return a.commit(c, m, received)
	case c.SubXID == c.XID:
		delete(a.streams, c.XID)
	default:
		if i := slices.IndexFunc(received, func(s streamedMessage) bool { return s.subtransaction == c.SubXID }); i >= 0 {
			a.streams[c.XID] = received[:i]
		}
	}
	return nil
}

// commit adds a streamed transaction as it would have come whole. From 15 on a whole one does not come if it is empty.
func (a *assembler) commit(c protocol.StreamControl, last protocol.XLogData, received []streamedMessage) error {
	var first protocol.XLogData
	first.Data, last.Data = c.Whole()
	received = slices.Concat([]streamedMessage{{XLogData: first}}, received, []streamedMessage{{XLogData: last}})
	for _, m := range received {
		if err := a.addWhole(m.XLogData); err != nil {
			return err
		}
	}
	added := &a.items[len(a.items)-1]
	added.streamed = true
	// A whole transaction's Begin has the LSN of its first change.
	added.messages[0].start, added.messages[0].serverEnd = added.messages[1].start, added.messages[1].serverEnd
	if len(added.messages) == 2 {
		a.items = a.items[:len(a.items)-1]
	}
	return nil
}

// difference returns the first thing in which a relayed transcript departs from the direct one, or nil. The direct
// one must have been read to the end of all that the relayed one has seen a part of.
//
// Type and Relation messages may come at other places and more often, as docs/logical.md says. But each change must
// be under the same ones, and the direct slot must have got each of them at some time.
func difference(direct, relayed *transcript) error {
	want := direct.items
	if relayed.failure == nil {
		want = slices.DeleteFunc(slices.Clone(want), func(i item) bool { return i.position >= relayed.reached })
	}
	for n := range max(len(want), len(relayed.items)) {
		switch {
		case n == len(want) || n < len(relayed.items) && relayed.items[n].position < want[n].position:
			return fmt.Errorf("only the relayed slot has the item at %s%s", relayed.items[n].position, relayed.items[n].from(0))
		case n == len(relayed.items) || want[n].position < relayed.items[n].position:
			return fmt.Errorf("only the direct slot has the item at %s%s", want[n].position, want[n].from(0))
		case !slices.Equal(want[n].messages, relayed.items[n].messages):
			return want[n].difference(relayed.items[n])
		}
	}
	if relayed.failure != nil && (direct.failure == nil || direct.failure.code != relayed.failure.code) {
		return errors.New("the relayed stream failed as the direct one did not")
	}
	for definition := range relayed.definitions {
		if !direct.definitions[definition] && direct.failure == nil {
			return fmt.Errorf("only the relayed slot has the definition %s", definition)
		}
	}
	return nil
}

func (i item) difference(relayed item) error {
	n := 0
	for n < min(len(i.messages), len(relayed.messages))-1 && i.messages[n] == relayed.messages[n] {
		n++
	}
	return fmt.Errorf("the item at %s differs from its message %d on\n  direct:%s\n  relayed (streamed: %t):%s",
		i.position, n, i.from(n), relayed.streamed, relayed.from(n))
}

// from lists a few of an item's messages.
func (i item) from(n int) (text string) {
	for _, m := range i.messages[n:min(n+4, len(i.messages))] {
		text += "\n    " + m.String()
	}
	return text
}
