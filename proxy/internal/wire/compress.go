package wire

import (
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// minFrameBuffer is how much a connection reads at once while its frames are small.
	minFrameBuffer = 16 << 10
	// decodeSlack is the room past a frame's content that lets zstd take its fast path.
	decodeSlack = 64
)

var (
	frames       = sync.OnceValue(protocol.NewFrames)
	writeBuffers = sync.Pool{New: func() any { return new([]byte) }}
)

// CompressAfter writes a last plain message, and has all further writes go in protocol.Frames.
func (c *Conn) CompressAfter(announcement []byte) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.compresses {
		return nil
	}
	c.compresses = true
	return c.writeLocked([][]byte{announcement})
}

func (c *Conn) writeFramesLocked(buffers [][]byte) error {
	buf := writeBuffers.Get().(*[]byte)
	defer writeBuffers.Put(buf)
	*buf = (*buf)[:0]
	for _, data := range buffers {
		*buf = frames().Append(*buf, data)
	}
	return c.writeLocked([][]byte{*buf})
}

// Decompress takes all that follows the message which Next has just returned for protocol.Frames.
func (c *Conn) Decompress() {
	if c.source.frames == nil {
		c.source.frames = &frameReader{buf: c.Drain()}
	}
}

// frameReader turns frames into bytes. An error from the socket loses nothing.
type frameReader struct {
	// buf[next:] has come from the socket, and is yet to be decoded.
	buf  []byte
	next int
	// pending is the end of plain, which has a frame's content that did not fit into a read.
	pending, plain []byte
}

// read returns as much as has arrived and fits. It reads from the socket only if that would be nothing.
func (r *frameReader) read(p []byte, socket func([]byte) (int, error)) (n int, err error) {
	for n < len(p) {
		if len(r.pending) > 0 {
			copied := copy(p[n:], r.pending)
			n, r.pending = n+copied, r.pending[copied:]
			continue
		}
		size, plain, err := protocol.FrameSize(r.buf[r.next:])
		switch {
		case err != nil:
		case size <= len(r.buf)-r.next:
			plain, err = r.decode(p[n:], size, plain)
			n += plain
		case n > 0:
			return n, nil
		default:
			err = r.fill(size, socket)
		}
		if err != nil {
			return n, err
		}
	}
	return n, nil
}

// decode puts the next frame's content into p if it fits, and returns its length. Otherwise the content is pending.
func (r *frameReader) decode(p []byte, size, plain int) (n int, err error) {
	frame, to := r.buf[r.next:r.next+size], p[:len(p):len(p)]
	fits := plain+decodeSlack <= len(p)
	if !fits {
		r.plain = slices.Grow(r.plain[:0], plain+decodeSlack)
		to = r.plain
	}
	if err := frames().Decode(to[:plain], frame); err != nil {
		return 0, err
	}
	r.next += size
	if fits {
		return plain, nil
	}
	r.pending = to[:plain]
	return 0, nil
}

// fill reads from the socket once, with room for a frame of that size and about as much again.
func (r *frameReader) fill(size int, socket func([]byte) (int, error)) error {
	r.buf, r.next = r.buf[:copy(r.buf, r.buf[r.next:])], 0
	r.buf = slices.Grow(r.buf, max(2*size, minFrameBuffer)-len(r.buf))
	n, err := socket(r.buf[len(r.buf):cap(r.buf)])
	r.buf = r.buf[:len(r.buf)+n]
	switch {
	case n > 0:
		return nil
	case errors.Is(err, io.EOF) && len(r.buf) > 0:
		return io.ErrUnexpectedEOF
	}
	return err
}
