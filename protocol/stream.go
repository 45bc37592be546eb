package protocol

import (
	"encoding/binary"
	"time"

	"github.com/jackc/pglogrepl"
)

// The first byte of a CopyData body says which stream message it carries.
const (
	KindXLogData           = 'w'
	KindKeepalive          = 'k'
	KindStandbyStatus      = 'r'
	KindHotStandbyFeedback = 'h'
)

// StreamKind returns the kind of the stream message in a CopyData body, or zero
// if the body is empty.
func StreamKind(body []byte) byte {
	if len(body) == 0 {
		return 0
	}
	return body[0]
}

// XLogData carries WAL from a server.
type XLogData struct {
	Start LSN
	// ServerEnd is how far the server's WAL reaches.
	ServerEnd LSN
	// Time is when the server sent the message. ParseXLogData sets it, and the encoders ignore it.
	Time time.Time
	Data []byte
	// These are set by a receiver that takes a long message in pieces. Missing is how many bytes are to follow Data.
	// Continued says that Data goes on with an earlier piece, which alone has the fields above.
	Missing   int
	Continued bool
}

// End returns the position after the message's last byte.
func (m XLogData) End() LSN { return m.Start + LSN(len(m.Data)) }

// AppendHeader encodes everything up to Data, which the caller sends right after.
func (m XLogData) AppendHeader(dst []byte, now time.Time) []byte {
	return m.AppendHeaderFor(dst, len(m.Data), now)
}

// AppendHeaderFor is AppendHeader for data of that size, which need not be at hand.
func (m XLogData) AppendHeaderFor(dst []byte, size int, now time.Time) []byte {
	dst = append(appendHeader(dst, MsgCopyData, 25+size), KindXLogData)
	return appendTime(appendLSNs(dst, m.Start, m.ServerEnd), now)
}

// ParseXLogData decodes a CopyData body. Data points into it.
func ParseXLogData(body []byte) (XLogData, error) {
	if StreamKind(body) == KindXLogData {
		if m, err := pglogrepl.ParseXLogData(body[1:]); err == nil {
			return XLogData{Start: LSN(m.WALStart), ServerEnd: LSN(m.ServerWALEnd), Time: m.ServerTime, Data: m.WALData}, nil
		}
	}
	return XLogData{}, malformed("WAL data")
}

// Keepalive tells a client that the server is there.
type Keepalive struct {
	// Sent is the position up to which the server has sent the stream.
	Sent           LSN
	ReplyRequested bool
}

// Append encodes m as a CopyData message.
func (m Keepalive) Append(dst []byte, now time.Time) []byte {
	dst = append(appendHeader(dst, MsgCopyData, 18), KindKeepalive)
	return appendBool(appendTime(appendLSNs(dst, m.Sent), now), m.ReplyRequested)
}

// ParseKeepalive decodes a CopyData body.
func ParseKeepalive(body []byte) (Keepalive, error) {
	if StreamKind(body) == KindKeepalive {
		if m, err := pglogrepl.ParsePrimaryKeepaliveMessage(body[1:]); err == nil {
			return Keepalive{Sent: LSN(m.ServerWALEnd), ReplyRequested: m.ReplyRequested}, nil
		}
	}
	return Keepalive{}, malformed("keepalive")
}

// StandbyStatus is a client's report of how far it has written, flushed and applied. A zero position reports nothing.
type StandbyStatus struct {
	Write, Flush, Apply LSN
	ReplyRequested      bool
}

// Append encodes m as a CopyData message.
func (m StandbyStatus) Append(dst []byte, now time.Time) []byte {
	dst = append(appendHeader(dst, MsgCopyData, 34), KindStandbyStatus)
	return appendBool(appendTime(appendLSNs(dst, m.Write, m.Flush, m.Apply), now), m.ReplyRequested)
}

// ParseStandbyStatus decodes a CopyData body.
func ParseStandbyStatus(body []byte) (StandbyStatus, error) {
	if StreamKind(body) != KindStandbyStatus || len(body) < 34 {
		return StandbyStatus{}, malformed("standby status")
	}
	lsn := func(at int) LSN { return LSN(binary.BigEndian.Uint64(body[at:])) }
	return StandbyStatus{Write: lsn(1), Flush: lsn(9), Apply: lsn(17), ReplyRequested: body[33] != 0}, nil
}

// Horizon is the content of a hot-standby feedback message: the oldest
// transactions whose rows, and whose catalog rows, VACUUM must keep. A zero field
// claims nothing.
type Horizon struct {
	Xmin        FullXID `json:"xmin,omitzero"`
	CatalogXmin FullXID `json:"catalog_xmin,omitzero"`
}

// Append encodes h as a CopyData message.
func (h Horizon) Append(dst []byte, now time.Time) []byte {
	dst = appendTime(append(appendHeader(dst, MsgCopyData, 25), KindHotStandbyFeedback), now)
	for _, x := range [...]FullXID{h.Xmin, h.CatalogXmin} {
		dst = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(dst, x.XID()), x.Epoch())
	}
	return dst
}

// ParseHorizon decodes a CopyData body.
func ParseHorizon(body []byte) (Horizon, error) {
	if StreamKind(body) != KindHotStandbyFeedback || len(body) < 25 {
		return Horizon{}, malformed("hot standby feedback")
	}
	xid := func(at int) FullXID {
		return NewFullXID(binary.BigEndian.Uint32(body[at+4:]), binary.BigEndian.Uint32(body[at:]))
	}
	return Horizon{Xmin: xid(9), CatalogXmin: xid(17)}, nil
}

func malformed(what string) error { return Fatalf(ProtocolViolation, "malformed %s message", what) }

func appendLSNs(dst []byte, positions ...LSN) []byte {
	for _, l := range positions {
		dst = binary.BigEndian.AppendUint64(dst, uint64(l))
	}
	return dst
}

// postgresEpoch is 2000-01-01 UTC in Unix microseconds.
const postgresEpoch = 946_684_800_000_000

func appendTime(dst []byte, t time.Time) []byte {
	return binary.BigEndian.AppendUint64(dst, uint64(t.UnixMicro()-postgresEpoch))
}

func appendBool(dst []byte, b bool) []byte {
	if b {
		return append(dst, 1)
	}
	return append(dst, 0)
}

// Timestamp converts PostgreSQL's microseconds since 2000 to a time.
func Timestamp(microseconds int64) time.Time { return time.UnixMicro(microseconds + postgresEpoch) }
