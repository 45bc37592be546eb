package protocol

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// LSN is a byte position in the write-ahead log. Zero means "no position".
type LSN uint64

// MaxLSN is past every real position.
const MaxLSN LSN = math.MaxUint64

// ParseLSN reads PostgreSQL's notation, such as 16/B374D848.
func ParseLSN(s string) (LSN, error) {
	before, after, _ := strings.Cut(s, "/")
	high, errHigh := strconv.ParseUint(before, 16, 32)
	low, errLow := strconv.ParseUint(after, 16, 32)
	if errHigh != nil || errLow != nil {
		return 0, fmt.Errorf("invalid LSN %q", s)
	}
	return LSN(high<<32 | low), nil
}

func (l LSN) String() string { return fmt.Sprintf("%X/%X", uint32(l>>32), uint32(l)) }

// Text returns the position as a server of that major version writes it. From 19 on the lower half has eight digits.
func (l LSN) Text(major int) string {
	if major < 19 {
		return l.String()
	}
	return fmt.Sprintf("%X/%08X", uint32(l>>32), uint32(l))
}

// MarshalText writes PostgreSQL's notation.
func (l LSN) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText reads PostgreSQL's notation.
func (l *LSN) UnmarshalText(text []byte) (err error) {
	*l, err = ParseLSN(string(text))
	return err
}

// Since returns how many bytes l is past earlier, or zero if it is not past it.
func (l LSN) Since(earlier LSN) uint64 { return uint64(l - min(l, earlier)) }

// SystemID identifies a cluster and every physical copy of it.
type SystemID uint64

// SegmentSize is the size of a WAL file: a power of two from 1 MiB to 1 GiB.
type SegmentSize uint32

// Valid reports whether PostgreSQL allows the size.
func (s SegmentSize) Valid() bool { return s >= 1<<20 && s <= 1<<30 && s&(s-1) == 0 }

// Floor returns the start of the segment that contains the byte at l.
func (s SegmentSize) Floor(l LSN) LSN { return l &^ LSN(s-1) }

// Next returns the start of the segment after the one that contains the byte at l.
func (s SegmentSize) Next(l LSN) LSN { return s.Floor(l) + LSN(s) }

// FileName returns PostgreSQL's name for the segment that contains the byte at l.
func (s SegmentSize) FileName(timeline TimelineID, l LSN) string {
	return fmt.Sprintf("%08X%08X%08X", uint32(timeline), uint32(l>>32), uint32(l)/uint32(s))
}

const (
	// MaxWALPayload is the most WAL that PostgreSQL puts into one XLogData message.
	MaxWALPayload = 128 << 10

	// largestWALPage is the largest WAL page that PostgreSQL can be built with, so a
	// multiple of it is a page boundary on every server.
	largestWALPage = 64 << 10
)

// PageCeiling returns the first position from pos on that is a page boundary on every server.
func PageCeiling(pos LSN) LSN { return (pos + largestWALPage - 1) &^ (largestWALPage - 1) }

// CutWAL returns how many of the n bytes at start belong in the next XLogData
// message. A cut falls on a page boundary: after a cut in mid-page, a standby can
// leave its last record received but not replayed until more WAL arrives.
func CutWAL(start LSN, n int) int {
	if n <= MaxWALPayload {
		return n
	}
	return MaxWALPayload - int(start%largestWALPage)
}
