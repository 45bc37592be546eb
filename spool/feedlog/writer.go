package feedlog

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// blockSize is where a block is cut, after the item or the entry that passes it.
	blockSize = 64 << 10
	// maxWholeEntry is the longest message that is stored as one entry. Only a row or a logical message can be longer.
	maxWholeEntry = 1 << 20
	// recentBlocks is how many of the newest blocks stay in memory for consumers that are caught up.
	recentBlocks = 16
)

// Writer appends items to a feed's log. They count only once a View shows
// them. After an error the writer refuses further use.
type Writer struct {
	log   *Log
	batch *pebble.Batch
	// next is the key of the block that is cut next.
	next cursor
	// finished has the whole items that are in no block yet. They reach to end.
	// View().End <= next.from <= end.
	finished []byte
	end      protocol.LSN
	// entries are those of the open item that are in no block yet. They are empty only between items.
	entries     []byte
	definitions definitionWriter
	recent      []block
	// stamp is the time of receipt that new blocks get. If it is zero, they get the present time.
	stamp time.Time
	err   error
}

// Writer returns a writer at the log's end. The previous writer must have been closed.
func (l *Log) Writer() *Writer {
	end := l.View().End
	batch := l.db.NewBatch(pebble.WithMaxRetainedSizeBytes(4 * l.bufferSize))
	w := &Writer{log: l, batch: batch, next: cursor{from: end}, end: end}
	w.definitions = newDefinitionWriter(l.definitions)
	unfinished := l.unfinished.Swap(false)
	if unfinished {
		w.fail(w.discard())
	}
	w.fail(l.CheckEnd())
	return w
}

// End returns how far the finished items reach, durable or not.
func (w *Writer) End() protocol.LSN { return w.end }

