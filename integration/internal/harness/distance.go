package harness

import (
	"net"
	"sync"
	"time"
)

// maxLinkRead is how many bytes a link passes on at once.
const maxLinkRead = 64 << 10

// Distance describes a long line. All connections over it share its speed. It loses nothing, and has no slow start.
type Distance struct {
	BitsPerSecond int
	RoundTrip     time.Duration
}

// line is one direction of such a line.
type line struct {
	mu sync.Mutex
	// free is when it has sent all that it has been given.
	free time.Time
}

// send returns when the line has sent some more bytes.
func (l *line) send(bytes, bitsPerSecond int) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := time.Now(); now.After(l.free) {
		l.free = now
	}
	l.free = l.free.Add(time.Duration(bytes) * 8 * time.Second / time.Duration(bitsPerSecond))
	return l.free
}

// lateReader has what a connection has sent, each part with the time at which it arrives.
type lateReader struct {
	from  net.Conn
	parts chan latePart
}

type latePart struct {
	data    []byte
	err     error
	arrives time.Time
}

func (d Distance) delay(from net.Conn, over *line) lateReader {
	// The sender may be that far ahead of the line, so that a late wake-up leaves no gap on it.
	const queued = 20 * time.Millisecond
	r := lateReader{from: from, parts: make(chan latePart, 4096)}
	go func() {
		defer close(r.parts)
		buf := make([]byte, maxLinkRead)
		for err := error(nil); err == nil; {
			var n int
			n, err = from.Read(buf)
			sent := over.send(n, d.BitsPerSecond)
			r.parts <- latePart{data: append([]byte(nil), buf[:n]...), err: err, arrives: sent.Add(d.RoundTrip / 2)}
			time.Sleep(time.Until(sent) - queued)
		}
	}()
	return r
}

// read needs a buffer of maxLinkRead bytes, and must not be called after an error.
func (r lateReader) read(buf []byte) (int, error) {
	part := <-r.parts
	time.Sleep(time.Until(part.arrives))
	return copy(buf, part.data), part.err
}

// stop discards what has yet to arrive, until the connection is closed.
func (r lateReader) stop() {
	go func() {
		for range r.parts {
		}
	}()
}
