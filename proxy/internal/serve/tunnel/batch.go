package tunnel

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// batchSize is the most bytes that a batch copies before it writes.
const batchSize = 64 << 10

// batch gathers small messages into one write.
type batch struct {
	to  *wire.Conn
	buf []byte
}

func (b *batch) add(m protocol.Message) error {
	if len(b.buf)+len(m.Body) < batchSize {
		b.buf = m.Append(b.buf)
		return nil
	}
	head := m.AppendHeader(b.buf)
	b.buf = head[:0]
	return b.to.Write(head, m.Body)
}

func (b *batch) flush() error {
	if len(b.buf) == 0 {
		return nil
	}
	out := b.buf
	b.buf = b.buf[:0]
	return b.to.Write(out)
}
