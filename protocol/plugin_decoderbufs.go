package protocol

import (
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// decoderbufs is the Dialect of decoderbufs. Each message is a RowMessage of its pg_logicaldec.proto, with the fields
// in the order of their numbers. No option changes them, and there are no logical messages.
type decoderbufs struct{}

// The fields of a RowMessage that come before its rows, and the values of op that are no changes.
const (
	rowXID, rowCommitTime, rowOp protowire.Number = 1, 2, 4
	rowOpBegin, rowOpCommit                       = 3, 4
)

func (decoderbufs) Describe(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error) {
	return readRowMessage(message).describe(Decoderbufs, header, lsn)
}

func readRowMessage(message []byte) frame {
	f, unixMicro := frame{role: roleChange}, uint64(0)
	if len(message) == 0 {
		return frame{}
	}
	for len(message) > 0 {
		number, kind, n := protowire.ConsumeTag(message)
		if n < 0 {
			return frame{}
		}
		if number > rowOp {
			break
		}
		size := protowire.ConsumeFieldValue(number, kind, message[n:])
		if size < 0 {
			return frame{}
		}
		switch value, _ := protowire.ConsumeVarint(message[n:]); {
		case number == rowXID:
			f.xid = XID(value)
		case number == rowCommitTime:
			unixMicro = value
		case number == rowOp && value == rowOpBegin:
			f.role = roleBegin
		case number == rowOp && value == rowOpCommit:
			f.role = roleCommit
		}
		message = message[n+size:]
	}
	if f.role == roleBegin {
		f.committed = time.UnixMicro(int64(unixMicro))
	}
	return f
}

func (decoderbufs) Edit(_, message []byte, _ Omissions) Edited { return Edited{Tail: message} }
