// Package walrec reads the records of PostgreSQL's WAL, as versions 14 to 19 write them on a little-endian
// machine. It knows only as much of their contents as a salvage and a shared feed need.
//
// A Reader returns a record only if its checksum fits and it points back to the one before. No
// input makes it panic: a field that a record is too short for reads as zero.
package walrec

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/walrelay/walrelay/protocol"
)

const (
	headerLen = 24
	crcAt     = 20
	maxLen    = 1 << 30

	shortPageHeader, longPageHeader = 24, 40
	// A page's flags say that it begins with the rest of a record, or that a crash kept that from being written.
	pageContinues, pageOverwrites = 0x01, 0x08
	// A page whose magic number is above PostgreSQL 18's has the second flag in another bit.
	magic18, pageOverwritesAfter18 = 0xD118, 0x04
)

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	// ErrEnd says that there is no further whole record.
	ErrEnd = errors.New("the WAL ends")
)

// Source returns some of the WAL from a position on, or ErrEnd. The result is valid until the next call.
type Source func(pos protocol.LSN) ([]byte, error)

// Layout says how a cluster's WAL is divided into segments and pages.
type Layout struct {
	SystemID    protocol.SystemID
	SegmentSize protocol.SegmentSize
	PageSize    protocol.LSN
	// Before15 says that the WAL is PostgreSQL 14's, which marks a compressed page image otherwise.
	Before15 bool
}

func (l Layout) headerLen(page protocol.LSN) protocol.LSN {
	if l.SegmentSize.Floor(page) == page {
		return longPageHeader
	}
	return shortPageHeader
}

// advance returns the position of the byte that lies n bytes of records after the one at pos.
func (l Layout) advance(pos protocol.LSN, n int) protocol.LSN {
	for rest := protocol.LSN(n); ; {
		room := l.PageSize - pos%l.PageSize
		if rest < room {
			return pos + rest
		}
		rest, pos = rest-room, pos+room+l.headerLen(pos+room)
	}
}

// Reader reads WAL records in order. It is not safe for concurrent use.
type Reader struct {
	layout Layout
	source Source
	// end is where the last record ended. last is where it started, or zero before the first record.
	end, last protocol.LSN
	// window has the WAL from windowAt on.
	window   []byte
	windowAt protocol.LSN
	record   []byte
}

// NewReader returns a reader whose first record begins at start.
func NewReader(layout Layout, source Source, start protocol.LSN) *Reader {
	return &Reader{layout: layout, source: source, end: start}
}

// Reached returns the end of the last record.
func (r *Reader) Reached() protocol.LSN { return r.end }

// Next returns the next record, which is valid until the next call. After ErrEnd it may be called again.
func (r *Reader) Next() (Record, error) {
	start, pos, err := r.assemble()
	if err != nil {
		r.window = nil // The source may have reused the window's memory.
		return Record{}, err
	}
	raw := r.record
	previous := protocol.LSN(le.Uint64(raw[8:]))
	if r.last != 0 && previous != r.last || checksum(raw) != le.Uint32(raw[crcAt:]) {
		return Record{}, fmt.Errorf("the record at %s is damaged, or of another history", start)
	}
	record := Record{
		Start: start, End: (pos + 7) &^ 7, XID: protocol.XID(le.Uint32(raw[4:])),
		info: raw[16] & 0xF0, manager: raw[17], raw: raw, layout: r.layout,
	}
	if valid := record.split(); !valid {
		return Record{}, fmt.Errorf("the record at %s is malformed", start)
	}
	if record.is(xlogManager, xlogSwitch) {
		record.End = r.layout.SegmentSize.Next(record.End - 1)
	}
	r.end, r.last = record.End, start
	return record, nil
}

func checksum(record []byte) uint32 {
	return crc32.Update(crc32.Checksum(record[headerLen:], castagnoli), castagnoli, record[:crcAt])
}

// assemble collects the next record's bytes from their pages.
func (r *Reader) assemble() (start, pos protocol.LSN, err error) {
	pos, r.record = r.end, r.record[:0]
	for length := 4; len(r.record) < length; {
		if pos%r.layout.PageSize == 0 {
			flags, err := r.checkPage(pos)
			if err != nil {
				return 0, 0, err
			}
			if flags&pageOverwrites != 0 {
				r.record, length = r.record[:0], 4
			} else if continues := flags&pageContinues != 0; continues != (len(r.record) > 0) {
				return 0, 0, fmt.Errorf("the page at %s does not continue the one before", pos)
			}
			pos += r.layout.headerLen(pos)
		}
		if len(r.record) == 0 {
			start = pos
		}
		n := min(length-len(r.record), int(r.layout.PageSize-pos%r.layout.PageSize))
		if r.record, err = r.append(r.record, pos, n); err != nil {
			return 0, 0, err
		}
		pos += protocol.LSN(n)
		if len(r.record) == 4 { // Records are aligned, so the length is never split.
			length = int(le.Uint32(r.record))
			if length == 0 {
				return 0, 0, ErrEnd
			} else if length < headerLen || length > maxLen {
				return 0, 0, fmt.Errorf("the record at %s has an invalid length", start)
			}
		}
	}
	return start, pos, nil
}

// checkPage checks the header of the page at pos, and returns its flags as PostgreSQL 18 would have them.
func (r *Reader) checkPage(pos protocol.LSN) (flags uint16, err error) {
	var buf [longPageHeader]byte
	header, err := r.append(buf[:0], pos, int(r.layout.headerLen(pos)))
	switch {
	case err != nil:
		return 0, err
	case protocol.LSN(le.Uint64(header[8:])) != pos: // The page is unwritten, or left from a recycled segment.
		return 0, ErrEnd
	case len(header) == longPageHeader && protocol.SystemID(le.Uint64(header[24:])) != r.layout.SystemID:
		return 0, fmt.Errorf("the segment at %s is of another cluster", pos)
	}
	flags = le.Uint16(header[2:])
	if le.Uint16(header) > magic18 && flags&pageOverwritesAfter18 != 0 {
		flags |= pageOverwrites
	}
	return flags, nil
}

// append appends the n bytes of WAL at pos to dst.
func (r *Reader) append(dst []byte, pos protocol.LSN, n int) ([]byte, error) {
	for n > 0 {
		if pos < r.windowAt || pos >= r.windowAt+protocol.LSN(len(r.window)) {
			data, err := r.source(pos)
			if err != nil {
				return dst, err
			}
			r.window, r.windowAt = data, pos
		}
		part := r.window[pos-r.windowAt:]
		part = part[:min(n, len(part))]
		dst, pos, n = append(dst, part...), pos+protocol.LSN(len(part)), n-len(part)
	}
	return dst, nil
}
