package protocol

import (
	"bytes"
	"encoding/binary"
	"io"
)

// MaxMessageSize is above the longest message that PostgreSQL sends or takes.
const MaxMessageSize = 1 << 30

// keptGrowth is how many bytes beyond its first size a Reader's buffer may keep after a long message.
const keptGrowth = 4 << 20

// Reader splits a byte stream into messages without copying them.
//
// A message's body is valid until the next call that reads. An error from the
// source loses nothing: after a read deadline, reading can go on where it stopped.
// A Reader is not safe for concurrent use.
type Reader struct {
	source io.Reader
	limit  int
	size   int
	buf    []byte
	// last <= next <= filled <= len(buf). The message returned last is
	// buf[last:next], and buf[next:filled] is unread.
	last, next, filled int
	lastRead           int

	// divisible is nil unless long messages are returned in pieces.
	divisible func(first []byte) bool
	// missing is how many bytes of a divided message are still to come, and missingBefore is what it was before the last
	// call of Next.
	missing, missingBefore int
}

// NewReader returns a reader that reads up to size bytes at a time, and refuses a body longer than limit. Its buffer
// grows only as the first bytes of a longer message arrive, and shrinks after a very long one.
func NewReader(source io.Reader, size, limit int) *Reader {
	size = max(size, headerLen)
	return &Reader{source: source, limit: limit, size: size, buf: make([]byte, size)}
}

// SetLimit changes the longest body that Next accepts.
func (r *Reader) SetLimit(limit int) { r.limit = limit }

// Next returns the next message, and blocks until all of it has arrived.
func (r *Reader) Next() (Message, error) {
	if r.divisible != nil {
		if piece, divided, err := r.nextPiece(); divided || err != nil {
			return Message{Type: MsgCopyData, Body: piece}, err
		}
	}
	frame, err := r.frame(1, r.limit)
	if err != nil {
		return Message{}, err
	}
	return Message{Type: MessageType(frame[0]), Body: frame[headerLen:]}, nil
}

// Unread makes Next return its last message again.
func (r *Reader) Unread() { r.next, r.missing = r.last, r.missingBefore }

// Peek returns the next byte, and leaves it unread.
func (r *Reader) Peek() (byte, error) {
	if err := r.fill(1); err != nil {
		return 0, err
	}
	return r.buf[r.next], nil
}

// Drain consumes the bytes that have been read from the source but not returned yet, and returns a copy of them.
func (r *Reader) Drain() []byte {
	rest := bytes.Clone(r.buf[r.next:r.filled])
	r.last, r.next = r.filled, r.filled
	return rest
}

// LastRead returns how many bytes the last read from the source brought.
func (r *Reader) LastRead() int { return r.lastRead }

// Ready reports whether Next can return a message without reading from the source.
func (r *Reader) Ready() bool {
	unread := r.buf[r.next:r.filled]
	if r.missing > 0 {
		return len(unread) >= min(r.missing, PieceSize)
	}
	return len(unread) >= headerLen && int64(len(unread)) > int64(binary.BigEndian.Uint32(unread[1:]))
}

// frame consumes a frame whose length field starts at the given offset.
func (r *Reader) frame(lengthAt, limit int) ([]byte, error) {
	if err := r.fill(lengthAt + 4); err != nil {
		return nil, err
	}
	length := int64(binary.BigEndian.Uint32(r.buf[r.next+lengthAt:]))
	if length < 4 || length-4 > int64(limit) {
		return nil, Fatalf(ProtocolViolation, "invalid message length").
			WithDetail("The message claims %d bytes, and the limit here is %d.", length-4, limit)
	}
	size := lengthAt + int(length)
	if err := r.fill(size); err != nil {
		return nil, err
	}
	r.last, r.next = r.next, r.next+size
	return r.buf[r.last:r.next:r.next], nil
}

// fill reads until n bytes are unread.
func (r *Reader) fill(n int) error {
	if r.next == r.filled && len(r.buf) > r.size+keptGrowth {
		r.buf, r.last, r.next, r.filled = make([]byte, r.size), 0, 0, 0
	}
	for r.filled-r.next < n {
		if r.next > 0 && (r.next == r.filled || r.next+n > len(r.buf)) {
			r.filled = copy(r.buf, r.buf[r.next:r.filled])
			r.last, r.next = 0, 0
		}
		if r.filled == len(r.buf) {
			size := min(2*len(r.buf), n)
			if size > keptGrowth {
				size = n // Doubling all the way would leave as much again in garbage.
			}
			grown := make([]byte, size)
			copy(grown, r.buf)
			r.buf = grown
		}
		got, err := r.source.Read(r.buf[r.filled:])
		r.filled, r.lastRead = r.filled+got, got
		if err != nil && r.filled-r.next < n {
			if err == io.EOF && r.filled > r.next {
				return io.ErrUnexpectedEOF
			}
			return err
		}
	}
	return nil
}
