package protocol

import "time"

// ItemHeader is what an output plugin's messages tell of their item, which is a transaction or a logical message
// outside one. It does not depend on the plugin.
type ItemHeader struct {
	// Transaction is false for a logical message outside a transaction.
	Transaction bool
	// Position is the item's commit LSN. End is zero until the item's last message has been described.
	Position, End LSN
	// FirstLSN is where the item's first WAL record lies.
	FirstLSN LSN
	// XID and Committed are zero for a logical message outside a transaction.
	XID       XID
	Committed time.Time
	// Empty is set on a transaction that has had no message so far but its beginning and its commit.
	Empty bool
	// Replicated is set on a transaction that has a replication origin, whose name is Origin.
	Replicated bool
	Origin     string
}

// ItemDescriber returns an item's header with what the item's next message adds to it. The header is zero before the
// first message, and lsn is the LSN that the message came with. The beginning of a long message is enough.
type ItemDescriber func(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error)
