package walrec

import (
	"io"

	"github.com/walrelay/walrelay/protocol"
)

// extentWindow is how much of a segment's file is read at a time.
const extentWindow = 256 << 10

// Extent returns the end of the WAL in a segment's file: the end of its last sound record, or that of the
// segment if it is full or switched. It is zero for a file that was only recycled under that name, or cannot
// be read. It looks at no record's contents, so it suits every supported version.
func Extent(file io.ReaderAt, name protocol.WALFile) protocol.LSN {
	var header [longPageHeader]byte
	if _, err := file.ReadAt(header[:], 0); err != nil {
		return 0
	}
	layout := Layout{
		SystemID:    protocol.SystemID(le.Uint64(header[24:])),
		SegmentSize: protocol.SegmentSize(le.Uint32(header[32:])), PageSize: protocol.LSN(le.Uint32(header[36:])),
	}
	start, valid := name.Start(layout.SegmentSize)
	if !valid || !layout.SegmentSize.Valid() || layout.PageSize < 1<<10 || protocol.LSN(le.Uint64(header[8:])) != start {
		return 0
	}
	end, window, full := layout.SegmentSize.Next(start), make([]byte, extentWindow), false
	r := NewReader(layout, func(pos protocol.LSN) ([]byte, error) {
		full = pos >= end
		n, _ := file.ReadAt(window, int64(pos-start)) // What cannot be read is not there.
		if n == 0 || full {
			return nil, ErrEnd
		}
		return window[:n], nil
	}, start)
	if le.Uint16(header[2:])&pageContinues != 0 {
		// The segment begins with the rest of a record, whose checksum cannot be tested.
		r.end = (layout.advance(start+longPageHeader, int(le.Uint32(header[16:]))) + 7) &^ 7
		last := min(r.end, end) - 1
		if _, err := r.checkPage(last - last%layout.PageSize); err != nil {
			return 0
		}
	}
	for r.end < end {
		_, pos, err := r.assemble()
		switch {
		case full:
			return end
		case err != nil || checksum(r.record) != le.Uint32(r.record[crcAt:]):
			return r.end
		case r.record[17] == xlogManager && r.record[16]&0xF0 == xlogSwitch:
			return end
		}
		r.end = (pos + 7) &^ 7
	}
	return end
}
