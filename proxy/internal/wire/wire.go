// Package wire carries protocol messages over a socket, for either side of the relay.
//
// Reads can be interrupted and resumed without losing a byte, and cost no context
// or allocation per message.
package wire

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// ErrSilent says that the peer sent nothing for as long as a read was willing to wait.
var ErrSilent = errors.New("timed out waiting for the peer")

// Conn is a connection that carries protocol messages. One goroutine at a time may read; any may write.
type Conn struct {
	*protocol.Reader
	source *source
	// raw is the socket beneath any encryption. Deadlines are set on it.
	raw net.Conn
	// secure and records are nil without TLS.
	secure *tls.Conn
	// unsentLimit is what LimitUnsent has set, or zero.
	unsentLimit int

	writeMu sync.Mutex
	records *bufio.Writer
	// compresses says that CompressAfter has been called.
	compresses bool
	// vector and pair save each write an allocation.
	vector net.Buffers
	pair   [2][]byte
}

// closeTime is how long Close waits for room in the socket to send TLS's closing alert.
const closeTime = 100 * time.Millisecond

// New wraps a socket. See protocol.NewReader for the sizes.
func New(socket net.Conn, bufferSize, messageLimit int) *Conn {
	s := &source{from: socket, ctx: context.Background()}
	c := &Conn{Reader: protocol.NewReader(s, bufferSize, messageLimit), source: s, raw: socket}
	if secure, is := socket.(*tls.Conn); is {
		c.raw = secure.NetConn()
		c.encrypt(secure)
	}
	return c
}

// BindReads makes reads fail with the context's cause once ctx ends. If silence is not zero, a read also fails with
// ErrSilent after waiting that long. The returned function restores the previous binding.
func (c *Conn) BindReads(ctx context.Context, silence time.Duration) (restore func()) {
	before, silenceBefore := c.source.ctx, c.source.silence
	c.source.ctx, c.source.silence = ctx, silence
	stop := context.AfterFunc(ctx, func() { _ = c.raw.SetReadDeadline(time.Unix(1, 0)) })
	return func() {
		stop()
		c.source.ctx, c.source.silence = before, silenceBefore
	}
}

// source reads from the socket under the binding that BindReads has set.
type source struct {
	from    net.Conn
	ctx     context.Context
	silence time.Duration
	// deadline is the last one that a read has set.
	deadline time.Time
	// frames is nil unless the peer compresses.
	frames *frameReader
}

func (s *source) Read(p []byte) (int, error) {
	if s.frames != nil {
		return s.frames.read(p, s.readSocket)
	}
	return s.readSocket(p)
}

func (s *source) readSocket(p []byte) (int, error) {
	var due time.Time
	if s.silence > 0 {
		due = time.Now().Add(s.silence)
	}
	// Setting a deadline costs as much as a small read. So an earlier one stays until it has passed.
	for stale := s.deadline.IsZero() != due.IsZero() || due.Before(s.deadline); ; stale = true {
		// The deadline is set before the context is checked. If the context ends after the check, the deadline that
		// interrupts the read replaces this one, and not the other way round.
		if stale {
			if err := s.from.SetReadDeadline(due); err != nil {
				return 0, err
			}
			s.deadline = due
		}
		if s.ctx.Err() != nil {
			return 0, context.Cause(s.ctx)
		}
		n, err := s.from.Read(p)
		switch {
		case n > 0 || !errors.Is(err, os.ErrDeadlineExceeded):
			return n, err
		case s.silence > 0 && !time.Now().Before(due):
			return 0, ErrSilent
		}
		// The read met an earlier deadline, or was interrupted for a context of this binding or an earlier one.
	}
}

// Write sends whole messages, in one system call where it can. After an error the
// connection is closed, since a part of a message may have gone out.
func (c *Conn) Write(buffers ...[]byte) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.compresses {
		return c.writeFramesLocked(buffers)
	}
	return c.writeLocked(buffers)
}

func (c *Conn) writeLocked(buffers [][]byte) (err error) {
	switch {
	case c.secure != nil:
		err = c.writeRecords(buffers)
	case len(buffers) == 1:
		_, err = c.raw.Write(buffers[0])
	default:
		c.vector = append(c.pair[:0], buffers...)
		_, err = c.vector.WriteTo(c.raw)
	}
	if err != nil {
		c.Close()
	}
	return err
}

// Send encodes and writes messages.
func (c *Conn) Send(messages ...pgproto3.Message) error {
	return c.Write(protocol.Append(nil, messages...))
}

// LimitWrites makes writes fail once grace has passed, including a write that is blocked now.
func (c *Conn) LimitWrites(grace time.Duration) { _ = c.raw.SetWriteDeadline(time.Now().Add(grace)) }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.raw.RemoteAddr() }

// Close ends the connection and any read or write on it. It may be called again.
func (c *Conn) Close() {
	if c.secure != nil {
		defer time.AfterFunc(closeTime, func() { _ = c.raw.Close() }).Stop()
		_ = c.secure.Close()
	}
	_ = c.raw.Close()
}

// Gone reports whether err only says that the connection is over.
func Gone(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}
