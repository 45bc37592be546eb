package spool

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// blockSize is where a block is cut, after the entry that passes it.
	blockSize = 64 << 10
	// maxWholeEntry is above any message but a row or a logical message.
	maxWholeEntry = 1 << 20
	// recentBlocks are shared in memory with live consumers.
	recentBlocks = 16
)

// FeedWriter appends items to a feed's log. They count only once a FeedView shows
// them. After an error the writer refuses further use.
type FeedWriter struct {
	log   *FeedLog
	batch *pebble.Batch
	// next is the key of the block that pending will begin.
	next cursor
	// pending[:finished] are whole items, which reach to end; the rest is the open item's.
	// View().End <= next.from <= end.
	pending  []byte
	finished int
	end      protocol.LSN
	recent   []block
	// stamp stands in for the time, unless it is zero.
	stamp time.Time
	err   error
}

// Writer returns a writer at the log's end. The one before it must have been closed.
func (l *FeedLog) Writer() *FeedWriter {
	end := l.View().End
	w := &FeedWriter{log: l, batch: l.db.NewBatch(pebble.WithMaxRetainedSizeBytes(4 * maxBatchSize)), next: cursor{from: end}, end: end}
	w.fail(l.CheckEnd())
	return w
}

// End returns how far the finished items reach, durable or not.
func (w *FeedWriter) End() protocol.LSN { return w.end }

// Add adds a message to the open item. It does not keep data.
func (w *FeedWriter) Add(lsn protocol.LSN, data []byte) error {
	for size := len(data); len(data) > 0 && w.err == nil; size = 0 {
		n := len(data)
		if n > maxWholeEntry {
			n = 2 * blockSize
		}
		w.add(Entry{LSN: lsn, Size: size, Data: data[:n]})
		data = data[n:]
	}
	return w.err
}

func (w *FeedWriter) add(entry Entry) {
	if w.pending = entry.append(w.pending); len(w.pending) >= blockSize {
		// An item that needs several blocks shares none of them.
		if w.cutFinished(); len(w.pending) >= blockSize {
			w.cut(len(w.pending), 0)
		}
	}
	if w.batch.Len() >= maxBatchSize {
		_ = w.Commit() // It leaves its error in w.err.
	}
}

// Stamp says when the next item was first received, for a log that copies another. Call it between items.
func (w *FeedWriter) Stamp(received time.Time) {
	if !received.Equal(w.stamp) {
		w.cutFinished()
	}
	w.stamp = received
}

// Finish closes the open item, or with none records that there is none before end.
func (w *FeedWriter) Finish(end protocol.LSN) error {
	if end <= w.end {
		w.fail(fmt.Errorf("an item ends at %s, and the one before it at %s", end, w.end))
	}
	if w.err != nil {
		return w.err
	}
	if w.end, w.finished = end, len(w.pending); w.next.part > 0 {
		w.cutFinished()
	}
	return w.err
}

// Commit makes the finished items durable.
func (w *FeedWriter) Commit() error {
	if w.cutFinished(); w.err != nil || w.batch.Empty() {
		return w.err
	}
	if w.fail(w.batch.Commit(pebble.Sync)); w.err != nil {
		return w.err
	}
	w.batch.Reset()
	if w.end > w.log.View().End {
		recent := slices.Clone(w.recent)
		w.log.publish(func(v *FeedView) { v.End, v.recent = w.end, recent })
	}
	return nil
}

// Close commits the finished items, discards the open one, and releases the writer.
func (w *FeedWriter) Close() error {
	err := cmp.Or(w.Commit(), w.batch.Close())
	if (w.next.part > 0 || err != nil) && w.log.CheckEnd() == nil {
		return cmp.Or(err, w.log.discardFrom(w.log.View().End))
	}
	return err
}

func (w *FeedWriter) cutFinished() {
	if w.end > w.next.from {
		w.cut(w.finished, w.end)
	}
}

// cut moves the first n pending bytes into a block.
func (w *FeedWriter) cut(n int, end protocol.LSN) {
	b := block{cursor: w.next, end: end, received: cmp.Or(w.stamp, time.Now()), entries: w.pending[:n]}
	w.fail(b.addTo(w.batch))
	if b.part == 0 && end != 0 && n < blockSize {
		b.entries = bytes.Clone(b.entries)
		w.recent = append(w.recent[max(0, len(w.recent)-recentBlocks+1):], b)
	}
	w.pending, w.finished, w.next = w.pending[:copy(w.pending, w.pending[n:])], 0, b.next()
}

func (w *FeedWriter) fail(err error) {
	if err != nil && w.err == nil {
		w.err = fmt.Errorf("write a feed to the spool: %w", err)
	}
}
