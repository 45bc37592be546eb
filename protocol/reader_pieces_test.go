package protocol

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"
)

func TestLongMessagesComeInPieces(t *testing.T) {
	sizes := rapid.SampledFrom([]int{1, 100, PieceSize - 1, PieceSize, PieceSize + 1, 2 * PieceSize, 5*PieceSize + 7})
	rapid.Check(t, func(t *rapid.T) {
		var (
			stream []byte
			bodies [][]byte
		)
		for _, size := range rapid.SliceOfN(sizes, 1, 5).Draw(t, "sizes") {
			body := bytes.Repeat([]byte("0123456"), size/7+1)[:size]
			body[0] = rapid.SampledFrom([]byte("dw")).Draw(t, "divisible or whole")
			stream, bodies = append(appendHeader(stream, MsgCopyData, size), body...), append(bodies, body)
		}
		// The source also fails once, as at a deadline.
		r := NewReader(iotest.TimeoutReader(iotest.HalfReader(bytes.NewReader(stream))), 100, MaxMessageSize)
		r.Divide(0, func(first []byte) bool { return first[0] == 'd' })
		for _, want := range bodies {
			for got := []byte{}; len(got) < len(want); {
				m, err := r.Next()
				if errors.Is(err, iotest.ErrTimeout) {
					continue
				}
				if err == nil && rapid.Bool().Draw(t, "unread") {
					r.Unread()
					continue
				}
				continued, missing := r.Piece()
				first := len(got) == 0
				got = append(got, m.Body...)
				if err != nil || continued == first || missing != len(want)-len(got) || !bytes.HasPrefix(want, got) ||
					want[0] == 'd' && len(m.Body) > PieceSize || want[0] == 'w' && missing > 0 {
					t.Fatalf("got %d of %d bytes, with %d missing, and the error %v", len(got), len(want), missing, err)
				}
			}
		}
	})
}

func TestAStreamThatEndsBetweenTwoPiecesIsCutShort(t *testing.T) {
	stream := append(appendHeader(nil, MsgCopyData, 2*PieceSize), make([]byte, PieceSize)...)
	r := NewReader(bytes.NewReader(stream), 100, MaxMessageSize)
	r.Divide(0, func([]byte) bool { return true })
	_, first := r.Next()
	if _, second := r.Next(); first != nil || !errors.Is(second, io.ErrUnexpectedEOF) {
		t.Errorf("the errors are %v and %v", first, second)
	}
}
