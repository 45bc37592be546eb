package spool

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Damage is a stretch of a log that cannot be read: the positions [From, To).
type Damage struct {
	// Feed is zero for the WAL log.
	Feed     feedback.FeedID
	From, To protocol.LSN
	Cause    string

	// past is the first key after the damaged tables, or nil if keys are merely missing.
	past []byte
}

const (
	missingCause = "it is not in any file"
	lostHint     = "Promote a mirror. Or start a relay of another --name on an empty data directory, and keep the upstream slots until consumers have caught up."
)

func damaged(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.DataCorrupted, "the spool is damaged: "+format, args...)
}

// unreadable tells damage from errors that say nothing of the data, such as a lack of descriptors.
func unreadable(err error) bool {
	return pebble.IsCorruptionError(err) || protocol.CodeOf(err) == protocol.DataCorrupted || errors.Is(err, syscall.EIO) || errors.Is(err, fs.ErrNotExist)
}

func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return line
}

// span is the positions [from, to).
type span struct{ from, to protocol.LSN }

var everything = span{to: protocol.MaxLSN}

// health is what is known of one log's damage.
type health struct {
	// alarm gets a value when there is a new suspicion. All logs share it.
	alarm chan<- struct{}

	mu sync.Mutex
	// suspected covers all that a read has failed on since the last inspection.
	suspected span
	found     []Damage
}

func (h *health) suspect(s span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.suspected.to != 0 {
		s = span{min(s.from, h.suspected.from), max(s.to, h.suspected.to)}
	}
	h.suspected = s
	raise(h.alarm)
}

func raise(alarm chan<- struct{}) {
	select {
	case alarm <- struct{}{}:
	default:
	}
}

// observe takes note of a read's error, and returns it.
func (h *health) observe(pos protocol.LSN, err error) error {
	if Damaged(err) {
		h.suspect(span{pos, pos + 1})
	}
	return err
}

// doubts returns what is suspected or was found damaged, and forgets the suspicion.
func (h *health) doubts() (spans []span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		spans = append(spans, span{d.From, d.To})
	}
	if h.suspected.to != 0 {
		spans, h.suspected = append(spans, h.suspected), span{}
	}
	return spans
}

// record replaces what was known of a stretch.
func (h *health) record(inspected span, found []Damage) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = append(slices.DeleteFunc(h.found, func(d Damage) bool { return d.From < inspected.to && inspected.from < d.To }), found...)
	slices.SortFunc(h.found, func(a, b Damage) int { return cmp.Compare(a.From, b.From) })
}

// within returns the damage to a log that now has those positions.
func (h *health) within(s span) []Damage {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = slices.DeleteFunc(h.found, func(d Damage) bool { return d.To <= s.from || d.From >= s.to })
	return slices.Clone(h.found)
}

// keyRange is a table's first and last key.
type keyRange struct{ first, last []byte }

// tables reads no table. They come by last key. A closed database has none.
func (db *database) tables() (all []keyRange) {
	// SSTables would fail if a file is missing. A version stays valid only while an iterator has it.
	_ = db.whileOpen(func() error {
		for {
			version := db.DebugCurrentVersion()
			pin, err := db.NewIter(nil)
			if err != nil {
				return err
			}
			if db.DebugCurrentVersion() != version {
				_ = pin.Close() // It has read nothing.
				continue
			}
			for _, level := range version.Levels {
				for table := range level.All() {
					all = append(all, keyRange{table.Smallest().UserKey, table.Largest().UserKey})
				}
			}
			return pin.Close()
		}
	})
	slices.SortFunc(all, func(a, b keyRange) int { return bytes.Compare(a.last, b.last) })
	return all
}

// tableStart returns the first key of the last table that begins before key, or nil.
func (db *database) tableStart(key []byte) (start []byte) {
	for _, table := range db.tables() {
		if bytes.Compare(table.first, key) < 0 && bytes.Compare(table.first, start) > 0 {
			start = table.first
		}
	}
	return start
}

func successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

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
			stop, err, in.skipped = past, nil, Damage{Cause: cmp.Or(in.skipped.Cause, strings.TrimPrefix(err.Error(), damaged("").Message)), past: past}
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

// copyKeys copies [lower, upper) into a table. isLast saves it the step past the last key, which may lead into damage.
func (db *database) copyKeys(to *table, lower, upper []byte, isLast func(*pebble.Iterator) bool) error {
	return db.scan(lower, upper, func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid; valid = iter.Next() {
			if err := to.writer.Set(iter.Key(), iter.Value()); err != nil || isLast(iter) {
				return err
			}
		}
		return nil
	})
}

// wholeTablesFrom returns the first key of the tables that hold any from key on. A damaged table can only be removed whole.
func (db *database) wholeTablesFrom(key []byte) []byte {
	first := key
	for _, table := range db.tables() {
		if bytes.Compare(table.last, key) >= 0 && bytes.Compare(table.first, first) < 0 {
			first = table.first
		}
	}
	return first
}
