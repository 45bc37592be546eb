package protocol

import (
	"encoding/binary"
	"time"
)

// These stream messages came with PostgreSQL 19. A subscriber with retain_dead_tuples asks for the primary's status.
const (
	KindPrimaryStatusRequest = 'p'
	KindPrimaryStatus        = 's'
)

// HasPrimaryStatus reports whether a server of that major version answers a request for the primary's status.
func HasPrimaryStatus(major int) bool { return major >= 19 }

// AppendPrimaryStatusRequest encodes a request for a PrimaryStatus as a CopyData message.
func AppendPrimaryStatusRequest(dst []byte, now time.Time) []byte {
	return appendTime(append(appendHeader(dst, MsgCopyData, 9), KindPrimaryStatusRequest), now)
}

// CheckPrimaryStatusRequest returns an error unless a CopyData body is a request for a PrimaryStatus.
func CheckPrimaryStatusRequest(body []byte) error {
	if StreamKind(body) != KindPrimaryStatusRequest || len(body) < 9 {
		return malformed("primary status request")
	}
	return nil
}

// PrimaryStatus says which commits a subscriber must apply before it may remove the rows that it had deleted when it
// asked. It is true only for a request that was made before the primary read it.
type PrimaryStatus struct {
	// Written is the end of the WAL that the primary has written.
	Written LSN
	// OldestCommitting is the oldest transaction of the stream's database that is in its commit, or else Next.
	OldestCommitting, Next FullXID
	// Time is by the primary's clock. The subscriber compares it with its own.
	Time time.Time
}

// Append encodes m as a CopyData message.
func (m PrimaryStatus) Append(dst []byte) []byte {
	dst = appendLSNs(append(appendHeader(dst, MsgCopyData, 33), KindPrimaryStatus), m.Written)
	dst = binary.BigEndian.AppendUint64(dst, uint64(m.OldestCommitting))
	return appendTime(binary.BigEndian.AppendUint64(dst, uint64(m.Next)), m.Time)
}

// ParsePrimaryStatus decodes a CopyData body.
func ParsePrimaryStatus(body []byte) (PrimaryStatus, error) {
	if StreamKind(body) != KindPrimaryStatus || len(body) < 33 {
		return PrimaryStatus{}, malformed("primary status")
	}
	field := func(at int) uint64 { return binary.BigEndian.Uint64(body[at:]) }
	return PrimaryStatus{
		Written: LSN(field(1)), OldestCommitting: FullXID(field(9)), Next: FullXID(field(17)),
		Time: Timestamp(int64(field(25))),
	}, nil
}
