package control

import (
	"context"
	"errors"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// shapeForecast says in which items a table's shape differs from before, as the slot's stream has found or will find.
// The gate knows the shapes in the applied items. Of the pending ones, the forecast must read all up to the last that
// it is asked about.
type shapeForecast struct {
	*reading
	// pending has each table's last shape in the pending items that have been read.
	pending map[protocol.RelationID]protocol.Shape
	// unread is where the pending items begin that have been passed over, or zero.
	unread protocol.LSN
}

func (r *reading) forecast() *shapeForecast {
	return &shapeForecast{reading: r, pending: map[protocol.RelationID]protocol.Shape{}}
}

// find is the scanner's Find.
func (f *shapeForecast) find(
	ctx context.Context, scanner *queue.Scanner, fits func(queue.Head) bool,
) (_ queue.Head, found bool, _ error) {
	return scanner.Find(ctx, func(h queue.Head) bool {
		wanted := fits(h)
		if !wanted && f.unread == 0 && h.Position >= f.applied {
			f.unread = h.Position
		}
		return wanted
	})
}

// summarize is the scanner's Summarize, with the counts of protocol.OpSchema.
func (f *shapeForecast) summarize(
	ctx context.Context, scanner *queue.Scanner, head queue.Head, skip feedback.Skip,
) (queue.Summary, error) {
	if f.unread != 0 && !head.Plugin.Opaque() {
		if err := f.catchUp(ctx, head.Position); err != nil {
			return queue.Summary{}, err
		}
	}
	summary, err := scanner.Summarize(ctx, skip)
	if err != nil {
		return summary, err
	}
	reshaped := feedback.Reshaped(summary.Shapes, func(table protocol.RelationID) (protocol.Shape, bool) {
		return f.before(head, table)
	})
	f.learn(head, summary)
	return withReshaped(summary, reshaped), nil
}

// before returns the shape that a table has for the consumer before an item, which is the next one to be learned.
func (f *shapeForecast) before(head queue.Head, table protocol.RelationID) (_ protocol.Shape, known bool) {
	if shape, seen := f.pending[table]; seen {
		return shape, true
	}
	return f.gate.Shapes.Before(head.Position, table)
}

// catchUp reads the pending items before a position that have been passed over.
func (f *shapeForecast) catchUp(ctx context.Context, until protocol.LSN) error {
	scanner := f.scan(f.unread, until)
	f.unread = 0
	for {
		head, found, err := scanner.Next(ctx)
		if !found {
			return err
		}
		switch summary, err := scanner.Summarize(ctx, f.skipOf(head)); {
		case err == nil:
			f.learn(head, summary)
		case !errors.Is(err, queue.ErrMoved):
			return err
		}
	}
}

// learn notes the shapes in an item, if the consumer is yet to get them.
func (f *shapeForecast) learn(head queue.Head, summary queue.Summary) {
	if head.Position < f.applied {
		return
	}
	// A skipped change leaves the shape from before, although the gate may have its shape from an earlier stream.
	for _, s := range summary.Shapes {
		if shape, known := f.before(head, s.Relation); known {
			f.pending[s.Relation] = shape
		}
	}
	for _, s := range summary.LeftShapes {
		f.pending[s.Relation] = s.Shape
	}
}

// withReshaped adds counts of protocol.OpSchema to a summary. No skip of some rows takes those away.
func withReshaped(summary queue.Summary, reshaped feedback.Tally) queue.Summary {
	if len(reshaped) > 0 {
		summary.Reshaped, summary.Left = reshaped, slices.Concat(summary.Left, reshaped)
	}
	return summary
}
