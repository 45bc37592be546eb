package queuetest

import (
	"encoding/binary"
	"fmt"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/walrelay/walrelay/protocol"
)

var be = binary.BigEndian

// Relation returns the Relation message of the table public.t<ID>. Its only column is the key "v", of type text.
func Relation(table protocol.RelationID) []byte {
	message := fmt.Appendf(be.AppendUint32([]byte("R"), uint32(table)), "public\x00t%d\x00d\x00\x01\x01v\x00", table)
	return be.AppendUint32(be.AppendUint32(message, pgtype.TextOID), 0)
}

// Type returns the Type message of the type public.mood.
func Type() []byte { return []byte("Y\x00\x01\x00\x00public\x00mood\x00") }

// Origin returns an Origin message.
func Origin(name string) []byte { return append(be.AppendUint64([]byte("O"), 1), name+"\x00"...) }

// Insert returns an Insert message for a table that Relation describes.
func Insert(table protocol.RelationID, value string) []byte {
	message := append(be.AppendUint32([]byte("I"), uint32(table)), "N\x00\x01t"...)
	return append(be.AppendUint32(message, uint32(len(value))), value...)
}

// Truncate returns a Truncate message that has CASCADE.
func Truncate(tables ...protocol.RelationID) []byte {
	return protocol.WithTruncatedRelations([]byte("T\x00\x00\x00\x00\x01"), tables)
}

// Message returns a logical message that belongs to a transaction.
func Message(text string) []byte {
	return protocol.NoticeTransaction(1, Position(1), End(1), Committed(1), "prefix", text)[1]
}
