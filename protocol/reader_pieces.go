package protocol

import (
	"encoding/binary"
	"errors"
	"io"
)

// PieceSize is the length of each piece of a divided message but the last.
const PieceSize = 64 << 10

// Divide has Next return a CopyData message in pieces if its body is longer than PieceSize, and divisible accepts its
// first piece. So the buffer need not grow with such a message. From now on a read takes up to size bytes.
func (r *Reader) Divide(size int, divisible func(first []byte) bool) {
	r.divisible, r.size = divisible, max(size, headerLen+PieceSize)
	buf := make([]byte, max(r.size, r.filled))
	copy(buf, r.buf[:r.filled])
	r.buf = buf
}

// Piece describes the body that Next returned last. continued says that it goes on with the body before it, and missing
// is how many bytes of its message are still to come.
func (r *Reader) Piece() (continued bool, missing int) { return r.missingBefore > 0, r.missing }

// nextPiece consumes the next piece, unless the next message is not divided.
func (r *Reader) nextPiece() (piece []byte, divided bool, err error) {
	r.missingBefore = r.missing
	header, length := 0, int64(r.missing)
	if r.missing == 0 {
		if err := r.fill(headerLen); err != nil {
			return nil, false, err
		}
		header, length = headerLen, int64(binary.BigEndian.Uint32(r.buf[r.next+1:]))-4
		if length <= PieceSize || length > int64(r.limit) || MessageType(r.buf[r.next]) != MsgCopyData {
			return nil, false, nil
		}
	}
	size := header + int(min(length, PieceSize))
	if err := r.fill(size); errors.Is(err, io.EOF) {
		return nil, false, io.ErrUnexpectedEOF
	} else if err != nil {
		return nil, false, err
	}
	piece = r.buf[r.next+header : r.next+size : r.next+size]
	if r.missing == 0 && !r.divisible(piece) {
		return nil, false, nil
	}
	r.last, r.next, r.missing = r.next, r.next+size, int(length)-len(piece)
	return piece, true, nil
}
