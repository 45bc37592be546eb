package queue

import (
	"hash/crc32"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// NeedRows returns an error if the relay cannot read the rows of the source's items. what names the thing that needs
// them.
func (s *Source) NeedRows(what string) error {
	if !s.Has.Plugin.Opaque() {
		return nil
	}
	return protocol.Errorf(protocol.FeatureNotSupported,
		"%s needs the rows of pgoutput, and the slot's output plugin is %s", what, s.Has.Plugin)
}

// setOpaque makes a message of an opaque plugin the present part. It counts as no change.
func (r *Reader) setOpaque(entry *feedlog.Entry) {
	r.missing = entry.Size - len(entry.Data)
	r.part = Part{Kind: PartMessage, LSN: entry.LSN, Size: entry.Size, Data: entry.Data}
}

// FingerprintOf identifies an opaque plugin's item, or one of a prepared transaction, by its header. A logical message
// outside a transaction goes by the beginning of its text, which is otherwise ignored.
func FingerprintOf(item feedlog.Item, text []byte) feedback.Fingerprint {
	if item.XID == 0 {
		checksum := crc32.ChecksumIEEE(text[:min(len(text), fingerprintBytes)])
		return feedback.Fingerprint{Position: item.Position, Checksum: checksum}
	}
	return feedback.Fingerprint{Position: item.Position, XID: item.XID, Committed: item.Committed.UnixMicro()}
}
