package protocol

import (
	"encoding/binary"
	"hash/maphash"

	"github.com/jackc/pglogrepl"
)

// Digest stands for some bytes within one run of the program. Zero stands for none.
type Digest uint64

var digestSeed = maphash.MakeSeed()

// with returns the digest of the bytes so far, followed by one more value.
func (d Digest) with(value []byte) Digest {
	return Digest(max(1, maphash.Comparable(digestSeed, [2]uint64{uint64(d), maphash.Bytes(digestSeed, value)})))
}

// TableKey tells the rows of a table apart by its replica identity. The zero value is for a table without a key.
type TableKey struct {
	table RelationID
	// isKey has an entry for each column up to the last one of the key.
	isKey []bool
}

// ParseTableKey reads a Relation message. A table with REPLICA IDENTITY FULL counts as having no key, because a
// subscriber looks its rows up by whichever index it has.
func ParseTableKey(relation []byte) (key TableKey, err error) {
	defer recoverMalformed(&err)
	var m pglogrepl.RelationMessage
	if err := m.Decode(relation[1:len(relation):len(relation)]); err != nil {
		return key, err
	}
	key.table = RelationID(m.RelationID)
	for i, column := range m.Columns {
		if column.Flags&1 != 0 && m.ReplicaIdentity != 'f' {
			key.isKey = append(append(key.isKey, make([]bool, i-len(key.isKey))...), true)
		}
	}
	return key, nil
}

// Rows returns the digests of the row that an Insert, Update or Delete message finds, and of the row that it leaves.
// The two are the same unless an update changes the key. Both are zero if the table has no key, or if the message
// lacks a part of it. The message may be cut short.
func (k TableKey) Rows(message []byte) (found, left Digest) {
	if len(k.isKey) == 0 || len(message) <= xidEnd {
		return 0, 0
	}
	tuple := message[xidEnd:]
	hasTwo := OutputKind(message[0]) == OutUpdate && tuple[0] != 'N'
	found, rest := k.row(tuple, hasTwo)
	left = found
	if hasTwo {
		left, _ = k.row(rest, false)
	}
	if found == 0 || left == 0 {
		return 0, 0
	}
	return found, left
}

// row returns the digest of the key in the tuple at the beginning of data. With toEnd it also returns what follows the
// tuple.
func (k TableKey) row(data []byte, toEnd bool) (digest Digest, rest []byte) {
	if len(data) < 3 || int(binary.BigEndian.Uint16(data[1:])) < len(k.isKey) {
		return 0, nil
	}
	columns := len(k.isKey)
	if toEnd {
		columns = int(binary.BigEndian.Uint16(data[1:]))
	}
	digest, rest = Digest(k.table), data[3:]
	for i := range columns {
		value, after, whole := cutValue(rest)
		isKey := i < len(k.isKey) && k.isKey[i]
		if !whole || isKey && (value.Kind == ValueNull || value.Kind == ValueUnchanged) {
			return 0, nil
		}
		if isKey {
			digest = digest.with(value.Data)
		}
		rest = after
	}
	return digest, rest
}
