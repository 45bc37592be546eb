package salvage

import (
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// controlFileSize is the size of global/pg_control.
const controlFileSize = 8192

// These fields of the control file are at the same offsets in every version.
const (
	systemIDAt, controlVersionAt, checkpointAt, redoAt, timelineAt = 0, 8, 32, 40, 48
)

// controlLayout has the offsets of the control file's other fields, on a 64-bit machine.
type controlLayout struct {
	// version is the file's pg_control_version.
	version uint32
	// checkpointTime is followed by seconds since 1970, and limits by the five values of walrec.LimitNames.
	checkpointTime, minRecovery, walLevel, limits, pageSize, segmentSize int
	// decoding is the checkpoint's flag for logical decoding. It is zero if the version has none.
	decoding int
	// checksum covers all that is before it.
	checksum int
}

// controlLayouts has the layout of each major version.
var controlLayouts = map[int]controlLayout{
	16: {
		version: 1300, checkpointTime: 104, minRecovery: 136, walLevel: 172, limits: 180, pageSize: 224, segmentSize: 228,
		checksum: 288,
	},
	17: {
		version: 1700, checkpointTime: 104, minRecovery: 136, walLevel: 172, limits: 180, pageSize: 224, segmentSize: 228,
		checksum: 288,
	},
	18: {
		version: 1800, checkpointTime: 104, minRecovery: 136, walLevel: 172, limits: 180, pageSize: 224, segmentSize: 228,
		checksum: 292,
	},
	19: {
		version: 1905, checkpointTime: 112, minRecovery: 144, walLevel: 180, limits: 188, pageSize: 236, segmentSize: 240,
		decoding: 64, checksum: 308,
	},
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// parseControl fills in the backup from its control file. That is not left to pg_controldata, which does not show
// whether PostgreSQL 19 had logical decoding enabled.
func (b *backup) parseControl(content []byte) error {
	const logicalLevel = 2
	layout := controlLayouts[b.major]
	u32 := func(at int) uint32 { return binary.LittleEndian.Uint32(content[at:]) }
	u64 := func(at int) uint64 { return binary.LittleEndian.Uint64(content[at:]) }
	switch {
	case len(content) != controlFileSize:
		return refuse("the backup's pg_control does not have %d bytes", controlFileSize)
	case u32(controlVersionAt) != layout.version:
		return refuse("the backup's pg_control has version %d, and PostgreSQL %d writes %d",
			u32(controlVersionAt), b.major, layout.version)
	case crc32.Checksum(content[:layout.checksum], castagnoli) != u32(layout.checksum):
		return refuse("the backup's pg_control is damaged: its checksum does not fit")
	}
	b.SystemID = protocol.SystemID(u64(systemIDAt))
	b.SegmentSize, b.PageSize = protocol.SegmentSize(u32(layout.segmentSize)), protocol.LSN(u32(layout.pageSize))
	if !b.SegmentSize.Valid() || b.PageSize == 0 {
		return refuse("the backup's pg_control has WAL segments of %d bytes and pages of %d", b.SegmentSize, b.PageSize)
	}
	b.Logical = u32(layout.walLevel) >= logicalLevel || layout.decoding != 0 && content[layout.decoding] != 0
	for i := range b.Limits {
		b.Limits[i] = u32(layout.limits + 4*i)
	}
	b.start, b.timeline = protocol.LSN(u64(redoAt)), protocol.TimelineID(u32(timelineAt))
	// The checkpoint's time is rounded down to a second, and is taken a moment before its position.
	b.startedBy = time.Unix(int64(u64(layout.checkpointTime)), 0).Add(2 * time.Second)
	b.end = protocol.LSN(max(u64(layout.minRecovery), u64(checkpointAt)+1))
	return nil
}
