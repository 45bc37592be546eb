package main

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"time"
)

const (
	// logPatience is how long a log call waits for its line to be written.
	logPatience = 250 * time.Millisecond
	// logFlushPatience is how long the end of the process waits for the queued lines to be written.
	logFlushPatience = 2 * time.Second
	// maxQueuedLogBytes bounds the lines that wait for a stalled reader.
	maxQueuedLogBytes = 1 << 20
)

var errLogStalled = errors.New("the log's reader has stalled")

// logQueue keeps the log's reader from stalling the relay. The relay logs while it holds locks that acknowledgements
// need, so a write that blocked on a full pipe would stop synchronous commits on the primary.
//
// One goroutine at a time writes the lines, in order. While the reader keeps up, Write returns only after its line
// is written, so a kill loses no line. Once a line has waited for logPatience, the queue is stalled: Write returns
// at once, until every queued line is written. If the queue fills up meanwhile, all further lines are dropped, and
// one line with their number follows the queued ones.
//
// zap's BufferedWriteSyncer is no substitute: it blocks when its buffer is full, and a kill loses that buffer.
//
// A logQueue is a zapcore.WriteSyncer, and is safe for concurrent use.
type logQueue struct {
	out io.Writer
	// describeGap returns the line that says how many lines were dropped.
	describeGap func(dropped int) []byte

	// mu is never held during a write to out.
	mu    sync.Mutex
	lines []queuedLine
	// size is the number of bytes in lines.
	size int
	// dropped counts the lines that came after the last of lines, and were not queued.
	dropped int
	stalled bool
	// drained is closed when the writing goroutine has written everything and ends. It is nil while none runs.
	drained chan struct{}
}

type queuedLine struct {
	text []byte
	// written is closed once the write of text has returned.
	written chan struct{}
}

// Write queues one line, and waits for it to be written unless the queue is stalled. It never fails: there is
// nowhere to report that the log cannot be written.
func (q *logQueue) Write(text []byte) (int, error) {
	written, wait := q.add(text)
	if wait && !closedWithin(written, logPatience) {
		q.stallUnless(written)
	}
	return len(text), nil
}

// Sync waits for the queued lines to be written, for at most logFlushPatience. zap calls it before a fatal exit.
func (q *logQueue) Sync() error {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil && !closedWithin(drained, logFlushPatience) {
		return errLogStalled
	}
	return nil
}

// add queues or drops a line, and reports whether the caller is to wait until written is closed.
func (q *logQueue) add(text []byte) (written <-chan struct{}, wait bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dropped > 0 || q.stalled && q.size+len(text) > maxQueuedLogBytes {
		q.dropped++
		return nil, false
	}
	line := queuedLine{text: bytes.Clone(text), written: make(chan struct{})} // zap reuses its buffer.
	q.lines = append(q.lines, line)
	q.size += len(text)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return line.written, !q.stalled
}

// stallUnless sets stalled, unless the line has been written after all. In that case the writing goroutine may have
// ended, and nothing would clear stalled.
func (q *logQueue) stallUnless(written <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	select {
	case <-written:
	default:
		q.stalled = true
	}
}

// drain writes lines until none is left. Each line gets a write of its own, which a pipe keeps in one piece.
func (q *logQueue) drain() {
	for {
		line, found := q.next()
		if !found {
			return
		}
		_, _ = q.out.Write(line.text)
		close(line.written)
	}
}

// next takes the line that is to be written next. If there is none, the stall is over and the caller must end.
func (q *logQueue) next() (line queuedLine, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case len(q.lines) > 0:
		line = q.lines[0]
		q.lines = q.lines[1:]
		q.size -= len(line.text)
		return line, true
	case q.dropped > 0:
		line = queuedLine{text: q.describeGap(q.dropped), written: make(chan struct{})}
		q.dropped = 0
		return line, true
	}
	close(q.drained)
	q.lines, q.stalled, q.drained = nil, false, nil
	return queuedLine{}, false
}

// closedWithin waits for a channel to be closed, and reports whether that happened in time.
func closedWithin(done <-chan struct{}, patience time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(patience):
		return false
	}
}
