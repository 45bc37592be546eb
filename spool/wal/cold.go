package wal

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
)

// frameSize is the most WAL in one frame of the archive. A frame is the bytes as they are, and ends at a multiple of
// that size or with its piece.
const frameSize = protocol.MaxWALPayload

// cold is what a log reads from the archive.
type cold struct {
	reader *archive.Reader
	// offered is what the archive has. spans is the part of that which lies before the spool's.
	offered, spans feedback.Spans
}

// SetCold has the log read some whole segments from the archive, as far as they lie before the spool's part.
func (w *Log) SetCold(reader *archive.Reader, spans feedback.Spans) {
	w.publish(func(v *View) {
		v.cold = cold{reader: reader, offered: spans}
		v.setLayout(v.layout)
	})
}

// setLayout gives a view that is not published yet its layout, and works out what follows from that.
func (v *View) setLayout(l *layout) {
	v.layout, v.start, v.remnants = l, l.Start, l.Remnants
	v.cold.spans = v.cold.offered.Within(feedback.Span{To: l.Start})
	if len(v.cold.spans) > 0 {
		older := feedback.Union(slices.Concat(v.cold.spans, l.Remnants)...)
		v.start = older.ReachBack(l.Start)
		v.remnants = older.Within(feedback.Span{To: v.start})
	}
}

// Archived returns a view of the WAL in an archive, for a process that has no spool.
func Archived(reader *archive.Reader) *View {
	m := reader.Manifest()
	v := &View{layout: &layout{}, cold: cold{reader: reader}}
	spans := m.Logs[0].Index.Spans()
	if len(spans) == 0 {
		return v
	}
	size, last := m.WAL.SegmentSize, spans[len(spans)-1]
	v.end = last.To
	unfinished := feedback.Span{From: max(last.From, size.Floor(v.end)), To: v.end}
	v.cold.offered = feedback.Union(append(spans.WholeSegments(size), unfinished)...)
	v.setLayout(&layout{SystemID: m.WAL.SystemID, SegmentSize: size, History: m.Logs[0].History, Start: v.end})
	return v
}

// Read returns WAL from pos on, for a position that the view has. The result ends where a
// message may end. It lies in buf, which must have room for protocol.MaxWALPayload bytes.
func (v *View) Read(pos protocol.LSN, buf []byte) ([]byte, error) {
	return v.ReadWaiting(pos, buf, nil)
}

// ReadWaiting is Read, and calls wait whenever the archive's store has yet to answer.
func (v *View) ReadWaiting(pos protocol.LSN, buf []byte, wait archive.Waiter) (data []byte, err error) {
	switch {
	case v.HasCached(pos):
		data, err = v.readCached(pos, buf)
		if now := v.log.View(); errors.Is(err, damage.ErrMissing) && !now.HasCached(pos) && now.Has(pos) {
			data, err = v.readCold(now.cold.reader, pos, buf, wait)
		} else {
			err = v.log.health.Observe(pos, err)
		}
	case v.Has(pos):
		data, err = v.readCold(v.cold.reader, pos, buf, wait)
	default:
		err = damage.ErrMissing
	}
	if err != nil {
		return nil, fmt.Errorf("read WAL at %s: %w", pos, err)
	}
	return data, nil
}

// ReadArchived is Read for WAL that an archive has, whether or not the spool has it too.
func (v *View) ReadArchived(from *archive.Reader, pos protocol.LSN, buf []byte) ([]byte, error) {
	return v.readCold(from, pos, buf, nil)
}

func (v *View) readCold(from *archive.Reader, pos protocol.LSN, buf []byte, wait archive.Waiter) ([]byte, error) {
	frame, err := from.Frame(0, archive.Key{LSN: pos}, wait)
	if err != nil {
		return nil, err
	}
	limit := min(frame.Entry.To.LSN, v.History().Fork(frame.History))
	if pos >= limit {
		return nil, damage.ErrMissing
	}
	from.Prefetch(0, frame, v.Cached())
	data, err := frame.AppendTo(buf[:0])
	if err == nil && (len(data) > frameSize || pos.Since(frame.From.LSN) >= uint64(len(data))) {
		err = frame.Damaged()
	}
	if err != nil {
		return nil, err
	}
	data = data[:min(uint64(len(data)), limit.Since(frame.From.LSN))]
	return buf[:copy(buf, data[pos-frame.From.LSN:])], nil
}

// Extend appends the archive's WAL up to end. It stops early with the error of proceed. The log must have no writer.
func (w *Log) Extend(from *archive.Reader, end protocol.LSN, proceed func() error) (err error) {
	view := w.View()
	if view.End() >= end {
		return nil
	}
	writer, buf := w.Writer(), make([]byte, protocol.MaxWALPayload)
	for pos := view.End(); pos < end && err == nil; {
		var data []byte
		if data, err = view.ReadArchived(from, pos, buf); err != nil {
			break
		}
		glance, _ := from.Glance(0, archive.Key{LSN: pos}, false) // The read has just found it.
		m := protocol.XLogData{Start: pos, Data: data[:min(uint64(len(data)), end.Since(pos))]}
		pos, err = m.End(), writer.Append(m, glance.Received(pos))
		if err == nil {
			err = proceed()
		}
	}
	return errors.Join(err, writer.Close())
}

// coldReceivedAt returns a time by which the byte at pos had arrived. That can be some minutes late.
func (v *View) coldReceivedAt(pos protocol.LSN) (time.Time, error) {
	glance, err := v.cold.reader.Glance(0, archive.Key{LSN: pos}, true)
	if glance.Frame != nil && glance.Frame.From.LSN == pos {
		return glance.Frame.Received, nil
	}
	return glance.Received(pos), err
}

// Pack returns a piece for the archive that begins with a span which the spool has. It ends with the span, or once it
// has about size bytes.
func (v *View) Pack(span feedback.Span, size uint64) (*archive.Piece, error) {
	buf := make([]byte, protocol.MaxWALPayload)
	return PackFetched(span, size, v.ReceivedAt, func(pos protocol.LSN) ([]byte, error) {
		if data := v.Recent(pos); data != nil {
			return data, nil
		}
		data, err := v.readCached(pos, buf)
		return data, v.log.health.Observe(pos, err)
	})
}

// PackFetched is Pack for WAL from elsewhere.
func PackFetched(
	span feedback.Span, size uint64, receivedAt func(protocol.LSN) (time.Time, error), fetch Fetch,
) (*archive.Piece, error) {
	var (
		piece   archive.Piece
		frame   = make([]byte, 0, frameSize)
		fetched []byte
	)
	for from := span.From; from < span.To && piece.Entry().Raw < size; {
		to := min(span.To, (from/frameSize+1)*frameSize)
		first, firstErr := receivedAt(from)
		last, lastErr := receivedAt(to - 1)
		err := cmp.Or(firstErr, lastErr)
		for frame = frame[:0]; err == nil && uint64(len(frame)) < to.Since(from); {
			if len(fetched) == 0 {
				fetched, err = fetch(from + protocol.LSN(len(frame)))
			}
			n := min(len(fetched), int(to-from)-len(frame))
			frame, fetched = append(frame, fetched[:n]...), fetched[n:]
		}
		if err != nil {
			return nil, fmt.Errorf("read WAL at %s: %w", from, err)
		}
		piece.Add(archive.Key{LSN: from}, archive.Key{LSN: to}, first, last, frame)
		from = to
	}
	return &piece, nil
}
