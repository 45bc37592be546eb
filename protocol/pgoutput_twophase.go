package protocol

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"time"
)

// The messages that a two-phase slot has for a prepared transaction. Its changes lie between the first two.
const (
	OutBeginPrepare     OutputKind = 'b'
	OutPrepare          OutputKind = 'P'
	OutCommitPrepared   OutputKind = 'K'
	OutRollbackPrepared OutputKind = 'r'
)

// TwoPhase reports whether a message of that kind is one for ParseTwoPhase.
func (k OutputKind) TwoPhase() bool {
	return k == OutBeginPrepare || k == OutPrepare || k == OutCommitPrepared || k == OutRollbackPrepared
}

// TwoPhaseMessage is one of those messages.
type TwoPhaseMessage struct {
	Kind OutputKind
	// Position, End and Time are those of the PREPARE, the commit or the rollback. PostgreSQL does not tell where a
	// rollback's record starts, so its Position is that record's last byte.
	Position, End LSN
	Time          time.Time
	XID           XID
	// GID is the name that PREPARE TRANSACTION gave, in the database's encoding or the client's.
	GID string
}

// ParseTwoPhase decodes such a message, or a Stream Prepare.
func ParseTwoPhase(data []byte) (TwoPhaseMessage, error) {
	if len(data) == 0 {
		return TwoPhaseMessage{}, malformed("pgoutput")
	}
	// Two LSNs follow the flags, and the xid follows the last time.
	m, lsnsAt, xidAt := TwoPhaseMessage{Kind: OutputKind(data[0])}, 2, 26
	switch m.Kind {
	case OutBeginPrepare:
		lsnsAt, xidAt = 1, 25
	case OutRollbackPrepared:
		xidAt = 34
	default:
	}
	be := binary.BigEndian
	if gid, _, ended := bytes.Cut(data[min(xidAt+4, len(data)):], []byte{0}); ended {
		m.Position, m.End = LSN(be.Uint64(data[lsnsAt:])), LSN(be.Uint64(data[lsnsAt+8:]))
		m.Time, m.XID, m.GID = Timestamp(int64(be.Uint64(data[xidAt-8:]))), XID(be.Uint32(data[xidAt:])), string(gid)
	}
	if m.Kind == OutRollbackPrepared {
		m.Position = m.End - 1
	}
	if m.Position == 0 || m.Position >= m.End || !m.Kind.TwoPhase() && m.Kind != OutStreamPrepare {
		return TwoPhaseMessage{}, malformed(fmt.Sprintf("pgoutput %q", byte(m.Kind)))
	}
	return m, nil
}

// Append encodes any such message but a rollback, of which it lacks two fields.
func (m TwoPhaseMessage) Append(dst []byte) []byte {
	dst = append(dst, byte(m.Kind))
	if m.Kind != OutBeginPrepare {
		dst = append(dst, 0)
	}
	dst = binary.BigEndian.AppendUint32(appendTime(appendLSNs(dst, m.Position, m.End), m.Time), uint32(m.XID))
	return append(append(dst, m.GID...), 0)
}

// BeginAndCommit returns the first and the last message of a transaction that is sent whole.
func BeginAndCommit(xid XID, position, end LSN, committed time.Time) (begin, commit []byte) {
	begin = appendTime(appendLSNs([]byte{byte(OutBegin)}, position), committed)
	commit = appendTime(appendLSNs([]byte{byte(OutCommit), 0}, position, end), committed)
	return binary.BigEndian.AppendUint32(begin, uint32(xid)), commit
}
