package protocol

import (
	"encoding/binary"
	"fmt"
	"time"
)

// OutputKind is the first byte of a pgoutput message.
type OutputKind byte

// The messages of pgoutput's version 1, which has neither streamed nor prepared transactions.
const (
	OutBegin    OutputKind = 'B'
	OutCommit   OutputKind = 'C'
	OutOrigin   OutputKind = 'O'
	OutRelation OutputKind = 'R'
	OutType     OutputKind = 'Y'
	OutInsert   OutputKind = 'I'
	OutUpdate   OutputKind = 'U'
	OutDelete   OutputKind = 'D'
	OutTruncate OutputKind = 'T'
	OutMessage  OutputKind = 'M'
	// OutStreamAbort rolls back a streamed transaction, or a part of one. PostgreSQL 18 can send it in version 1 too,
	// for a subtransaction of which it sent nothing.
	OutStreamAbort OutputKind = 'A'
)

// RelationID is a table's OID on the publisher.
type RelationID uint32

// Output is what the relay needs to know of a pgoutput message.
//
// The stream is a series of items: transactions, and logical messages that belong to
// none. Each has a position, and a stream from X has the items at or after X.
type Output struct {
	Kind OutputKind
	// Position is set on an item's first message. End, which is past it and no later
	// than the next item's position, is set on its last.
	Position, End LSN
	// Relation is set on a Relation message and on the change of a row.
	Relation RelationID
}

// truncateHeaderLen covers the kind, the number of tables and the options.
const truncateHeaderLen = 6

// ParseOutput checks a pgoutput message and reads what places it in the stream. Of a row change or a logical message,
// the beginning is enough. Of a two-phase message it reads only the kind.
func ParseOutput(data []byte) (Output, error) {
	if len(data) < 5 {
		return Output{}, malformed("pgoutput")
	}
	m := Output{Kind: OutputKind(data[0])}
	lsn := func(at int) LSN { return LSN(binary.BigEndian.Uint64(data[at:])) }
	valid := true
	switch m.Kind {
	case OutBegin:
		valid = len(data) >= 21 && lsn(1) != 0
		if valid {
			m.Position = lsn(1)
		}
	case OutCommit:
		valid = len(data) >= 26 && lsn(10) > lsn(2)
		if valid {
			m.End = lsn(10)
		}
	case OutMessage:
		// PostgreSQL places the message by the start of its WAL record, but sends only the end. The record's last
		// byte serves as well, because no position that a client can know lies between that byte and the start.
		valid = len(data) >= 10 && lsn(2) > 1
		if valid && data[1]&1 == 0 {
			m.Position, m.End = lsn(2)-1, lsn(2)
		}
	case OutRelation, OutInsert, OutUpdate, OutDelete:
		m.Relation = RelationID(binary.BigEndian.Uint32(data[1:]))
	case OutTruncate:
		valid = int64(len(data)) == truncateHeaderLen+4*int64(binary.BigEndian.Uint32(data[1:]))
	case OutOrigin, OutType, OutStreamAbort:
	default:
		valid = m.Kind.TwoPhase()
	}
	if !valid {
		return Output{}, malformed(fmt.Sprintf("pgoutput %q", byte(m.Kind)))
	}
	return m, nil
}

// DivisibleOutput reports whether a CopyData body begins a row change or a logical message. ParseOutput needs only the
// beginning of those.
func DivisibleOutput(body []byte) bool {
	m, err := ParseXLogData(body)
	if err != nil || len(m.Data) == 0 {
		return false
	}
	op := OutputKind(m.Data[0]).Op()
	return op != "" && op != OpTruncate
}

// TruncatedRelations returns the tables of a valid Truncate message.
func TruncatedRelations(data []byte) (relations []RelationID) {
	for rest := data[truncateHeaderLen:]; len(rest) > 0; rest = rest[4:] {
		relations = append(relations, RelationID(binary.BigEndian.Uint32(rest)))
	}
	return relations
}

// WithTruncatedRelations returns a copy of a valid Truncate message that lists other tables.
func WithTruncatedRelations(data []byte, relations []RelationID) []byte {
	out := binary.BigEndian.AppendUint32([]byte{byte(OutTruncate)}, uint32(len(relations)))
	out = append(out, data[truncateHeaderLen-1])
	for _, id := range relations {
		out = binary.BigEndian.AppendUint32(out, uint32(id))
	}
	return out
}

// NoticeTransaction returns the messages of a transaction that has nothing but a logical message.
func NoticeTransaction(xid XID, commit, end LSN, at time.Time, prefix, text string) [][]byte {
	be := binary.BigEndian
	message := append(be.AppendUint64([]byte{byte(OutMessage), 1}, uint64(commit)), prefix+"\x00"...)
	first, last := BeginAndCommit(xid, commit, end, at)
	return [][]byte{first, append(be.AppendUint32(message, uint32(len(text))), text...), last}
}
