package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// Client is a replication connection that shows each message as a line of
// text, so that the relay's can be compared with PostgreSQL's.
type Client struct {
	*pgconn.HijackedConn
	w *World
	// lastRead is what the Frontend's last read brought. Whatever that has not returned yet is at its end.
	lastRead []byte
	// WAL has the bytes that physical streams have brought, and Keepalives the keepalives of any stream.
	WAL        []byte
	Keepalives []protocol.Keepalive
	// Changes are the messages of a logical stream, which adds nothing to WAL.
	Changes []protocol.XLogData
	logical bool
	// Statuses are the answers to requests for the primary's status.
	Statuses []protocol.PrimaryStatus
	// Error is the last ErrorResponse received.
	Error pgproto3.ErrorResponse
}

// Closed is the line that Next and Read return when the connection has ended.
const Closed = "closed"

// TryConnect opens a physical replication connection as Role. The options override those of Conninfo.
func (w *World) TryConnect(e Endpoint, options ...string) (*Client, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx, Conninfo(e)+" replication=true sslmode=disable "+strings.Join(options, " "))
	if err != nil {
		return nil, err
	}
	for range 3 { // SyncConn's empty query is refused, but still drains what pgconn has buffered.
		if conn.SyncConn(ctx) == nil {
			break
		}
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return nil, err
	}
	c := &Client{HijackedConn: hijacked, w: w}
	c.Frontend = pgproto3.NewFrontend(source{c}, c.Conn)
	w.t.Cleanup(c.Close)
	return c, nil
}

// source is a client's socket as its Frontend reads it.
type source struct{ client *Client }

func (s source) Read(p []byte) (int, error) {
	n, err := s.client.Conn.Read(p)
	s.client.lastRead = p[:n]
	return n, err
}

// Connect is TryConnect for a login that must succeed.
func (w *World) Connect(e Endpoint, options ...string) *Client {
	w.t.Helper()
	c, err := w.TryConnect(e, options...)
	w.Must(err)
	return c
}

// Dial opens a socket and sends nothing.
func (w *World) Dial(e Endpoint) *Client {
	w.t.Helper()
	conn, err := net.Dial("tcp", Address(e))
	w.Must(err)
	c := &Client{w: w, HijackedConn: &pgconn.HijackedConn{Conn: conn, Frontend: pgproto3.NewFrontend(conn, conn)}}
	w.t.Cleanup(c.Close)
	return c
}

// Close closes the socket without sending a Terminate message.
func (c *Client) Close() { _ = c.Conn.Close() }

// Write sends raw bytes, which need not be a valid message.
func (c *Client) Write(data []byte) {
	c.w.t.Helper()
	_, err := c.Conn.Write(data)
	c.w.Must(err)
}

// Send encodes messages and sends them in one write.
func (c *Client) Send(messages ...pgproto3.Message) {
	c.w.t.Helper()
	c.Write(protocol.Append(nil, messages...))
}

// Run sends a command as a simple query, and returns the answer as Read does.
func (c *Client) Run(format string, args ...any) string {
	c.w.t.Helper()
	command := fmt.Sprintf(format, args...)
	c.logical = strings.Contains(command, "LOGICAL")
	c.Send(&pgproto3.Query{String: command})
	return c.Read()
}

// Read receives messages until the server waits for the client or hangs up. It returns their lines, joined by "; ".
func (c *Client) Read() string {
	c.w.t.Helper()
	var lines []string
	for {
		line := c.Next()
		lines = append(lines, line)
		if line == "ready" || line == "copy both" || line == Closed || line == "sasl" {
			return strings.Join(lines, "; ")
		}
	}
}

// Start runs START_REPLICATION with the given arguments, and fails the scenario unless a stream begins.
func (c *Client) Start(format string, args ...any) *Client {
	c.w.t.Helper()
	if got := c.Run("START_REPLICATION "+format, args...); got != "copy both" {
		c.w.t.Fatalf("START_REPLICATION %s: %s (%s)", fmt.Sprintf(format, args...), got, c.Error.Message)
	}
	return c
}

