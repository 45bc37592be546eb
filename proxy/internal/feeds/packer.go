package feeds

import (
	"bytes"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// packer turns one connection's messages into items that stand alone. The upstream
// defines a table once for a connection; the packer does so again in each transaction.
type packer struct {
	*spool.FeedWriter
	// open says that an item has begun, and items counts the finished ones.
	open  bool
	items uint64
	// committed is the time of the last transaction that has begun, and sent that of the last message, both by the upstream's clock.
	committed, sent time.Time

	definitions map[protocol.RelationID]*definition
	// types are the Type messages since the last Relation.
	types [][]byte
}

// definition is a table's Type messages and then its Relation message.
type definition struct {
	messages [][]byte
	// item is the number of the last item that has it.
	item uint64
}

func newPacker(writer *spool.FeedWriter) *packer {
	return &packer{FeedWriter: writer, definitions: map[protocol.RelationID]*definition{}}
}

func (p *packer) add(m protocol.XLogData) error {
	out, err := protocol.ParseOutput(m.Data)
	if err != nil {
		return unusable("%v at %s", err, m.Start)
	}
	if out.Kind == protocol.OutStreamAbort {
		return nil
	}
	if begins := out.Position != 0; begins == p.open || begins && out.Position < p.End() {
		return unusable("a %q message out of order, at %s", byte(out.Kind), m.Start)
	}
	switch p.open, p.sent = true, m.Time; out.Kind {
	case protocol.OutBegin:
		_, p.committed = protocol.ParseBegin(m.Data)
	case protocol.OutType:
		p.types = append(p.types, bytes.Clone(m.Data))
	case protocol.OutRelation:
		p.definitions[out.Relation] = &definition{messages: append(p.types, bytes.Clone(m.Data)), item: p.items}
		p.types = nil
	case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
		err = p.define(out.Relation)
	case protocol.OutTruncate:
		err = p.define(protocol.TruncatedRelations(m.Data)...)
	default:
	}
	if err != nil {
		return err
	}
	if err := p.Add(m.Start, m.Data); err != nil || out.End == 0 {
		return err
	}
	p.open, p.items = false, p.items+1
	return p.Finish(out.End)
}

func (p *packer) define(tables ...protocol.RelationID) error {
	for _, id := range tables {
		d := p.definitions[id]
		if d == nil {
			return unusable("a change to relation %d without its definition", id)
		}
		if d.item == p.items {
			continue
		}
		d.item = p.items
		for _, message := range d.messages {
			if err := p.Add(0, message); err != nil {
				return err
			}
		}
	}
	return nil
}

// unusable fails the feed, since the upstream would send the same again.
func unusable(format string, args ...any) error {
	return protocol.Errorf(protocol.InternalError, "the relay cannot use what the upstream sent: "+format, args...)
}
