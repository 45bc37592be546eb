package protocol

import (
	"encoding/binary"
	"fmt"
	"time"
)

// The messages around a streamed transaction, which is sent in blocks while it runs. Within a block, every message but
// Origin has the xid of its subtransaction after its kind.
const (
	OutStreamStart   OutputKind = 'S'
	OutStreamStop    OutputKind = 'E'
	OutStreamCommit  OutputKind = 'c'
	OutStreamPrepare OutputKind = 'p'
)

// Streaming is the value of pgoutput's option streaming.
type Streaming int

const (
	// StreamingOff has each transaction sent whole, after its commit.
	StreamingOff Streaming = iota
	// StreamingOn has large ones sent while they run.
	StreamingOn
	// StreamingParallel does so too, and adds a position and a time to each Stream Abort.
	StreamingParallel
)

const (
	// xidEnd is where the xid ends that follows a message's kind.
	xidEnd           = 5
	streamAbortLen   = 9
	parallelAbortLen = 25
	streamCommitLen  = 30
)

// StreamControl is a message that begins or ends a block, a subtransaction or a streamed transaction.
type StreamControl struct {
	Kind OutputKind
	XID  XID
	// First marks the Stream Start of a transaction's first block.
	First bool
	// SubXID is what a Stream Abort rolls back. For the whole transaction it is XID.
	SubXID XID
	// Position and Time are those of a commit or a PREPARE, or of an abort if they are known. An abort has no End.
	Position, End LSN
	Time          time.Time
	// GID is a PREPARE's.
	GID string
}

// prepare returns a message with the fields of a Stream Prepare.
func (m StreamControl) prepare(kind OutputKind) TwoPhaseMessage {
	return TwoPhaseMessage{Kind: kind, Position: m.Position, End: m.End, Time: m.Time, XID: m.XID, GID: m.GID}
}

// IsStreamControl reports whether a pgoutput message is one for ParseStreamControl.
func IsStreamControl(data []byte) bool {
	if len(data) == 0 {
		return false
	}
	kind := OutputKind(data[0])
	return kind == OutStreamStart || kind == OutStreamStop || kind == OutStreamCommit || kind == OutStreamAbort ||
		kind == OutStreamPrepare
}

// ParseStreamControl decodes such a message.
func ParseStreamControl(data []byte) (StreamControl, error) {
	be := binary.BigEndian
	if !IsStreamControl(data) {
		return StreamControl{}, malformed("pgoutput")
	}
	m := StreamControl{Kind: OutputKind(data[0])}
	switch {
	case m.Kind == OutStreamStop:
		return m, nil
	case m.Kind == OutStreamPrepare:
		p, err := ParseTwoPhase(data)
		return StreamControl{Kind: m.Kind, XID: p.XID, Position: p.Position, End: p.End, Time: p.Time, GID: p.GID}, err
	case m.Kind == OutStreamStart && len(data) > xidEnd:
		m.First = data[xidEnd] == 1
	case m.Kind == OutStreamAbort && len(data) >= streamAbortLen:
		m.SubXID = XID(be.Uint32(data[xidEnd:]))
		if len(data) >= parallelAbortLen {
			m.Position, m.Time = LSN(be.Uint64(data[9:])), Timestamp(int64(be.Uint64(data[17:])))
		}
	case m.Kind == OutStreamCommit && len(data) >= streamCommitLen && be.Uint64(data[14:]) > be.Uint64(data[6:]):
		m.Position, m.End = LSN(be.Uint64(data[6:])), LSN(be.Uint64(data[14:]))
		m.Time = Timestamp(int64(be.Uint64(data[22:])))
	default:
		return StreamControl{}, malformed(fmt.Sprintf("pgoutput %q", byte(m.Kind)))
	}
	m.XID = XID(be.Uint32(data[1:]))
	return m, nil
}

// Append encodes the message for a client with that option.
func (m StreamControl) Append(dst []byte, streaming Streaming) []byte {
	if m.Kind == OutStreamPrepare {
		return m.prepare(m.Kind).Append(dst)
	}
	dst = append(dst, byte(m.Kind))
	if m.Kind == OutStreamStop {
		return dst
	}
	dst = binary.BigEndian.AppendUint32(dst, uint32(m.XID))
	switch m.Kind {
	case OutStreamStart:
		return appendBool(dst, m.First)
	case OutStreamCommit:
		return appendTime(appendLSNs(append(dst, 0), m.Position, m.End), m.Time)
	default:
		dst = binary.BigEndian.AppendUint32(dst, uint32(m.SubXID))
		if streaming == StreamingParallel {
			dst = appendTime(appendLSNs(dst, m.Position), m.Time)
		}
		return dst
	}
}

// Whole returns the first and the last message that the transaction of a Stream Commit or a Stream Prepare has if it is
// not streamed.
func (m StreamControl) Whole() (begin, end []byte) {
	if m.Kind == OutStreamPrepare {
		return m.prepare(OutBeginPrepare).Append(nil), m.prepare(OutPrepare).Append(nil)
	}
	return BeginAndCommit(m.XID, m.Position, m.End, m.Time)
}

// ParseStreamed checks the beginning of a message within a block. It returns the table of a Relation message or
// of a change to a row.
func ParseStreamed(data []byte) (kind OutputKind, table RelationID, err error) {
	if len(data) < xidEnd+4 {
		return 0, 0, malformed("streamed pgoutput")
	}
	kind = OutputKind(data[0])
	if kind == OutRelation || kind.Action()&^PublishTruncate != 0 {
		table = RelationID(binary.BigEndian.Uint32(data[xidEnd:]))
	}
	return kind, table, nil
}

// StreamedXID returns the xid of a message that ParseStreamed has accepted. That is its subtransaction's, except in a
// logical message.
func StreamedXID(data []byte) XID { return XID(binary.BigEndian.Uint32(data[1:])) }

// CutStreamedXID takes the xid out of a message that ParseStreamed has accepted, in place. What is left is the message
// as it is in a whole transaction.
func CutStreamedXID(data []byte) (XID, []byte) {
	xid := StreamedXID(data)
	data[xidEnd-1] = data[0]
	return xid, data[xidEnd-1:]
}

// WithStreamedXID returns a message of a whole transaction as it is within a block.
func WithStreamedXID(data []byte, xid XID) []byte {
	return append(AppendStreamedKind(nil, OutputKind(data[0]), xid), data[1:]...)
}

// AppendStreamedKind appends what takes the place of a message's first byte within a block.
func AppendStreamedKind(dst []byte, kind OutputKind, xid XID) []byte {
	return binary.BigEndian.AppendUint32(append(dst, byte(kind)), uint32(xid))
}
