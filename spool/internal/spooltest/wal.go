package spooltest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/wal"
)

// The made-up WAL has small segments, and starts two of them before the upper half of the LSN changes.
const (
	SegmentSize = 1 << 20
	WALStart    = protocol.LSN(0xFFE00000)
)

// FirstTimeline is the history of a cluster that was never promoted.
var FirstTimeline = protocol.History{{ID: 1}}

// WALSource describes an upstream with that history.
func WALSource(history protocol.History) wal.Source {
	return wal.Source{SystemID: 42, SegmentSize: SegmentSize, History: history}
}

// WALBytes makes up WAL in which every 8 bytes depend on their position and timeline.
func WALBytes(history protocol.History, pos protocol.LSN, n int) []byte {
	data := make([]byte, 0, n+16)
	for word := pos &^ 7; word < pos+protocol.LSN(n); word += 8 {
		data = binary.LittleEndian.AppendUint64(data, uint64(word>>6)<<8|uint64(history.At(word)))
	}
	return data[pos&7:][:n]
}

// MinBacklog is the backlog at which a wal.Writer builds tables. A test of package wal keeps it equal to the original.
const MinBacklog = 4 << 20

// WALWriter appends made-up WAL to a log.
type WALWriter struct {
	*wal.Writer
	log *wal.Log
	// next is where the next message starts.
	next protocol.LSN
}

// NewWALWriter returns a writer at the log's end.
func NewWALWriter(log *wal.Log) *WALWriter {
	return &WALWriter{Writer: log.Writer(), log: log, next: log.View().End()}
}

// Receive appends n bytes in messages of the usual size, as if the upstream had backlog more.
func (w *WALWriter) Receive(n, backlog int, now time.Time) error {
	history, end := w.log.View().History(), w.next+protocol.LSN(n)
	for w.next < end {
		data := WALBytes(history, w.next, protocol.CutWAL(w.next, int(end-w.next)))
		m := protocol.XLogData{Start: w.next, ServerEnd: end + protocol.LSN(backlog), Data: data}
		if err := w.Append(m, now); err != nil {
			return err
		}
		w.next = m.End()
	}
	return nil
}

// WriteWAL durably appends n bytes that were received at now, as if the upstream had backlog more.
func WriteWAL(t *testing.T, walLog *wal.Log, n, backlog int, now time.Time) {
	t.Helper()
	w := NewWALWriter(walLog)
	must(t, errors.Join(w.Receive(n, backlog, now), w.Close()))
}

// CheckWAL reads the whole view, from disk and from memory.
func CheckWAL(t *testing.T, v *wal.View) {
	t.Helper()
	buf := make([]byte, 3*protocol.MaxWALPayload)
	for _, s := range append(slices.Clone(v.Remnants()), feedback.Span{From: v.Start(), To: v.End()}) {
		for pos := s.From; pos < s.To; {
			data, err := v.Read(pos, buf)
			must(t, err)
			for _, got := range [][]byte{data, v.Recent(pos)} {
				if pos+protocol.LSN(len(got)) > s.To || !bytes.Equal(got, WALBytes(v.History(), pos, len(got))) {
					t.Fatalf("wrong %d bytes at %s in [%s, %s)", len(got), pos, s.From, s.To)
				}
			}
			pos += protocol.LSN(len(data))
		}
	}
}
