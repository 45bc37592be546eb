package wal

import (
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	// minBacklog is how many bytes the log must be behind the upstream for tables to be faster than batches.
	minBacklog = 4 << 20
	// maxTableSize and maxTableAge bound how long an acknowledgement waits for a table.
	maxTableSize = 16 << 20
	maxTableAge  = time.Second
)

// Writer appends to the WAL log. While the log is caught up it commits batches on
// the caller's goroutine, for latency. While it is far behind it builds tables, and
// syncs each in the background as it fills the next, for throughput.
//
// Data counts only once a View shows it. After an error the writer has dropped what
// was pending and refuses further use. It is not safe for concurrent use.
type Writer struct {
	wal         *Log
	branch      branch
	segmentSize protocol.SegmentSize

	// wal.View().End() <= received. The WAL between the two is, in this order, in the table
	// that is being ingested and in either batch or table.
	received  protocol.LSN
	ingesting chan error // nil if no table is being ingested
	batch     *pebble.Batch
	table     *store.Table
	// The table is closed at tableEnd or tableDue, whichever comes first.
	tableEnd protocol.LSN
	tableDue time.Time

	// behind says that the upstream had at least minBacklog more WAL at its last message.
	behind bool
	tail   tail
	key    []byte
	err    error
}

// Writer returns a writer at the log's end. The previous writer must have been closed.
func (w *Log) Writer() *Writer {
	view := w.View()
	last, _ := view.layout.branchAt(protocol.MaxLSN)
	return &Writer{
		wal: w, branch: last, segmentSize: view.SegmentSize(), received: view.End(), tail: view.tail,
		batch: w.db.NewBatch(pebble.WithMaxRetainedSizeBytes(4 * store.MaxBatchSize)),
	}
}

// Append adds one upstream message, which must start where the last one ended. It
// does not keep m.Data.
func (w *Writer) Append(m protocol.XLogData, now time.Time) error {
	return w.unlessFailed(func() error {
		if m.Start != w.received {
			return fmt.Errorf("got WAL at %s, expected it at %s", m.Start, w.received)
		}
		w.wal.db.Volume.Allowance.Take(len(m.Data))
		w.behind = m.ServerEnd.Since(m.End()) >= minBacklog
		if w.behind && w.table == nil {
			if err := w.openTable(m.ServerEnd, now); err != nil {
				return err
			}
		}
		if err := w.addChunks(m.Data, now); err != nil {
			return err
		}
		w.wal.noteArrival(w.tail)
		switch {
		case w.table != nil && (w.received >= w.tableEnd || now.After(w.tableDue)):
			return w.closeTable()
		case w.batch.Len() >= store.MaxBatchSize:
			return w.commitBatch()
		}
		return nil
	})
}

// Idle tells the writer that no further message is waiting. It commits then, unless more WAL is known to be on its way.
func (w *Writer) Idle() error {
	if w.behind || w.table != nil {
		return w.err
	}
	return w.Commit()
}

// Commit makes everything that was appended durable.
func (w *Writer) Commit() error {
	return w.unlessFailed(func() error {
		if err := w.closeTable(); err != nil {
			return err
		}
		if err := w.awaitIngest(); err != nil {
			return err
		}
		return w.commitBatch()
	})
}

// Close commits and releases the writer.
func (w *Writer) Close() error {
	err := w.Commit()
	if closeErr := w.batch.Close(); err == nil {
		err = closeErr
	}
	return err
}

// unlessFailed runs a step unless an earlier one failed. If it fails, nothing that is
// pending may reach the log later, since that could leave a gap.
func (w *Writer) unlessFailed(step func() error) error {
	if w.err != nil {
		return w.err
	}
	if err := step(); err != nil {
		w.err = fmt.Errorf("write WAL to the spool: %w", err)
		_ = w.awaitIngest() // That table came first, so it may land or not.
		if w.table != nil {
			w.table.Abandon()
		}
	}
	return w.err
}

func (w *Writer) addChunks(data []byte, now time.Time) error {
	for len(data) > 0 {
		n := chunkLen(w.segmentSize, w.received, len(data))
		w.key = w.branch.appendKey(w.key[:0], w.received, now)
		var err error
		if w.table != nil {
			err = w.table.Writer.Set(w.key, data[:n])
		} else {
			err = w.batch.Set(w.key, data[:n], nil)
			w.tail.append(w.received, data[:n])
		}
		if err != nil {
			return err
		}
		w.received, data = w.received+protocol.LSN(n), data[n:]
	}
	return nil
}

func (w *Writer) commitBatch() error {
	if w.batch.Empty() {
		return nil
	}
	if err := w.awaitIngest(); err != nil {
		return err
	}
	if err := w.batch.Commit(pebble.Sync); err != nil {
		return err
	}
	w.batch.Reset()
	w.wal.publish(func(v *View) { v.end, v.tail = w.received, w.tail })
	return nil
}

func (w *Writer) openTable(serverEnd protocol.LSN, now time.Time) (err error) {
	if err := w.commitBatch(); err != nil {
		return err
	}
	size := protocol.LSN(min(maxTableSize, w.wal.db.Volume.MaxIncoming()))
	w.tableEnd, w.tableDue = min(serverEnd, w.received+size), now.Add(maxTableAge)
	w.table, err = w.wal.tables.Create()
	return err
}

// closeTable starts to ingest the open table in the background, once the previous table has been ingested.
func (w *Writer) closeTable() error {
	if w.table == nil {
		return nil
	}
	if err := w.awaitIngest(); err != nil {
		return err
	}
	full, end, done := w.table, w.received, make(chan error, 1)
	w.table, w.ingesting = nil, done
	go func() {
		err := full.Ingest()
		if err == nil {
			w.wal.publish(func(v *View) { v.end = end })
		}
		done <- err
	}()
	return nil
}

// awaitIngest waits for the table that is being ingested, if there is one, and returns the outcome.
func (w *Writer) awaitIngest() error {
	if w.ingesting == nil {
		return nil
	}
	err := <-w.ingesting
	w.ingesting = nil
	return err
}
