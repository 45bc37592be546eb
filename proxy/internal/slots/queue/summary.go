package queue

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
)

// Summary sums up an item.
type Summary struct {
	// All counts the changes that the consumer wants, and Left counts those of them that a skip does not cover.
	All, Left feedback.Tally
	// Shapes has the definitions that the changes in All are under, in order. LeftShapes has those for Left.
	Shapes, LeftShapes []feedback.TableShape
	// Reshaped is for whoever knows the shapes before the item. It counts the tables that have others.
	Reshaped feedback.Tally
}

// Summarize reads the item that Head has found, and counts its changes. It never holds a long message whole.
func (r *Reader) Summarize(ctx context.Context, skip feedback.Skip, keepAlive KeepAlive) (Summary, error) {
	var (
		all, left          counter
		shapes, leftShapes shapeList
	)
	walk := changeWalk{reader: r, keepAlive: keepAlive}
	anySkipped := !skip.Empty()
	err := walk.run(ctx, skip, func(c *Change, t *table) error {
		if c.Unwanted {
			return nil
		}
		all.add(c, t)
		shapes.add(c, t, &t.inAll, r.source)
		if anySkipped && !c.Skipped {
			left.add(c, t)
			leftShapes.add(c, t, &t.inLeft, r.source)
		}
		return nil
	})
	if !anySkipped {
		left, leftShapes = all, shapes
	}
	return Summary{All: all.tally, Left: left.tally, Shapes: shapes.list, LeftShapes: leftShapes.list}, err
}

// counter builds a tally, in the order in which its counts first occur.
type counter struct {
	tally feedback.Tally
	// index finds a count's place in the tally by the count with zero Rows. It is nil until there are two counts.
	index map[feedback.Count]int
	// last is the place of the count that was added to last.
	last int
}

func (c *counter) add(change *Change, t *table) {
	if len(c.tally) > 0 {
		last := &c.tally[c.last]
		if last.Relation == change.Relation && last.Op == change.Op && last.Table == t.name {
			last.Rows++
			return
		}
	}
	c.last = c.place(feedback.Count{Relation: change.Relation, Table: t.name, Op: change.Op})
	c.tally[c.last].Rows++
}

// place returns where the tally has the count for a key, which has zero Rows. It adds that count if it is new.
func (c *counter) place(key feedback.Count) int {
	if len(c.tally) == 0 {
		c.tally = append(c.tally, key)
		return 0
	}
	if c.index == nil {
		first := c.tally[0]
		first.Rows = 0
		c.index = map[feedback.Count]int{first: 0}
	}
	place, found := c.index[key]
	if !found {
		place = len(c.tally)
		c.index[key], c.tally = place, append(c.tally, key)
	}
	return place
}
