package wal

import (
	"bytes"
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// View is the WAL log at one moment: the durable bytes [Start, End) of one history.
// It is immutable and pins no files. Apart from Started and Changed, its methods
// need a log that has begun.
type View struct {
	log    *Log
	layout *layout
	cold   cold
	// start and remnants are the layout's, with what the archive adds to them.
	start    protocol.LSN
	remnants feedback.Spans
	end      protocol.LSN
	tail     tail
	changed  chan struct{}
}

// Started reports whether the log has begun.
func (v *View) Started() bool { return v.layout.History != nil }

// Changed returns a channel that is closed once there is a newer view.
func (v *View) Changed() <-chan struct{} { return v.changed }

// SystemID returns the system identifier of the cluster that the WAL belongs to.
func (v *View) SystemID() protocol.SystemID { return v.layout.SystemID }

// SegmentSize returns the cluster's wal_segment_size.
func (v *View) SegmentSize() protocol.SegmentSize { return v.layout.SegmentSize }

// History returns the history that the log follows. Its newest timelines may begin
// past End.
func (v *View) History() protocol.History { return v.layout.History }

// Timeline returns the timeline at End.
func (v *View) Timeline() protocol.TimelineID { return v.layout.History.At(v.end) }

// Start returns the first position, which is a segment boundary.
func (v *View) Start() protocol.LSN { return v.start }

// Cached returns the segment boundary from which the spool has all of the log. Without an archive that is Start.
func (v *View) Cached() protocol.LSN { return v.layout.Start }

// End returns the durable position.
func (v *View) End() protocol.LSN { return v.end }

// Recent returns WAL from pos on if it is still in shared memory, else nil. The
// result ends where a message may end, stays valid, and must not be changed.
func (v *View) Recent(pos protocol.LSN) []byte {
	if pos < v.Cached() {
		return nil // A remnant ends earlier than what is in memory.
	}
	return v.tail.read(pos, v.end)
}

// readCached is Read for a position that the spool has.
func (v *View) readCached(pos protocol.LSN, buf []byte) ([]byte, error) {
	b, branchEnd := v.layout.branchAt(pos)
	limit := min(branchEnd, v.stretchAt(pos).To)
	out := buf[:0]
	// Narrow bounds keep Pebble out of other tables, which takes time and may fail.
	lower, upper := b.bound(b.earliest(pos)), b.bound(min(limit, pos+protocol.LSN(len(buf))))
	err := v.log.db.Scan(lower, upper, func(iter *pebble.Iterator) error {
		next := pos
		for valid := b.seek(iter, pos); valid; valid = iter.Next() {
			c, err := decodeChunk(iter.Key(), iter.Value())
			if err != nil {
				return err
			}
			if c.start > next || c.end() <= next {
				break
			}
			data := c.data[next-c.start : min(c.end(), limit)-c.start]
			if len(out)+len(data) > len(buf) {
				break
			}
			out, next = append(out, data...), next+protocol.LSN(len(data))
			// Stop while the next chunk is sure to fit, rather than decompress it twice.
			if len(out) >= protocol.MaxWALPayload && len(buf)-len(out) < protocol.MaxWALPayload {
				break
			}
		}
		return nil
	})
	if err == nil && len(out) == 0 {
		err = damage.ErrMissing
	}
	if err != nil {
		return nil, err
	}
	return out, nil
}

// seek moves to the chunk that should contain pos. It tries a seek forwards first: a stream usually stands at the start
// of a chunk, and a seek backwards costs more.
func (b branch) seek(iter *pebble.Iterator, pos protocol.LSN) bool {
	start := b.bound(pos)
	found := iter.SeekGE(start)
	if found && bytes.HasPrefix(iter.Key(), start) {
		return true
	}
	if iter.Error() != nil {
		return false
	}
	return iter.SeekLT(start)
}

// ReceivedAt returns when the byte at pos arrived, for Start <= pos < End.
func (v *View) ReceivedAt(pos protocol.LSN) (time.Time, error) {
	if !v.HasCached(pos) && v.cold.spans.Has(pos) {
		return v.coldReceivedAt(pos)
	}
	b, _ := v.layout.branchAt(pos)
	end, received, err := v.lastChunk(b, b.earliest(pos), pos+1)
	if err == nil && end <= pos {
		err = damage.ErrMissing
	}
	if err != nil {
		return time.Time{}, fmt.Errorf("read WAL at %s: %w", pos, v.log.health.Observe(pos, err))
	}
	return received, nil
}

// lastChunk returns the end and the time of receipt of the branch's last chunk that starts in [from, before). If there
// is no such chunk, end is the beginning of the branch.
func (v *View) lastChunk(b branch, from, before protocol.LSN) (end protocol.LSN, received time.Time, err error) {
	end = b.From
	err = v.log.db.Scan(b.bound(from), b.bound(before), func(iter *pebble.Iterator) error {
		if !iter.Last() {
			return nil
		}
		c, err := decodeChunk(iter.Key(), iter.Value())
		end, received = c.end(), c.received
		return err
	})
	return end, received, err
}

// findEnd derives the durable position of a log that was just opened. After damage, that position can lie before the
// log's start.
func (v *View) findEnd() (protocol.LSN, error) {
	last, _ := v.layout.branchAt(protocol.MaxLSN)
	end, _, err := v.lastChunk(last, last.From, protocol.MaxLSN)
	if damage.Unreadable(err) {
		end, err = v.endBeforeDamage(last)
		v.log.health.Suspect(store.Span{From: end - 1, To: end})
	}
	if err == nil && end < v.Cached() && !v.log.db.Suspect {
		err = store.Damagef("it should hold WAL from %s on, but ends at %s", v.Start(), end).WithHint(store.LostHint)
	}
	return end, err
}
