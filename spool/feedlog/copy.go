package feedlog

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// CopyTo appends to another log the items that lie at or after that log's end, with their definitions and the times at
// which they were received. If ctx ends, it returns the cause, and the other log keeps the items that were finished.
func (l *Log) CopyTo(ctx context.Context, other *Log) (err error) {
	c := copier{from: l, view: l.View(), writer: other.Writer(), since: map[protocol.RelationID]protocol.LSN{}}
	defer func() { err = errors.Join(err, c.writer.Close()) }()
	c.reader, err = l.Reader(c.writer.End())
	if err != nil {
		return err
	}
	for {
		item, found, err := c.reader.find(ctx, c.view, func(item Item) bool { return item.Position >= c.writer.End() })
		if !found {
			return err
		}
		if err := c.copyItem(ctx, item); err != nil {
			return err
		}
	}
}

// copier copies items from one log to another, entry by entry. It neither numbers nor leaves out any change.
type copier struct {
	from   *Log
	view   *View
	reader *Reader
	writer *Writer
	// since has, for each table, the Since of the definition that the writer was last given.
	since map[protocol.RelationID]protocol.LSN
}

func (c *copier) copyItem(ctx context.Context, item Item) error {
	c.writer.Stamp(item.Received)
	for ctx.Err() == nil {
		entry, found, err := c.reader.Next(c.view)
		switch {
		case err != nil:
			return err
		case !found:
			return damage.ErrMissing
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
	return context.Cause(ctx)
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
