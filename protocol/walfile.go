package protocol

import (
	"regexp"
	"strconv"
)

// WALFileKind is a kind of file in a WAL archive.
type WALFileKind int

// The kinds of files. Recovery asks only for the first two.
const (
	SegmentFile WALFileKind = iota
	HistoryFile
	// OtherFile is a backup history file, or a segment that a promotion renamed to .partial.
	OtherFile
)

// WALFile is the name of a file in a WAL archive, taken apart.
type WALFile struct {
	Kind     WALFileKind
	Timeline TimelineID
	// high is the upper half of a segment's LSNs, and number is the segment's place among those with the same upper half.
	high, number uint32
}

var walFileName = regexp.MustCompile(
	`^([0-9A-F]{8})(?:\.history|([0-9A-F]{8})([0-9A-F]{8})(\.partial|\.[0-9A-F]{8}\.backup)?)$`)

// ParseWALFile takes apart the name of a file that PostgreSQL archives or asks restore_command for.
func ParseWALFile(name string) (WALFile, error) {
	match := walFileName.FindStringSubmatch(name)
	if match == nil {
		return WALFile{}, Errorf(InvalidName, "%q is not the name of a WAL segment or a timeline history file", name).
			WithHint("In restore_command, give %%f and then %%p.")
	}
	field := func(i int) uint32 {
		n, _ := strconv.ParseUint(match[i], 16, 32) // A field that the name lacks is zero.
		return uint32(n)
	}
	file := WALFile{Timeline: TimelineID(field(1)), high: field(2), number: field(3)}
	switch {
	case match[2] == "":
		file.Kind = HistoryFile
	case match[4] != "":
		file.Kind = OtherFile
	}
	return file, nil
}

// Start returns a segment's first position. valid is false if no segment of that size can have the name.
func (f WALFile) Start(size SegmentSize) (start LSN, valid bool) {
	low := uint64(f.number) * uint64(size)
	return LSN(uint64(f.high)<<32 | low), low < 1<<32
}

// SegmentFill returns how many bytes of a timeline's segment at start are known from this
// history's WAL up to end. It is zero if the timeline has written nothing there.
//
// The segment that contains a fork exists under both timelines: under the older one up to the
// fork, and under the newer one with the older one's bytes before it.
func (h History) SegmentFill(id TimelineID, start LSN, size SegmentSize, end LSN) uint64 {
	timeline, next, found := h.Find(id)
	fill := min(min(end, next.Begin).Since(start), uint64(size))
	if !found || start+LSN(fill) <= timeline.Begin {
		return 0
	}
	return fill
}