// Add adds a message to the open item. It does not keep data.
func (w *Writer) Add(lsn protocol.LSN, data []byte) error {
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

// AddPiece adds a piece of a long message to the open item. The first piece has the message's size, and the others
// have zero. No piece may be empty, or longer than 1 MiB. It does not keep data.
func (w *Writer) AddPiece(lsn protocol.LSN, size int, data []byte) error {
	if w.err == nil {
		w.add(Entry{LSN: lsn, Size: size, Data: data})
	}
	return w.err
}

func (w *Writer) add(entry Entry) {
	w.makeRoom()
	w.entries = appendMessage(w.entries, entry)
}

// Define records in the open item that the upstream has sent a table's definition at this point. The definition's
// messages are stored only if they differ from the table's last ones. It does not keep messages.
func (w *Writer) Define(table protocol.RelationID, messages [][]byte) error {
	if w.err == nil {
		w.addReference(w.definitions.define(table, messages, w.end))
	}
	return w.err
}

// Defined reports whether this writer has been given a table's definition.
func (w *Writer) Defined(table protocol.RelationID) bool {
	return w.definitions.tables[table] != nil
}

// Use says that the open item's next message needs the definition that Define was last given for a table.
// If the item does not refer to that yet, a reference is added.
func (w *Writer) Use(table protocol.RelationID) error {
	switch known := w.definitions.tables[table]; {
	case known == nil:
		w.fail(fmt.Errorf("relation %d has no definition", table))
	case known.usedBy != w.end && w.err == nil:
		w.addReference(w.definitions.use(known, false, w.end))
	}
	return w.err
}

func (w *Writer) addReference(d Definition, err error) {
	w.fail(err)
	if err == nil {
		w.makeRoom()
		w.entries = appendDefinition(w.entries, d)
	}
}

// makeRoom cuts a part off an open item that has outgrown a block. It does so only when a further
// entry comes, so that the last part is never empty.
func (w *Writer) makeRoom() {
	if len(w.entries) < blockSize {
		return
	}
	w.cutFinished() // An item that needs several blocks shares none of them.
	w.cut(w.entries, 0)
	w.entries = w.entries[:0]
	w.commitIfLarge()
}

func (w *Writer) commitIfLarge() {
	if w.batch.Len() >= w.log.bufferSize {
		_ = w.Commit() // It leaves its error in w.err.
	}
}

// Stamp says when the next item was first received, for a log that copies another. Call it between items.
func (w *Writer) Stamp(received time.Time) {
	if !received.Equal(w.stamp) {
		w.cutFinished()
	}
	w.stamp = received
}

// Finish closes the open item, and gives it its header.
func (w *Writer) Finish(item Item) error {
	switch {
	case !item.valid() || len(w.entries) == 0:
		w.fail(fmt.Errorf("the item at %s is invalid or has no messages", item.Position))
	case item.Position < w.end:
		w.fail(fmt.Errorf("an item lies at %s, and the one before it ends at %s", item.Position, w.end))
	}
	if w.err != nil {
		return w.err
	}
	if len(w.entries) >= blockSize {
		w.cutFinished()
	}
	w.finished = appendItem(w.finished, item, w.entries)
	w.entries, w.end = w.entries[:0], item.End
	if w.next.part > 0 || len(w.finished) >= blockSize {
		w.cutFinished()
		w.commitIfLarge()
	}
	return w.err
}

// Advance records that there is no further item before end. Call it between items.
func (w *Writer) Advance(end protocol.LSN) error {
	if end <= w.end || len(w.entries) > 0 {
		w.fail(fmt.Errorf("cannot advance from %s to %s", w.end, end))
	}
	if w.err == nil {
		w.end = end
	}
	return w.err
}

// Commit makes the finished items durable.
func (w *Writer) Commit() error {
	w.cutFinished()
	if w.err != nil || w.batch.Empty() {
		return w.err
	}
	w.log.db.Volume.Allowance.Take(w.batch.Len())
	// No block may be durable before the definitions that it refers to.
	w.fail(w.definitions.sync())
	if w.err != nil {
		return w.err
	}
	w.fail(w.batch.Commit(pebble.Sync))
	if w.err != nil {
		return w.err
	}
	w.batch.Reset()
	if w.next.part > 0 {
		w.log.long.note(w.next)
	}
	if w.end > w.log.View().End {
		recent := slices.Clone(w.recent)
		w.log.publish(func(v *View) { v.End, v.recent = w.end, recent })
	}
	return nil
}

// Close commits the finished items, discards the open one, and releases the writer.
func (w *Writer) Close() error {
	err := errors.Join(w.Commit(), w.batch.Close(), w.definitions.close())
	if (w.next.part > 0 || err != nil) && w.log.CheckEnd() == nil {
		return cmp.Or(err, w.discard())
	}
	return err
}

// discard removes the parts of a half-written item that lie past the log's end.
func (w *Writer) discard() error {
	err := w.log.discardFrom(w.log.View().End)
	if err != nil {
		w.log.keepUnfinished(err)
	}
	return err
}

// cutFinished puts the finished items, or the idle position that was reached, into a block.
func (w *Writer) cutFinished() {
	if w.end > w.next.from {
		w.cut(w.finished, w.end)
		w.finished = w.finished[:0]
	}
}

// cut adds the next block to the batch.
func (w *Writer) cut(content []byte, end protocol.LSN) {
	b := block{cursor: w.next, end: end, received: cmp.Or(w.stamp, time.Now()), content: content}
	w.fail(b.addTo(w.batch))
	if b.whole() && len(content) < blockSize {
		b.content = bytes.Clone(content)
		w.recent = append(w.recent[max(0, len(w.recent)-recentBlocks+1):], b)
		for contentSize(w.recent) > w.log.bufferSize {
			w.recent = slices.Delete(w.recent, 0, 1)
		}
	}
	w.next = b.next()
}

// fail keeps the writer's first error. It ignores nil.
func (w *Writer) fail(err error) {
	if err != nil && w.err == nil {
		w.err = fmt.Errorf("write a feed to the spool: %w", err)
	}
}
