package store

import (
	"bytes"
	"cmp"
	"context"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// Inspection follows a log's keys, and notes each place where one does not continue the one before.
type Inspection struct {
	// Next is where the next key should begin. The inspection ends once that is past until.
	Next, Until protocol.LSN
	Found       []damage.Range
	// Skipped is set between a read that failed and the next key that can be read.
	Skipped damage.Range
	// Progress may be nil.
	Progress func(protocol.LSN)
}

// Last returns the damage that was found last, if any.
func (in *Inspection) Last() (d damage.Range) {
	if len(in.Found) > 0 {
		d = in.Found[len(in.Found)-1]
	}
	return d
}

// Resume notes that the log goes on at pos, and not where it should.
func (in *Inspection) Resume(pos protocol.LSN) {
	if last := len(in.Found) - 1; last >= 0 && in.Found[last].To >= in.Next {
		in.Next, in.Skipped.Cause, in.Found = in.Found[last].From, in.Found[last].Cause, in.Found[:last]
	}
	in.Found = append(in.Found, damage.Range{From: in.Next, To: pos, Cause: cmp.Or(in.Skipped.Cause, MissingCause), NextKey: in.Skipped.NextKey})
	in.Next, in.Skipped = pos, damage.Range{}
}

// burstSize is how much an inspection reads with one iterator.
const burstSize = 8 << 20

// Walk visits [lower, upper), which should reach to end. After a read that fails it goes on behind that table.
func (in *Inspection) Walk(ctx context.Context, db *Database, lower, upper []byte, end protocol.LSN, visit func(*pebble.Iterator) error) error {
	for tables := db.Tables(); in.Next < in.Until && bytes.Compare(lower, upper) < 0; {
		// An iterator opens tables before it comes to them, so each gets keys that lie in the same ones.
		stop, past := boundaries(tables, lower, upper)
		err := db.Scan(lower, stop, func(iter *pebble.Iterator) error {
			read := 0
			for iter.First(); iter.Valid(); iter.Next() {
				if err := visit(iter); err != nil {
					return err
				}
				lower = Successor(iter.Key())
				if read += len(iter.Key()) + len(iter.Value()); read >= burstSize || in.Next >= in.Until {
					stop = lower
					break
				}
			}
			return nil
		})
		if damage.Unreadable(err) {
			stop, err, in.Skipped = past, nil, damage.Range{Cause: cmp.Or(in.Skipped.Cause, CauseOf(err)), NextKey: past}
		}
		if lower, err = stop, cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		if in.Progress != nil {
			in.Progress(in.Next)
		}
	}
	if in.Next < min(end, in.Until) {
		in.Resume(end)
	}
	return nil
}

// boundaries returns the next key after lower at which a table begins or ends, and the one
// at which a table that reaches across lower ends. The former is no later than upper.
func boundaries(tables []keyRange, lower, upper []byte) (stop, past []byte) {
	stop = upper
	for _, table := range tables {
		edge := table.First
		if bytes.Compare(table.Last, lower) < 0 {
			continue
		} else if bytes.Compare(table.First, lower) <= 0 {
			if edge = Successor(table.Last); past == nil {
				past = edge
			}
		}
		if bytes.Compare(edge, stop) < 0 {
			stop = edge
		}
	}
	if past == nil {
		past = stop
	}
	return stop, past
}
