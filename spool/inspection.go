package spool

import (
	"bytes"
	"cmp"
	"context"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

// inspection follows a log's keys, and notes each place where one does not continue the one before.
type inspection struct {
	// next is where the next key should begin. The inspection ends once that is past until.
	next, until protocol.LSN
	found       []Damage
	// skipped is set between a read that failed and the next key that can be read.
	skipped Damage
	// progress may be nil.
	progress func(protocol.LSN)
}

// last returns the damage that was found last, if any.
func (in *inspection) last() (d Damage) {
	if len(in.found) > 0 {
		d = in.found[len(in.found)-1]
	}
	return d
}

// resume notes that the log goes on at pos, and not where it should.
func (in *inspection) resume(pos protocol.LSN) {
	if last := len(in.found) - 1; last >= 0 && in.found[last].To >= in.next {
		in.next, in.skipped.Cause, in.found = in.found[last].From, in.found[last].Cause, in.found[:last]
	}
	in.found = append(in.found, Damage{From: in.next, To: pos, Cause: cmp.Or(in.skipped.Cause, missingCause), past: in.skipped.past})
	in.next, in.skipped = pos, Damage{}
}

// burstSize is how much an inspection reads with one iterator.
const burstSize = 8 << 20

// walk visits [lower, upper), which should reach to end. After a read that fails it goes on behind that table.
func (in *inspection) walk(ctx context.Context, db *database, lower, upper []byte, end protocol.LSN, visit func(*pebble.Iterator) error) error {
	for tables := db.tables(); in.next < in.until && bytes.Compare(lower, upper) < 0; {
		// An iterator opens tables before it comes to them, so each gets keys that lie in the same ones.
		stop, past := boundaries(tables, lower, upper)
		err := db.scan(lower, stop, func(iter *pebble.Iterator) error {
			read := 0
			for iter.First(); iter.Valid(); iter.Next() {
				if err := visit(iter); err != nil {
					return err
				}
				lower = successor(iter.Key())
				if read += len(iter.Key()) + len(iter.Value()); read >= burstSize || in.next >= in.until {
					stop = lower
					break
				}
			}
			return nil
		})
		if unreadable(err) {
			stop, err, in.skipped = past, nil, Damage{Cause: cmp.Or(in.skipped.Cause, causeOf(err)), past: past}
		}
		if lower, err = stop, cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		if in.progress != nil {
			in.progress(in.next)
		}
	}
	if in.next < min(end, in.until) {
		in.resume(end)
	}
	return nil
}

// boundaries returns the next key after lower at which a table begins or ends, and the one
// at which a table that reaches across lower ends. The former is no later than upper.
func boundaries(tables []keyRange, lower, upper []byte) (stop, past []byte) {
	stop = upper
	for _, table := range tables {
		edge := table.first
		if bytes.Compare(table.last, lower) < 0 {
			continue
		} else if bytes.Compare(table.first, lower) <= 0 {
			if edge = successor(table.last); past == nil {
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
