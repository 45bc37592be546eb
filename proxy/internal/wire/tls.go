package wire

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
)

// maxRecord is the most bytes of data in one TLS record.
const maxRecord = 16 << 10

// StartTLS runs the server's side of a handshake, which may have begun in the bytes that
// are buffered. It must come before any other goroutine writes or closes.
func (c *Conn) StartTLS(ctx context.Context, config *tls.Config) error {
	secure := tls.Server(&replay{Conn: c.raw, first: bytes.NewReader(c.Drain())}, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		return err
	}
	c.encrypt(secure)
	return nil
}

func (c *Conn) encrypt(secure *tls.Conn) {
	c.secure, c.source.from, c.records = secure, secure, bufio.NewWriterSize(secure, maxRecord)
}

// TLS describes the connection's encryption, if it has any.
func (c *Conn) TLS() (state tls.ConnectionState, secure bool) {
	if c.secure == nil {
		return state, false
	}
	return c.secure.ConnectionState(), true
}

// writeRecords writes buffers through TLS. It joins them, so that a message's header does not get a record and a
// system call of its own.
func (c *Conn) writeRecords(buffers [][]byte) error {
	for _, buffer := range buffers {
		_, _ = c.records.Write(buffer) // Flush reports it.
	}
	return c.records.Flush()
}

// replay is a socket whose first bytes have been read already.
type replay struct {
	net.Conn
	first *bytes.Reader
}

func (r *replay) Read(p []byte) (int, error) {
	if n, err := r.first.Read(p); err != io.EOF {
		return n, err
	}
	return r.Conn.Read(p)
}
