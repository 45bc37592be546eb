package walrec

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Subtransactions returns those that a commit or a PREPARE includes, which are all that were not rolled back. major is
// the version of PostgreSQL that wrote the record, from 15 on.
func (r Record) Subtransactions(major int) (xids []protocol.XID) {
	// A PREPARE has a header, its GID padded to 8 bytes, and then the subtransactions.
	const prepare, countAt, gidLenAt, prepareHeaderLen = 0x10, 28, 54, 72
	if outcome, is := r.Event(major).(Outcome); is && outcome.Committed {
		return outcome.XIDs[1:]
	}
	if !r.is(xactManager, prepare) || len(r.data) < prepareHeaderLen {
		return nil
	}
	f := fields{rest: r.data[prepareHeaderLen:]}
	f.take((uint64(le.Uint16(r.data[gidLenAt:])) + 7) &^ 7)
	list := f.take(4 * uint64(le.Uint32(r.data[countAt:])))
	if f.short {
		return nil
	}
	for xid := range slices.Chunk(list, 4) {
		xids = append(xids, protocol.XID(le.Uint32(xid)))
	}
	return xids
}
