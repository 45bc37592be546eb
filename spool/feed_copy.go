package spool

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

// FirstItem returns the position of the first item at or after pos that has changes, or MaxLSN.
func (l *FeedLog) FirstItem(pos protocol.LSN) (protocol.LSN, error) {
	view := l.View()
	reader, err := l.Reader(pos)
	if err != nil {
		return protocol.MaxLSN, err
	}
	for ; ; reader.Skip() {
		item, found, err := reader.Peek(view)
		if !found {
			return protocol.MaxLSN, err
		}
		if item.Position >= pos && !item.Empty {
			return item.Position, nil
		}
	}
}

// CopyTo appends the items from another log's end on to that, with their definitions and the times at which they were received.
func (l *FeedLog) CopyTo(other *FeedLog) (err error) {
	c := copier{from: l, view: l.View(), writer: other.Writer(), since: map[protocol.RelationID]protocol.LSN{}}
	defer func() { err = errors.Join(err, c.writer.Close()) }()
	if c.reader, err = l.Reader(c.writer.End()); err != nil {
		return err
	}
	for {
		item, found, err := c.reader.Peek(c.view)
		if !found {
			return err
		}
		if item.Position < c.writer.End() {
			c.reader.Skip()
		} else if err := c.copyItem(item); err != nil {
			return err
		}
	}
}

// copier copies items from one log to another.
type copier struct {
	from   *FeedLog
	view   *FeedView
	reader *FeedReader
	writer *FeedWriter
	// since has the Since of each table's definition that the writer was last given.
	since map[protocol.RelationID]protocol.LSN
}

func (c *copier) copyItem(item Item) error {
	c.writer.Stamp(item.Received)
	for {
		entry, found, err := c.reader.Next(c.view)
		switch {
		case err != nil:
			return err
		case !found:
			return ErrMissing
		case entry.Definition == nil:
			c.writer.add(entry)
		default:
			if err := c.copyDefinition(*entry.Definition); err != nil {
				return err
			}
		}
		if entry.End != 0 {
			return c.writer.Finish(item)
		}
	}
}

func (c *copier) copyDefinition(d Definition) error {
	if !d.Sent && c.since[d.Table] == d.Since {
		return c.writer.Use(d.Table)
	}
	messages, err := c.from.Definition(d)
	if err != nil {
		return err
	}
	c.since[d.Table] = d.Since
	return c.writer.Define(d.Table, messages)
}
