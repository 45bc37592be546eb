// Package tunnel forwards a client's commands, or its whole session, to the upstream,
// as the client's own role.
//
// Between commands, an upstream session has no answer left to read. A session that is given up in the middle of a
// command is closed, and the client's session ends with it, since its state is gone. Within a command only COPY
// messages are forwarded to the upstream, so that the client's next command cannot bypass the relay.
package tunnel

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// cancelTimeout is how long a cancel request waits for the upstream.
const cancelTimeout = 2 * time.Second

// UnreachableError says that the command was not sent, for want of a connection.
type UnreachableError struct{ error }

func (e UnreachableError) Unwrap() error { return e.error }

// RefusedError is the upstream's error for a command. The client has it already.
type RefusedError struct{ Refusal *protocol.Error }

func (e RefusedError) Error() string { return e.Refusal.Message }

// Filter may change the messages that pass. Its two methods run at the same time.
type Filter interface {
	// Request may send messages of its own ahead of the client's, and wait for Response to get their answers. ahead is nil
	// unless the whole session is forwarded.
	Request(ctx context.Context, m protocol.Message, ahead func(messages []byte) error) protocol.Message
	Response(ctx context.Context, m protocol.Message) (_ protocol.Message, keep bool)
}

// Tunnel is one client's way to the upstream. Only Cancel is safe for concurrent use.
type Tunnel struct {
	Client *wire.Conn
	// Dial opens the upstream session.
	Dial func(context.Context) (*upstream.Conn, error)
	// Filter may be nil.
	Filter Filter
	// Reported is called with each ParameterStatus that the client gets.
	Reported func(name, value string)
	// Streaming, unless it is nil, is called when the upstream begins a stream, before the client learns of that.
	Streaming func()

	// conn is the upstream session, or nil if there is none. busy is that session while it runs a command, or else nil.
	conn *upstream.Conn
	busy atomic.Pointer[upstream.Conn]
	// status is the session's transaction status, or zero.
	status byte
	// pending are the messages that the upstream has sent unasked, and that the client does not have yet.
	pending      []protocol.Message
	pendingBytes int
}

// Connect returns the upstream session, which it opens if there is none.
func (t *Tunnel) Connect(ctx context.Context) (_ *upstream.Conn, err error) {
	if t.conn == nil {
		t.conn, err = t.Dial(ctx)
	}
	switch {
	case err == nil:
		return t.conn, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case protocol.CodeOf(err).Transient() && !upstream.Denied(err):
		return nil, UnreachableError{err}
	}
	return nil, err
}

// Open reports whether there is an upstream session.
func (t *Tunnel) Open() bool { return t.conn != nil }

// Status returns the transaction status for a ReadyForQuery.
func (t *Tunnel) Status() byte {
	if t.status == 0 {
		return 'I'
	}
	return t.status
}

// Close ends the upstream session, if there is one.
func (t *Tunnel) Close() {
	if t.conn != nil {
		t.conn.Close()
		t.conn, t.status = nil, 0
	}
}

// Cancel interrupts the upstream's command, and reports whether there was one.
func (t *Tunnel) Cancel(ctx context.Context) bool {
	conn := t.busy.Load()
	if conn != nil {
		cancelOn(ctx, conn)
	}
	return conn != nil
}

func cancelOn(ctx context.Context, conn *upstream.Conn) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
	defer cancel()
	_ = conn.Cancel(ctx) // The protocol has no reply to a cancel request.
}

// Forward runs a command and passes on all that the two sides send, except the
// ReadyForQuery. The upstream session stays open until Close.
func (t *Tunnel) Forward(ctx context.Context, command string) error {
	conn, err := t.Connect(ctx)
	if err != nil {
		return err
	}
	query := protocol.Message{Type: protocol.MsgQuery, Body: append([]byte(command), 0)}
	if t.Filter != nil {
		query = t.Filter.Request(ctx, query, nil)
	}
	err = send(ctx, conn, query, t.takeCopyData()...)
	if err == nil {
		err = t.exchange(ctx, conn, false)
	}
	if refused, ok := errors.AsType[RefusedError](err); err == nil || ok && !refused.Refusal.Fatal {
		return err
	}
	return t.abandon(ctx, err)
}

// takeCopyData consumes and returns the CopyData messages that have come with the client's command. They must go in one
// write with it, or the reports of upstream.Stream.AcknowledgeUnseen would count as a synchronous standby's.
func (t *Tunnel) takeCopyData() (messages []byte) {
	for t.Client.Ready() {
		m, err := t.Client.Next()
		if err != nil {
			break // The next read fails too.
		}
		if m.Type != protocol.MsgCopyData {
			t.Client.Unread()
			break
		}
		messages = m.Append(messages)
	}
	return messages
}

