package feedback

import "github.com/walrelay/walrelay/protocol"

// Fetch is a recovering server's request for a WAL segment. PostgreSQL takes a file that is missing, or that ends in
// zeros, for the end of the WAL, and promotes. So the relay must give neither answer for WAL that it merely lacks.
type Fetch struct {
	Timeline protocol.TimelineID
	Segment  protocol.LSN
	// Local is the end of the WAL in the server's own copy of the segment, or zero if it has none.
	// PostgreSQL asks for a segment before it looks there, and puts the answer in that copy's place.
	Local protocol.LSN

	// The spool has the WAL of History in [Start, End).
	History     protocol.History
	SegmentSize protocol.SegmentSize
	Start, End  protocol.LSN
}

// Reach says what follows the part of a segment that the spool, or the server itself, has.
type Reach string

const (
	// ReachesOn means that the segment is whole, or that recovery looks for it under another timeline next.
	ReachesOn Reach = "on"
	// ReachesGap means that WAL was written there, and lies before the spool's start.
	ReachesGap Reach = "gap"
	// ReachesFork means that the timeline ends, and a newer one goes on.
	ReachesFork Reach = "fork"
	// ReachesEnd means that the spool ends. That is the end of the WAL only if the upstream has no more.
	ReachesEnd Reach = "end"
)

// Plan returns how many bytes of the segment to serve, and what follows them. With zero bytes the file is to count as
// missing.
func (f Fetch) Plan() (fill uint64, reach Reach) {
	segmentEnd := f.SegmentSize.Next(f.Segment)
	written := f.History.SegmentFill(f.Timeline, f.Segment, f.SegmentSize, f.End)
	if f.Segment >= f.Start && f.Segment+protocol.LSN(written) >= f.Local {
		fill = written
	}
	has := max(f.Segment+protocol.LSN(fill), f.Local)
	timeline, next, known := f.History.Find(f.Timeline)
	switch {
	case has >= segmentEnd:
		return fill, ReachesOn
	case !known && f.Timeline > f.History.Tip(): // The relay may have yet to follow it.
		return fill, ReachesEnd
	case !known, segmentEnd <= timeline.Begin:
		return fill, ReachesOn
	case has < f.Segment+protocol.LSN(written):
		return fill, ReachesGap
	case has >= next.Begin:
		return fill, ReachesFork
	}
	return fill, ReachesEnd
}
