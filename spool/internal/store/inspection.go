package store

import (
	"bytes"
	"cmp"
	"context"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// Inspection follows a log's keys in order, and notes damage wherever a key does not continue the one before.
type Inspection struct {
	// Next is the position at which the next key should begin. The inspection ends once Next reaches Until.
	Next, Until protocol.LSN
	// Found is the damage so far, ordered by position.
	Found []damage.Range
	// Skipped has the cause and the NextKey of a read that failed, until the next key that can be read.
	Skipped damage.Range
	// Progress, unless it is nil, is told from time to time how far the inspection has got.
	Progress func(protocol.LSN)
}

// Last returns the damage that was found last, if any.
func (in *Inspection) Last() (d damage.Range) {
	if len(in.Found) > 0 {
		d = in.Found[len(in.Found)-1]
	}
	return d
}

// Resume notes that the log goes on at pos and not at Next, so that [Next, pos) is damaged. It joins that range to the
// damage before it if the two touch.
func (in *Inspection) Resume(pos protocol.LSN) {
	if last := len(in.Found) - 1; last >= 0 && in.Found[last].To >= in.Next {
		in.Next, in.Skipped.Cause, in.Found = in.Found[last].From, in.Found[last].Cause, in.Found[:last]
	}
	cause := cmp.Or(in.Skipped.Cause, MissingCause)
	in.Found = append(in.Found, damage.Range{From: in.Next, To: pos, Cause: cause, NextKey: in.Skipped.NextKey})
	in.Next, in.Skipped = pos, damage.Range{}
}

// burstSize is how many bytes an inspection reads with one iterator.
const burstSize = 8 << 20

// Walk calls visit for each key in [lower, upper), and visit must advance Next. The keys should cover the log up to the
// position end; what they fall short of it is damage. After a read that fails, Walk goes on behind the table that
// failed.
func (in *Inspection) Walk(
	ctx context.Context, db *Database, lower, upper []byte, end protocol.LSN, visit func(*pebble.Iterator) error,
) error {
	for tables := db.Tables(); in.Next < in.Until && bytes.Compare(lower, upper) < 0; {
		// An iterator opens tables before it comes to them, so each iterator gets a range that spans no table's edge.
		stop, past := boundaries(tables, lower, upper)
		err := db.Scan(lower, stop, func(iter *pebble.Iterator) error {
			read := 0
			for iter.First(); iter.Valid(); iter.Next() {
				if err := visit(iter); err != nil {
					return err
				}
				lower = Successor(iter.Key())
				read += len(iter.Key()) + len(iter.Value())
				if read >= burstSize || in.Next >= in.Until {
					stop = lower
					break
				}
			}
			return nil
		})
		if damage.Unreadable(err) {
			in.Skipped = damage.Range{Cause: cmp.Or(in.Skipped.Cause, CauseOf(err)), NextKey: past}
			stop, err = past, nil
		}
		lower, err = stop, cmp.Or(err, ctx.Err())
		if err != nil {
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

// boundaries returns two keys after lower. stop is the next one at which a table begins or ends, and is no later than
// upper. past is the end of a table that contains lower, or else equals stop.
func boundaries(tables []TableRange, lower, upper []byte) (stop, past []byte) {
	stop = upper
	for _, table := range tables {
		edge := table.First
		if bytes.Compare(table.Last, lower) < 0 {
			continue
		} else if bytes.Compare(table.First, lower) <= 0 {
			edge = Successor(table.Last)
			if past == nil {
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
