package feedback

import "github.com/walrelay/walrelay/protocol"

// walRetention is the state of the WAL log, which has the positions [Start, End).
type walRetention struct {
	SegmentSize protocol.SegmentSize
	Start, End  protocol.LSN
	// Needed is the oldest position that a consumer needs.
	Needed protocol.LSN
	// Kept stays wherever the log starts, and does not count in Size.
	Kept Spans
	// Expired is the position before which everything is older than spool.retain.
	Expired protocol.LSN
	// Size and MaxSize are bytes on disk.
	Size, MaxSize uint64
}

// walTrim says what to do with the WAL log.
type walTrim struct {
	// Start is where the log should begin: a segment boundary, no lower than now.
	Start protocol.LSN
	// Full says that the log is over its limit and only a consumer stands in the way.
	Full bool
}

// Plan decides how far to trim. It keeps whole segments, since clients start at a segment's first byte, and it always
// keeps the segment with the last byte. Over the size limit it gives up as much of spool.retain as it must, but never
// what is needed.
func (r walRetention) Plan() walTrim {
	if r.End <= r.Start {
		return walTrim{Start: r.Start}
	}
	last := r.SegmentSize.Floor(r.End - 1)
	allowed := last
	if r.Needed != 0 {
		allowed = min(last, r.SegmentSize.Floor(r.Needed))
	}
	wanted := r.SegmentSize.Floor(r.Expired)
	if r.Needed != 0 {
		// A restarted standby asks for the segment in which its last, unfinished record began.
		wanted = min(wanted, r.SegmentSize.Floor(r.Needed-min(r.Needed, protocol.LSN(r.SegmentSize))))
	}
	over := r.Size > r.MaxSize
	if over {
		excess := float64(r.Size-r.MaxSize) / float64(r.Size)
		wanted = max(wanted, r.SegmentSize.Next(r.freeing(excess)))
	}
	start := min(wanted, allowed)
	// A start within what is kept would free nothing more than one at its beginning, which leaves the log whole.
	if kept, found := r.Kept.Next(start - min(start, 1)); found {
		start = min(start, kept.From)
	}
	return walTrim{
		Start: max(r.Start, start),
		Full:  over && allowed < min(wanted, last),
	}
}

// freeing returns where the log must begin to be rid of a fraction of what counts in Size.
func (r walRetention) freeing(fraction float64) protocol.LSN {
	counted, length := r.Kept.Gaps(Span{From: r.Start, To: r.End}), protocol.LSN(0)
	for _, span := range counted {
		length += span.To - span.From
	}
	rest := protocol.LSN(fraction * float64(length))
	for _, span := range counted {
		if rest <= span.To-span.From {
			return span.From + rest
		}
		rest -= span.To - span.From
	}
	return r.End
}
