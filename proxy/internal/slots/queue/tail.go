package queue

import (
	"context"
	"hash/crc32"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// fingerprintBytes is how much of a logical message its checksum covers.
const fingerprintBytes = 4 << 10

// Fingerprint identifies the item at pos by its first message.
func Fingerprint(pos protocol.LSN, first []byte) feedback.Fingerprint {
	if protocol.OutputKind(first[0]) != protocol.OutBegin {
		checksum := crc32.ChecksumIEEE(first[:min(len(first), fingerprintBytes)])
		return feedback.Fingerprint{Position: pos, Checksum: checksum}
	}
	xid, committed := protocol.ParseBegin(first)
	return feedback.Fingerprint{Position: pos, XID: xid, Committed: committed.UnixMicro()}
}

// ReadTail returns the fingerprints of the last items that the log of a plugin has in [from, until). Both positions
// must be boundaries of blocks. If ctx ends, it returns the cause.
func ReadTail(
	ctx context.Context, log *feedlog.Log, plugin protocol.Plugin, from, until protocol.LSN,
) (feedback.Tail, error) {
	tail, source := feedback.Tail{From: from}, &Source{Log: log, twoPhaseSince: feedback.TwoPhaseLongAgo}
	source.Has.Plugin = plugin
	reader, err := source.Reader(from)
	if err != nil {
		return tail, err
	}
	// The view ends early, or each step back through an idle log would read on to the log's end.
	view := *reader.view
	view.End = min(view.End, until)
	reader.view = &view
	for ctx.Err() == nil {
		head, found, err := reader.Head()
		if !found || head.Position >= until {
			return tail, err
		}
		reader.Open(feedback.Skip{})
		first, err := reader.Next()
		if err != nil {
			return tail, err
		}
		if plugin.Opaque() || head.Phase != "" {
			item := feedlog.Item{Position: head.Position, XID: head.XID, Committed: head.Committed}
			tail = tail.WithFrom(FingerprintOf(item, first.Data), head.Before())
		} else {
			tail = tail.With(Fingerprint(head.Position, first.Data))
		}
		reader.Pass()
	}
	return tail, context.Cause(ctx)
}
