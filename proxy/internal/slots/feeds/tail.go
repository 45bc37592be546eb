package feeds

import (
	"cmp"
	"hash/crc32"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

const (
	// The search for a log's last item goes back in steps of WAL that double from minTailStep to maxTailStep.
	minTailStep, maxTailStep = 8 << 10, 16 << 20
	// fingerprintBytes is how much of a logical message its checksum covers.
	fingerprintBytes = 4 << 10
)

// fingerprint identifies the item at pos by its first message.
func fingerprint(pos protocol.LSN, first []byte) feedback.Fingerprint {
	if protocol.OutputKind(first[0]) != protocol.OutBegin {
		return feedback.Fingerprint{Position: pos, Checksum: crc32.ChecksumIEEE(first[:min(len(first), fingerprintBytes)])}
	}
	xid, committed := protocol.ParseBegin(first)
	return feedback.Fingerprint{Position: pos, XID: xid, Committed: committed.UnixMicro()}
}

// readTail returns the tail of a log's part [from, until). Both must be boundaries of blocks.
func readTail(log *spool.FeedLog, from, until protocol.LSN) (feedback.Tail, error) {
	// The view ends early, or each step back through an idle log would read on to its end.
	tail, view := feedback.Tail{From: from}, *log.View()
	view.End = min(view.End, until)
	reader, err := log.Reader(from)
	if err != nil {
		return tail, err
	}
	for {
		item, found, err := reader.Peek(&view)
		if !found {
			return tail, err
		}
		if item.Position >= until {
			return tail, nil
		}
		first, found, err := reader.Next(&view)
		if !found {
			return tail, cmp.Or(err, spool.ErrMissing)
		}
		tail = tail.With(fingerprint(item.Position, first.Data))
		reader.Skip()
	}
}

// tail returns how the feed's part before end ends. It looks no further back than floor, nor past damage,
// since the upstream would fill up while the feed waited for what it may never get back.
func (f *Feed) tail(log *spool.FeedLog, floor, end protocol.LSN) (feedback.Tail, error) {
	tail := feedback.Tail{From: end}
	for step := protocol.LSN(minTailStep); len(tail.Items) == 0 && tail.From > floor; step = min(2*step, maxTailStep) {
		start := log.View().Start
		if tail.From <= start {
			if trimmed := f.Record().Trimmed; trimmed.Before(start) {
				return trimmed, nil
			}
			break
		}
		earlier, err := readTail(log, max(start, log.Floor(tail.From-min(step, tail.From-start))), tail.From)
		switch {
		case err == nil:
			tail = earlier
		case log.View().Start > start: // It was trimmed meanwhile.
		case spool.Damaged(err):
			return tail, nil
		default:
			return tail, err
		}
	}
	return tail, nil
}

// Trim trims the feed's log, which the caller keeps open. It first records the last items that are to
// go, since the log may have no others by which to recognize the upstream's history.
func (f *Feed) Trim(log *spool.FeedLog, pos protocol.LSN) error {
	view, record := log.View(), f.Record()
	pos = min(pos, view.End-1)
	if pos <= view.Start {
		return nil
	}
	start := log.Floor(pos)
	if record.Phase != spool.FeedReceiving || start <= view.Start {
		return log.Trim(pos)
	}
	tail, err := f.tail(log, 0, start)
	if err == nil && !tail.Equal(record.Trimmed) {
		err = f.store(func(r *spool.Feed) { r.Trimmed = tail })
	}
	if err != nil {
		return err
	}
	return log.Trim(start)
}
