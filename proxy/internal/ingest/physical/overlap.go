package physical

import (
	"bytes"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/wal"
)

const overlapSize = 8 << 10

// overlap is the spool's end, which is fetched again and compared. That catches what no
// history file shows: a primary that was restored from a copy, and has written other
// WAL at the same positions of the same timeline.
type overlap struct {
	// What is still to arrive is [from, end): data, and after it zeros.
	from, end protocol.LSN
	data      []byte
}

// readOverlap returns the spool's last bytes, not counting the zeros that fill a
// segment after a switch. It stays within the segment of the spool's end, which is all
// that the upstream slot is sure to hold, unless it may be wide.
func readOverlap(view *wal.View, wide bool) (overlap, error) {
	size, end := view.SegmentSize(), view.End()
	limit := size.Floor(end)
	if wide && limit > view.Cached() &&
		upstream.TimelineFor(view.History(), size, limit-1) == upstream.TimelineFor(view.History(), size, end) {
		limit = size.Floor(limit - 1)
	}
	o := overlap{from: end, end: end}
	for o.from > limit && len(o.data) < overlapSize {
		from := max(limit, o.from-min(o.from, 8*overlapSize))
		data, err := readRange(view, from, o.from)
		if damage.Is(err) {
			break // The upstream would fill up while the relay waited for what it may never get back.
		} else if err != nil {
			return overlap{}, err
		}
		o.from, o.data = from, bytes.TrimRight(append(data, o.data...), "\x00")
	}
	o.skip(max(0, len(o.data)-overlapSize))
	return o, nil
}

func readRange(view *wal.View, from, to protocol.LSN) (all []byte, err error) {
	for buf := make([]byte, protocol.MaxWALPayload); uint64(len(all)) < to.Since(from); {
		data, err := view.Read(from+protocol.LSN(len(all)), buf)
		if err != nil {
			return nil, err
		}
		all = append(all, data...)
	}
	return all[:to-from], nil
}

func (o *overlap) done() bool { return o.from == o.end }

func (o *overlap) skip(n int) { o.from, o.data = o.from+protocol.LSN(n), o.data[min(n, len(o.data)):] }

// consume takes the overlap off the front of a message, and reports whether it matched.
func (o *overlap) consume(m *protocol.XLogData) bool {
	n := int(min(uint64(len(m.Data)), o.end.Since(o.from)))
	known := min(n, len(o.data))
	same := bytes.Equal(m.Data[:known], o.data[:known]) && len(bytes.TrimRight(m.Data[known:n], "\x00")) == 0
	o.skip(n)
	m.Start, m.Data = m.Start+protocol.LSN(n), m.Data[n:]
	return same
}
