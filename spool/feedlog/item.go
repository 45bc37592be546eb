package feedlog

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// ItemKind says what an item is.
type ItemKind byte

// The kinds of items.
const (
	// ItemTransaction is a whole, committed transaction.
	ItemTransaction ItemKind = 1
	// ItemMessage is a logical message that belongs to no transaction.
	ItemMessage ItemKind = 2
	// ItemPrepare is a transaction up to its PREPARE. The next two kinds end such a one, and are a single message.
	ItemPrepare          ItemKind = 3
	ItemCommitPrepared   ItemKind = 4
	ItemRollbackPrepared ItemKind = 5
	// ItemLatePrepare is a transaction that was prepared before its feed was two-phase, together with its commit.
	ItemLatePrepare ItemKind = 6
)

// Item is the header of an item: all that is known of it without reading the plugin's messages.
type Item struct {
	Kind ItemKind
	// A stream from X has the items with X <= Position. Position < End, and End is no later
	// than the next item's position.
	Position, End protocol.LSN
	// FirstLSN is where the transaction's first record lies. It orders nothing, because transactions overlap.
	// For an opaque plugin and for a rollback it is a boundary of a WAL record from which a stream begins with this
	// item, which Position is not.
	FirstLSN protocol.LSN
	// XID and Committed are zero for a message outside a transaction.
	XID       protocol.XID
	Committed time.Time
	// Empty is set on a transaction without changes, of which PostgreSQL 14 sends many.
	Empty bool
	// Replicated is set on a transaction that has a replication origin. Origin is its name, in the feed's encoding.
	Replicated bool
	Origin     string
	// GID is a prepared transaction's name. Prepared is the position of the PREPARE in an ItemLatePrepare.
	GID      string
	Prepared protocol.LSN
	// Addressed says that the item's changes to tables, if any, are only for the seats in Audience. HasMessage says of
	// such an item that it has a logical message.
	Addressed, HasMessage bool
	Audience              protocol.Audience
	// Received is when the item's last byte was spooled. A reader sets it, and a writer ignores it.
	Received time.Time
}

// The flags of an item's header.
const (
	flagEmpty = 1 << iota
	flagReplicated
	flagCommitted
	flagAddressed
	flagMessage
	knownFlags = flagEmpty | flagReplicated | flagCommitted | flagAddressed | flagMessage
)

// maxOriginLen is far above the 512 bytes that PostgreSQL 18 allows an origin's name.
const maxOriginLen = 64 << 10

// appendItem appends an item's header, and then those of its entries that share the header's block.
func appendItem(dst []byte, item Item, entries []byte) []byte {
	var flags byte
	if item.Empty {
		flags |= flagEmpty
	}
	if item.Replicated {
		flags |= flagReplicated
	}
	if !item.Committed.IsZero() {
		flags |= flagCommitted
	}
	if item.Addressed {
		flags |= flagAddressed
	}
	if item.HasMessage {
		flags |= flagMessage
	}
	dst = append(dst, byte(item.Kind), flags)
	dst = binary.AppendUvarint(dst, uint64(item.Position))
	dst = binary.AppendUvarint(dst, uint64(item.End-item.Position))
	dst = binary.AppendUvarint(dst, uint64(item.Position-item.FirstLSN))
	dst = binary.AppendUvarint(dst, uint64(item.XID))
	if flags&flagCommitted != 0 {
		dst = binary.BigEndian.AppendUint64(dst, uint64(item.Committed.UnixMicro()))
	}
	if item.Replicated {
		dst = appendSized(dst, []byte(item.Origin))
	}
	if item.Kind >= ItemPrepare {
		dst = binary.AppendUvarint(appendSized(dst, []byte(item.GID)), uint64(item.Prepared))
	}
	if item.Addressed {
		dst = appendSized(dst, bytes.TrimRight(item.Audience[:], "\x00"))
	}
	return appendSized(dst, entries)
}

var errDamagedItem error = store.Damagef("invalid item in a feed's log")

// decodeItem reads what appendItem wrote. The entries and the rest refer to src.
func decodeItem(src []byte) (item Item, entries, rest []byte, err error) {
	f := fields{rest: src}
	item.Kind = ItemKind(f.uint8())
	flags := f.uint8()
	item.Position = protocol.LSN(f.uvarint())
	item.End = item.Position + protocol.LSN(f.uvarint())
	item.FirstLSN = item.Position - protocol.LSN(f.uvarint())
	item.XID = protocol.XID(f.uvarint())
	item.Empty, item.Replicated = flags&flagEmpty != 0, flags&flagReplicated != 0
	if flags&flagCommitted != 0 {
		item.Committed = time.UnixMicro(int64(f.uint64()))
	}
	if item.Replicated {
		item.Origin = string(f.sized())
	}
	if item.Kind >= ItemPrepare {
		item.GID, item.Prepared = string(f.sized()), protocol.LSN(f.uvarint())
	}
	item.Addressed, item.HasMessage = flags&flagAddressed != 0, flags&flagMessage != 0
	if item.Addressed {
		copy(item.Audience[:], f.sized())
	}
	entries = f.sized()
	if f.short || flags&^knownFlags != 0 || !item.valid() || len(entries) == 0 {
		return Item{}, nil, nil, errDamagedItem
	}
	return item, entries, f.rest, nil
}

func (item Item) valid() bool {
	known := item.Kind >= ItemTransaction && item.Kind <= ItemLatePrepare
	return known && item.Position < item.End && len(item.Origin) <= maxOriginLen
}