// send writes a message to the upstream, and any bytes that follow it. It closes the connection if ctx ends first,
// since a long message blocks while the upstream does not read.
func send(ctx context.Context, conn *upstream.Conn, m protocol.Message, following ...byte) error {
	stop := context.AfterFunc(ctx, conn.Conn.Close)
	err := conn.Write(m.AppendHeader(nil), m.Body, following)
	interrupted := !stop()
	switch {
	case interrupted:
		return context.Cause(ctx)
	case err != nil:
		return lost(err)
	}
	return nil
}

// abandon ends the upstream session in the middle of a command, and returns the error that ends the client's session.
func (t *Tunnel) abandon(ctx context.Context, cause error) error {
	cancelOn(ctx, t.conn) // The command may be waiting for something other than its socket.
	t.Close()
	if code := protocol.CodeOf(cause); code != "" && !protocol.Describe(cause).Fatal {
		return protocol.Fatalf(code, "%v", cause) // The session's state is gone.
	}
	return cause
}

// Pipe passes on all messages until either side ends the session. There must be an upstream session.
func (t *Tunnel) Pipe(ctx context.Context) error { return t.exchange(ctx, t.conn, true) }

// exchange passes messages both ways: for the whole session if whole is set, and otherwise for one command.
func (t *Tunnel) exchange(ctx context.Context, conn *upstream.Conn, whole bool) error {
	t.busy.Store(conn)
	defer t.busy.Store(nil)
	ctx, stop := context.WithCancelCause(ctx)
	var pump sync.WaitGroup
	pump.Go(func() {
		if err := t.copyFromClient(ctx, conn, whole); err != nil {
			stop(err)
		}
	})
	complete, err := t.copyToClient(ctx, conn, whole)
	stop(nil)
	if !complete {
		conn.Conn.Close() // The pump may be stuck writing.
	}
	pump.Wait()
	return err
}

// copyToClient passes on the upstream's messages. complete says that it read the command's ReadyForQuery. It has no
// timeout, because a command may be silent for any length of time.
func (t *Tunnel) copyToClient(ctx context.Context, conn *upstream.Conn, whole bool) (complete bool, err error) {
	defer conn.BindReads(ctx, 0)()
	out, refusal := batch{to: t.Client}, (*protocol.Error)(nil)
	for {
		m, err := conn.Next()
		switch {
		case err != nil && refusal != nil && refusal.Fatal:
			return false, RefusedError{refusal}
		case err != nil && ctx.Err() != nil:
			return false, context.Cause(ctx)
		case err != nil:
			return false, lost(err)
		}
		m, keep := t.response(ctx, m)
		if keep && m.Type == protocol.MsgErrorResponse {
			refusal = protocol.ParseError(m.Body)
		}
		if m.Type == protocol.MsgReadyForQuery && len(m.Body) == 1 && !whole {
			t.status = m.Body[0]
			err = out.flush()
			if err == nil && refusal != nil {
				err = RefusedError{refusal}
			}
			return true, err
		}
		if keep {
			err = out.add(m)
		}
		if err == nil && !conn.Ready() {
			err = out.flush()
		}
		if err != nil {
			return false, err
		}
	}
}

// response returns what the client gets in place of a message of the upstream's.
func (t *Tunnel) response(ctx context.Context, m protocol.Message) (_ protocol.Message, keep bool) {
	if m.Type == protocol.MsgParameterStatus {
		var status pgproto3.ParameterStatus
		if status.Decode(m.Body) == nil {
			t.Reported(status.Name, status.Value)
		}
	}
	if m.Type == protocol.MsgCopyBothResponse && t.Streaming != nil {
		t.Streaming()
	}
	if t.Filter == nil {
		return m, true
	}
	return t.Filter.Response(ctx, m)
}

// copyFromClient passes on the client's messages. Unless whole is set it stops at the first that is not part of a
// COPY, so that the next command does not bypass the relay.
func (t *Tunnel) copyFromClient(ctx context.Context, conn *upstream.Conn, whole bool) error {
	defer t.Client.BindReads(ctx, 0)()
	// A failed write is not reported here: copyToClient reads the reason from the upstream.
	out := batch{to: conn.Conn}
	defer func() { _ = out.flush() }()
	ahead := func(messages []byte) error {
		if err := out.flush(); err != nil {
			return err
		}
		return conn.Write(messages)
	}
	for {
		m, err := t.Client.Next()
		switch {
		case err != nil:
			return err
		case m.Type == protocol.MsgTerminate:
			t.Client.Unread()
			_ = out.add(m)
			return io.EOF
		case whole:
			m = t.Filter.Request(ctx, m, ahead)
		case m.Type != protocol.MsgCopyData && m.Type != protocol.MsgCopyDone && m.Type != protocol.MsgCopyFail:
			t.Client.Unread()
			return nil
		}
		err = out.add(m)
		if err == nil && !t.Client.Ready() {
			err = out.flush()
		}
		if err != nil {
			return nil
		}
	}
}

func lost(err error) error {
	return protocol.Fatalf(protocol.ConnectionFailure, "lost the connection to the upstream").
		WithDetail("The cause is: %v.", err)
}
