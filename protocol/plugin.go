package protocol

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"time"
)

// Plugin is an output plugin that a feed can have. The zero value is pgoutput.
//
// The others are opaque: the relay finds the items in their streams, and reads no rows. A walsender tells little of
// an item, only an LSN for each message:
//
//	written at    LSN
//	the begin     the start of the transaction's first record
//	a change      the start of its record
//	a message     the end of its record
//	the commit    the end of the commit record
//
// That is the LSN of the callback which began the message, and zero if the plugin says that more follows. So a feed
// always asks for the options that mark both ends of a transaction and tell its ID, its time and its end. A consumer
// that has not asked for those gets the messages without them; see Omissions.
//
// Nothing tells where a commit record starts, which is how PostgreSQL places a transaction. The position of an opaque
// plugin's item is therefore the last byte of that record. It orders the same against every boundary of a WAL record,
// but must never be given to PostgreSQL, which would leave the item out.
type Plugin string

// The plugins that a feed can have.
const (
	Pgoutput     Plugin = ""
	TestDecoding Plugin = "test_decoding"
	Wal2json     Plugin = "wal2json"
	Decoderbufs  Plugin = "decoderbufs"
)

// OpaquePlugins are all of them but pgoutput.
var OpaquePlugins = []Plugin{Decoderbufs, TestDecoding, Wal2json}

// PluginNamed returns the plugin that PostgreSQL knows by a name, and whether a feed can have it.
func PluginNamed(name string) (_ Plugin, known bool) {
	if slices.Contains(OpaquePlugins, Plugin(name)) {
		return Plugin(name), true
	}
	return Pgoutput, name == Pgoutput.String()
}

// String returns the name by which PostgreSQL knows the plugin.
func (p Plugin) String() string { return cmp.Or(string(p), "pgoutput") }

// Opaque reports whether the relay reads no rows from the plugin's messages.
func (p Plugin) Opaque() bool { return p != Pgoutput }

// Omissions are what a feed of an opaque plugin has, and one consumer has not asked for. The zero value omits nothing.
type Omissions struct {
	// XID, Time and EndLSN are fields of a transaction.
	XID, Time, EndLSN bool
	// Frames are the messages that begin and commit a transaction.
	Frames bool
	// Empty are the transactions without changes. A transaction's begin is then put off until its first change.
	// RowsOnly says that a logical message is no change for that, and so may come before the begin, or without it.
	Empty, RowsOnly bool
}

// Edited is a message, or its first piece, as one consumer gets it: Head and then Tail.
type Edited struct {
	// Omitted says that the consumer gets nothing of the message.
	Omitted bool
	// PutOff marks a begin that waits for a message which Releases it, and then comes before that without an LSN. Closes
	// marks a commit, which is omitted along with a begin that still waits.
	PutOff, Releases, Closes bool
	Head, Tail               []byte
}

// Dialect reads the messages of a feed of an opaque plugin. Of a long message it needs only the first kilobyte.
type Dialect interface {
	// Describe is an ItemDescriber. The header gets its position along with its end, from the item's last message.
	// FirstLSN and the origin stay zero.
	Describe(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error)
	// Edit takes the omissions out of a message that Describe has accepted. Tail is a part of the message, and Head
	// takes the place of buf's content.
	Edit(buf, message []byte, omit Omissions) Edited
}

// Dialect returns the reader of the selection's messages, or nil for pgoutput.
func (s Selection) Dialect() Dialect {
	switch {
	case s.Plugin == TestDecoding:
		return testDecoding{}
	case s.Plugin == Decoderbufs:
		return decoderbufs{}
	case s.Plugin != Wal2json:
		return nil
	case s.PluginOptions[formatVersion] == "2":
		return wal2jsonLines{}
	}
	return wal2jsonDocuments{chunks: s.PluginOptions[writeInChunks] == on}
}

// Divisible returns the test for Reader.Divide on a stream of the plugin.
func (p Plugin) Divisible() func(body []byte) bool {
	if !p.Opaque() {
		return DivisibleOutput
	}
	return func(body []byte) bool { return StreamKind(body) != KindKeepalive }
}

// role is what a message of an opaque plugin does in its stream.
type role uint8

const (
	roleUnknown role = iota
	roleBegin
	roleChange
	roleCommit
	// roleMessage is a logical message outside a transaction.
	roleMessage
)

// frame is what a message of an opaque plugin tells. A field is zero if the message does not have it.
type frame struct {
	role      role
	xid       XID
	committed time.Time
}

// describe returns the header with what the frame of the item's next message adds.
func (f frame) describe(plugin Plugin, header ItemHeader, lsn LSN) (ItemHeader, error) {
	valid := header.Transaction == (f.role == roleChange || f.role == roleCommit)
	switch f.role {
	case roleUnknown:
		valid = false
	case roleBegin:
		header, valid = ItemHeader{Transaction: true, XID: f.xid, Empty: true}, valid && f.xid != 0
	case roleChange:
		header.Empty = false
	case roleCommit, roleMessage:
		header.Position, header.End = lsn-1, lsn
		valid = valid && lsn > 1 && (f.xid == 0 || f.xid == header.XID)
	}
	if !valid {
		return ItemHeader{}, malformed(plugin.String())
	}
	if !f.committed.IsZero() {
		header.Committed = f.committed
	}
	return header, nil
}

// parseXID reads a transaction ID in decimal. It returns zero for any other text.
func parseXID(text []byte) XID {
	xid, err := strconv.ParseUint(string(text), 10, 32)
	if err != nil {
		return 0
	}
	return XID(xid)
}

// timeLayouts are how timestamptz_to_str writes a time, whatever the session's DateStyle is.
var timeLayouts = []string{"2006-01-02 15:04:05Z07", "2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05Z07:00:00"}

// parseCommitTime reads a commit time, which may be in double quotes. A replication origin can set any time, such as
// infinity. The result is zero for one that has no year from 1 to 9999.
func parseCommitTime(text []byte) time.Time {
	for _, layout := range timeLayouts {
		if t, err := time.Parse(layout, string(bytes.Trim(text, `"`))); err == nil {
			return t
		}
	}
	return time.Time{}
}
