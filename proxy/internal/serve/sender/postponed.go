package sender

import (
	"bytes"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// postponed has the parts of an item on a shared feed that wait for a change which the consumer gets. PostgreSQL sends
// a transaction's beginning with its first published change, under that change's LSN, and a definition likewise.
type postponed struct {
	// beginning has the Begin message, and any Origin message. first is the LSN of the last of those.
	beginning [][]byte
	first     protocol.LSN
	// fresh are the definitions since the last change. owed has those that came with changes which were left out.
	fresh []feedlog.Definition
	owed  map[protocol.RelationID]feedlog.Definition
}

// addSifted is add for an item that has changes for other consumers. lateBeginning says that its beginning waits too.
func (w *itemWriter) addSifted(part *queue.Part, reader *queue.Reader, lateBeginning bool) error {
	p := &w.postponed
	switch {
	case part.Kind == queue.PartContinuation:
	case part.Kind == queue.PartDefinition:
		if part.Definition.Sent {
			delete(w.defined, part.Definition.Table)
		}
		if !part.Omitted {
			p.fresh = append(p.fresh, *part.Definition)
		}
		return nil
	case part.Omitted:
		p.owe()
	case len(part.Changes) > 0:
		w.sendBeginning(part.LSN)
		if err := w.sendDefinitions(part, reader); err != nil {
			return err
		}
	case lateBeginning && reader.InItem():
		p.beginning, p.first = append(p.beginning, bytes.Clone(part.Data)), part.LSN
		return nil
	default: // All of its changes may have been skipped.
		w.sendBeginning(p.first)
	}
	return w.addPlain(part, reader)
}

// owe keeps the fresh definitions for later changes to their tables.
func (p *postponed) owe() {
	for _, d := range p.fresh {
		p.owed[d.Table] = d
	}
	p.fresh = p.fresh[:0]
}

func (p *postponed) reset() {
	p.beginning, p.fresh = p.beginning[:0], p.fresh[:0]
	clear(p.owed)
}

// sendBeginning sends the beginning if that waits. A walsender gives an LSN only to the last of its messages,
// and to none if it meant to add an origin that it could not name.
func (w *itemWriter) sendBeginning(lsn protocol.LSN) {
	p := &w.postponed
	for i, data := range p.beginning {
		if i == len(p.beginning)-1 && p.first != 0 {
			w.write(lsn, len(data), data)
		} else {
			w.write(0, len(data), data)
		}
	}
	p.beginning = p.beginning[:0]
}

// sendDefinitions sends those that a change needs. A row may come with that of the partition which it is from.
func (w *itemWriter) sendDefinitions(part *queue.Part, reader *queue.Reader) error {
	p := &w.postponed
	if !part.ChangesRow() {
		p.owe()
	}
	for _, change := range part.Changes {
		d, owed := p.owed[change.Relation]
		if !owed || change.Unwanted || change.Skipped {
			continue
		}
		delete(p.owed, d.Table)
		if !slices.ContainsFunc(p.fresh, func(newer feedlog.Definition) bool { return newer.Table == d.Table }) {
			p.fresh = append(p.fresh, d)
		}
	}
	for i := range p.fresh {
		if err := w.define(&p.fresh[i], reader); err != nil {
			return err
		}
	}
	p.fresh = p.fresh[:0]
	return nil
}
