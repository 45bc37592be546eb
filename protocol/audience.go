package protocol

import (
	"bytes"
	"encoding/binary"
)

// MaxSeats is how many keys one feed can serve at a time.
const MaxSeats = 128

// Seat numbers the keys that a feed serves at one position. A feed with a single key serves it at any seat.
type Seat uint8

// Audience is a set of seats.
type Audience [MaxSeats / 8]byte

// Has reports whether a seat is in the set.
func (a Audience) Has(seat Seat) bool { return a[seat/8]&(1<<(seat%8)) != 0 }

// Add puts a seat into the set.
func (a *Audience) Add(seat Seat) { a[seat/8] |= 1 << (seat % 8) }

// OutGrants is the relay's own message among pgoutput's. It comes first in a table's definition on a shared feed, and
// goes to no consumer.
const OutGrants OutputKind = 'a'

// grantsHeaderLen covers the kind and the table, which ParseOutput finds where a Relation message has them.
const grantsHeaderLen = 5

// Grants says for each seat which kinds of change to one table it gets. Seats past its end get none.
type Grants []Actions

// At returns what a seat gets.
func (g Grants) At(seat Seat) Actions {
	if int(seat) >= len(g) {
		return 0
	}
	return g[seat]
}

// Message returns the grants of a table as a message.
func (g Grants) Message(table RelationID) []byte {
	data := binary.BigEndian.AppendUint32([]byte{byte(OutGrants)}, uint32(table))
	for _, actions := range g {
		data = append(data, byte(actions))
	}
	return data[:max(grantsHeaderLen, len(bytes.TrimRight(data, "\x00")))]
}

// IsGrants reports whether a message is one of Grants.Message.
func IsGrants(data []byte) bool {
	return len(data) >= grantsHeaderLen && len(data) <= grantsHeaderLen+MaxSeats && OutputKind(data[0]) == OutGrants
}

// ParseGrants reads a message of which IsGrants is true. The grants are never nil.
func ParseGrants(data []byte) (RelationID, Grants) {
	grants := make(Grants, len(data)-grantsHeaderLen)
	for seat := range grants {
		grants[seat] = Actions(data[grantsHeaderLen+seat])
	}
	return RelationID(binary.BigEndian.Uint32(data[1:])), grants
}

// Action returns what a publication must publish for a message of this kind, or zero if it is no change to a table.
func (k OutputKind) Action() Actions {
	switch k {
	case OutInsert:
		return PublishInsert
	case OutUpdate:
		return PublishUpdate
	case OutDelete:
		return PublishDelete
	case OutTruncate:
		return PublishTruncate
	default:
		return 0
	}
}
