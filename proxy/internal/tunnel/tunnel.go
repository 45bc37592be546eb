// Package tunnel forwards a client's command to the upstream, as the client's own role.
package tunnel

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// cancelTimeout is how long an interrupted command waits to tell the upstream.
const cancelTimeout = 2 * time.Second

// UnreachableError says that the command was not sent, for want of a connection.
type UnreachableError struct{ error }

func (e UnreachableError) Unwrap() error { return e.error }

// Tunnel belongs to one client, and is not safe for concurrent use.
type Tunnel struct {
	client          *wire.Conn
	dialer          *upstream.Dialer
	applicationName string
	verify          func(*upstream.Conn) error
	// conn is nil between commands, unless one left something in its session.
	conn *upstream.Conn
}

// New returns a tunnel that has no connection yet. verify may refuse each server that it reaches.
func New(client *wire.Conn, dialer *upstream.Dialer, applicationName string, verify func(*upstream.Conn) error) *Tunnel {
	return &Tunnel{client: client, dialer: dialer, applicationName: applicationName, verify: verify}
}

// Forward runs a command and passes on all that the two sides send, except the
// upstream's error, which it returns, and its ReadyForQuery. The upstream session
// stays open until Close.
func (t *Tunnel) Forward(ctx context.Context, command string) error {
	if t.conn == nil {
		conn, err := t.dialer.DialTunnel(ctx, t.applicationName)
		if ctx.Err() != nil && err != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			return UnreachableError{err}
		}
		if err := t.verify(conn); err != nil {
			conn.Close()
			return err
		}
		t.conn = conn
	}
	conn := t.conn
	if err := conn.Send(&pgproto3.Query{String: command}); err != nil {
		return lost(err)
	}

	copying, stop := context.WithCancelCause(ctx)
	var pump sync.WaitGroup
	pump.Go(func() {
		if err := t.copyFromClient(copying, conn); err != nil {
			stop(err)
		}
	})
	complete, err := t.copyToClient(copying, conn)
	stop(nil)
	if err != nil {
		conn.Conn.Close() // The pump may be stuck writing.
	}
	pump.Wait()
	if !complete {
		// The command may be waiting for something other than its socket.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
		defer cancel()
		_ = conn.Cancel(ctx)
	}
	if err != nil {
		t.Close()
	}
	return err
}

// Open reports whether there is an upstream session.
func (t *Tunnel) Open() bool { return t.conn != nil }

// Close ends the upstream session, if there is one.
func (t *Tunnel) Close() {
	if t.conn != nil {
		t.conn.Close()
		t.conn = nil
	}
}

// copyToClient has no timeout: a base backup is silent for as long as its checkpoint takes.
func (t *Tunnel) copyToClient(ctx context.Context, conn *upstream.Conn) (complete bool, err error) {
	defer conn.BindReads(ctx, 0)()
	var (
		out     []byte
		refusal error
	)
	for {
		m, err := conn.Next()
		switch {
		case err != nil && refusal != nil:
			return true, refusal
		case err != nil && ctx.Err() != nil:
			return false, context.Cause(ctx)
		case err != nil:
			return true, lost(err)
		case m.Type == protocol.MsgErrorResponse:
			refusal = protocol.ParseError(m.Body)
		case m.Type == protocol.MsgReadyForQuery:
			complete = true
		default:
			out = m.Append(out)
		}
		if len(out) > 0 && (complete || !conn.Ready()) {
			if err := t.client.Write(out); err != nil {
				return complete, err
			}
			out = out[:0]
		}
		if complete {
			return true, refusal
		}
	}
}

// copyFromClient forwards COPY messages only, so that no command bypasses the relay's checks.
func (t *Tunnel) copyFromClient(ctx context.Context, conn *upstream.Conn) error {
	defer t.client.BindReads(ctx, 0)()
	var out []byte
	for {
		m, err := t.client.Next()
		if err != nil {
			return err
		}
		switch m.Type {
		case protocol.MsgCopyData, protocol.MsgCopyDone, protocol.MsgCopyFail:
			// If this fails, the other direction says why.
			if out = m.Append(out[:0]); conn.Write(out) != nil {
				return nil
			}
		case protocol.MsgTerminate:
			t.client.Unread()
			return io.EOF
		default:
			t.client.Unread()
			return nil
		}
	}
}

func lost(err error) error {
	return protocol.Fatalf(protocol.ConnectionFailure, "lost the connection to the upstream").WithDetail("The cause is: %v.", err)
}
