package spool

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

// FirstItem returns the position of the first item at or after pos that has changes, or MaxLSN.
func (l *FeedLog) FirstItem(pos protocol.LSN) (first protocol.LSN, err error) {
	first = protocol.MaxLSN
	err = l.eachEntry(pos, func(item Beginning, _ Entry, m protocol.Output) (bool, error) {
		if m.Position != 0 && (m.Kind != protocol.OutBegin || len(item.Second.Data) == 0 || item.Second.Data[0] != byte(protocol.OutCommit)) {
			first = m.Position
		}
		return first == protocol.MaxLSN, nil
	})
	return first, err
}

// CopyTo appends the items from another log's end on to that, with the times at which they were received.
func (l *FeedLog) CopyTo(other *FeedLog) error {
	w := other.Writer()
	var end protocol.LSN
	missing := 0
	err := l.eachEntry(w.End(), func(item Beginning, entry Entry, m protocol.Output) (bool, error) {
		if m.Position != 0 {
			w.Stamp(item.Received)
		}
		if entry.Size != 0 {
			end, missing = m.End, entry.Size
		}
		w.add(entry)
		if missing -= len(entry.Data); missing > 0 || end == 0 {
			return true, w.err
		}
		return true, w.Finish(end)
	})
	return errors.Join(err, w.Close())
}

// eachEntry visits the entries of the items from pos on, for as long as visit says. The
// message is zero for a further piece of one, and the beginning's data is valid only with the first entry.
func (l *FeedLog) eachEntry(pos protocol.LSN, visit func(Beginning, Entry, protocol.Output) (more bool, err error)) error {
	view := l.View()
	reader, err := l.Reader(pos)
	var (
		item         Beginning
		open, wanted bool
		end          protocol.LSN
		missing      int
	)
	for more := true; more && err == nil; {
		if !open {
			if item, open, err = reader.Peek(view); !open {
				break
			}
		}
		var (
			entry Entry
			m     protocol.Output
		)
		if entry, more, err = reader.Next(view); more && entry.Size != 0 {
			m, err = protocol.ParseOutput(entry.Data)
			end, missing, wanted = m.End, entry.Size, m.Position >= pos || m.Position == 0 && wanted
		}
		missing -= len(entry.Data)
		if open = missing > 0 || end == 0; more && wanted && err == nil {
			more, err = visit(item, entry, m)
		}
	}
	return err
}
