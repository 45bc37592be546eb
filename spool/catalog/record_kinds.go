package catalog

import (
	"encoding/json"
	"strings"

	"github.com/walrelay/walrelay/feedback"
)

// recordKind says what a record of the catalog is. The numbers of the mirrored kinds are sent to mirrors,
// so a number is never changed or used again.
type recordKind uint8

const (
	// A mirror copies the records of these kinds.
	kindAudit       recordKind = 1
	kindDroppedSlot recordKind = 2
	kindFeed        recordKind = 3
	kindFeedSerial  recordKind = 4
	kindGate        recordKind = 5
	kindGuard       recordKind = 6
	kindLogin       recordKind = 7
	kindSaltKey     recordKind = 8
	kindSkip        recordKind = 9
	kindSlot        recordKind = 10
	kindStamp       recordKind = 11
	kindStandby     recordKind = 12
	kindParking     recordKind = 13
	kindShapes      recordKind = 14
	kindLedger      recordKind = 15
	kindArchive     recordKind = 16
	kindRules       recordKind = 17

	// The records of these kinds describe one directory's own logs and role.
	kindAncestry recordKind = 128
	kindHistory  recordKind = 129
	kindLayout   recordKind = 130
	kindRole     recordKind = 131
	kindUpstream recordKind = 132
)

// kindSpec says where the records of one kind are stored, and who gets them.
type kindSpec struct {
	// prefix begins the key of each record. If it does not end in a slash, it is the whole key of the only record.
	prefix string
	// mirrored says that a mirror copies the records.
	mirrored bool
	// check fails if a value cannot be decoded. It is nil for a kind whose values are opaque bytes.
	check func(value []byte) error
}

var kindSpecs = map[recordKind]kindSpec{
	kindArchive:     {prefix: "archive", mirrored: true, check: checkJSON[Archive]},
	kindAudit:       {prefix: "audit/", mirrored: true, check: checkJSON[AuditEntry]},
	kindDroppedSlot: {prefix: "dropped/", mirrored: true, check: checkJSON[DroppedSlot]},
	kindFeed:        {prefix: "feed/", mirrored: true, check: checkJSON[Feed]},
	kindFeedSerial:  {prefix: "feed_serial", mirrored: true, check: checkJSON[feedSerial]},
	kindGate:        {prefix: "gate/", mirrored: true, check: checkJSON[Gate]},
	kindGuard:       {prefix: "guard", mirrored: true, check: checkJSON[feedback.Guard]},
	kindLedger:      {prefix: "ledger", mirrored: true, check: checkJSON[Ledger]},
	kindLogin:       {prefix: "login/", mirrored: true, check: checkJSON[Login]},
	kindParking:     {prefix: "parking/", mirrored: true, check: checkJSON[ParkingSlot]},
	kindRules:       {prefix: "rules", mirrored: true, check: checkJSON[feedback.Rulebook]},
	kindSaltKey:     {prefix: "salt_key", mirrored: true},
	kindShapes:      {prefix: "shapes/", mirrored: true, check: checkJSON[Shapes]},
	kindSkip:        {prefix: "skip/", mirrored: true, check: checkJSON[feedback.Skip]},
	kindSlot:        {prefix: "slot/", mirrored: true, check: checkJSON[Slot]},
	kindStamp:       {prefix: "stamp", mirrored: true, check: checkJSON[feedback.Stamp]},
	kindStandby:     {prefix: "standby/", mirrored: true, check: checkJSON[Standby]},

	kindAncestry: {prefix: "ancestry", check: checkJSON[feedback.Ancestry]},
	kindHistory:  {prefix: "history/"},
	kindLayout:   {prefix: "wal", check: checkJSON[WALLayout]},
	kindRole:     {prefix: "role", check: checkJSON[roleRecord]},
	kindUpstream: {prefix: "upstream", check: checkJSON[Upstream]},
}

// single reports whether the kind has only one record, whose name is empty.
func (s kindSpec) single() bool { return s.prefix[len(s.prefix)-1] != '/' }

// record lists the types that the catalog stores as JSON.
type record interface {
	AuditEntry | DroppedSlot | Feed | feedSerial | Gate | feedback.Guard | Login | feedback.Skip | Slot | Ledger |
		ParkingSlot | feedback.Stamp | Standby | feedback.Ancestry | WALLayout | roleRecord | Upstream | Shapes |
		Archive | feedback.Rulebook
}

func checkJSON[T record](value []byte) error { return json.Unmarshal(value, new(T)) }

// recordKey names one record. Where a function takes it as a prefix, it stands for all records of the kind
// whose names begin with name.
type recordKey struct {
	kind recordKind
	name string
}

// String returns the key under which Pebble stores the record.
func (k recordKey) String() string { return kindSpecs[k.kind].prefix + k.name }

func (k recordKey) bytes() []byte { return []byte(k.String()) }

// prefixEnd returns the first of Pebble's keys after all that begin with k.
func (k recordKey) prefixEnd() []byte {
	end := k.bytes()
	for end[len(end)-1] == 0xff { // No kind's prefix has this byte, so the loop ends.
		end = end[:len(end)-1]
	}
	end[len(end)-1]++
	return end
}

// hasOpaqueValue reports whether the value under one of Pebble's keys is something other than JSON.
func hasOpaqueValue(key string) bool {
	for _, spec := range kindSpecs {
		if spec.check == nil && strings.HasPrefix(key, spec.prefix) {
			return true
		}
	}
	return false
}