// Next returns the next message that is neither WAL nor a keepalive.
func (c *Client) Next() string {
	c.w.t.Helper()
	for {
		if line := c.receive(); line != "" {
			return line
		}
	}
}

// ReadUntil takes in WAL and keepalives until a condition holds.
func (c *Client) ReadUntil(holds func() bool) {
	c.w.t.Helper()
	for !holds() {
		if line := c.receive(); line != "" {
			c.w.t.Fatalf("the stream ended: %s (%s)", line, c.Error.Message)
		}
	}
}

// Report sends hot standby feedback and a status update, and waits for the keepalive that answers the update.
func (c *Client) Report(status protocol.StandbyStatus, horizon protocol.Horizon) {
	c.w.t.Helper()
	status.ReplyRequested, c.Keepalives = true, nil
	c.Write(status.Append(horizon.Append(nil, time.Now()), time.Now()))
	c.ReadUntil(func() bool { return len(c.Keepalives) > 0 && !c.Keepalives[len(c.Keepalives)-1].ReplyRequested })
}

// Cancel asks e to cancel this connection's command, using key as the secret. It waits until e has handled the request.
func (c *Client) Cancel(e Endpoint, key []byte) {
	c.w.t.Helper()
	other := c.w.Dial(e)
	other.Send(&pgproto3.CancelRequest{ProcessID: c.PID, SecretKey: key})
	if got := other.Next(); got != Closed {
		c.w.t.Fatalf("a cancel request was answered: %s", got)
	}
}

// receive reads one message and returns its line. It records WAL, changes and keepalives, and returns "" for them.
func (c *Client) receive() string {
	c.w.t.Helper()
	_ = c.Conn.SetReadDeadline(time.Now().Add(Patience))
	message, err := c.Frontend.Receive()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.w.t.Fatalf("gave up waiting for a message")
	}
	if err != nil {
		return Closed
	}
	switch m := message.(type) {
	case *pgproto3.CopyData:
		c.takeIn(m.Data)
		return ""
	case *pgproto3.ErrorResponse:
		c.Error = *m
	}
	return describe(message)
}

func (c *Client) takeIn(body []byte) {
	if keepalive, err := protocol.ParseKeepalive(body); err == nil {
		c.Keepalives = append(c.Keepalives, keepalive)
		return
	}
	if status, err := protocol.ParsePrimaryStatus(body); err == nil {
		c.Statuses = append(c.Statuses, status)
		return
	}
	m, err := protocol.ParseXLogData(body)
	c.w.Must(err)
	if c.logical {
		m.Data = bytes.Clone(m.Data)
		c.Changes = append(c.Changes, m)
		return
	}
	if len(m.Data) > protocol.MaxWALPayload || m.ServerEnd < m.End() {
		c.w.t.Fatalf("%d bytes of WAL at %s, with the server's end at %s", len(m.Data), m.Start, m.ServerEnd)
	}
	c.WAL = append(c.WAL, m.Data...)
}

func describe(message pgproto3.BackendMessage) string {
	var items []string
	switch m := message.(type) {
	case *pgproto3.RowDescription:
		for _, f := range m.Fields {
			items = append(items, fmt.Sprintf("%s:%d/%d", f.Name, f.DataTypeOID, f.DataTypeSize))
		}
		return "columns " + strings.Join(items, " ")
	case *pgproto3.DataRow:
		for _, value := range m.Values {
			if value == nil {
				value = []byte("NULL")
			}
			items = append(items, string(value))
		}
		return "row " + strings.Join(items, "|")
	case *pgproto3.CommandComplete:
		return "complete " + string(m.CommandTag)
	case *pgproto3.ErrorResponse:
		return m.Severity + " " + m.Code
	case *pgproto3.NegotiateProtocolVersion:
		return fmt.Sprintf("negotiate %#x %v", m.NewestMinorProtocol, m.UnrecognizedOptions)
	case *pgproto3.AuthenticationSASL:
		return "sasl"
	case *pgproto3.CopyBothResponse:
		return "copy both"
	case *pgproto3.CopyDone:
		return "copy done"
	case *pgproto3.ReadyForQuery:
		return "ready"
	}
	return fmt.Sprintf("%T", message)
}
