package upstream

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// commandTimeout is how long the upstream may stay silent in a command.
const commandTimeout = 15 * time.Second

// Conn is a connection to the upstream. An error that the upstream sends is
// returned as a *protocol.Error, and unless it is fatal the connection stays usable.
type Conn struct {
	*wire.Conn
	dialer   *Dialer
	server   server
	hijacked *pgconn.HijackedConn
	// unbind frees the connection's reads from the context that it was dialled with.
	unbind func()
	// promoted says that the server has reported the end of recovery since the session began.
	promoted bool
	// forwarded says that the server is a relay, and has passed the latest stream on to its own upstream.
	forwarded bool
	// warned is set whenever a command brings a notice.
	warned bool
	// askedForCompression says that the server may announce frames.
	askedForCompression bool
}

func newConn(ctx context.Context, d *Dialer, reached server, hijacked *pgconn.HijackedConn, bufferSize int) *Conn {
	socket := wire.New(hijacked.Conn, bufferSize, protocol.MaxMessageSize)
	c := &Conn{Conn: socket, dialer: d, server: reached, hijacked: hijacked}
	c.unbind = c.BindReads(ctx, commandTimeout)
	return c
}

// Close sends Terminate if it can, and ends the connection. No goroutine may be reading from it.
func (c *Conn) Close() {
	c.unbind()
	c.LimitWrites(100 * time.Millisecond)
	_ = c.Send(&pgproto3.Terminate{})
	c.Conn.Close()
}

// AwaitWriters waits for goroutines that have been told to stop. One may be stuck writing to a
// stalled link, so after a second it closes the socket.
func (c *Conn) AwaitWriters(writers *sync.WaitGroup) {
	defer time.AfterFunc(time.Second, c.Conn.Close).Stop()
	writers.Wait()
}

// Detach frees the connection from the context that it was dialled with. Its reads then need BindReads.
func (c *Conn) Detach() {
	c.unbind()
	c.unbind = func() {}
}

// Parameters returns the ParameterStatus values from the start of the session.
func (c *Conn) Parameters() map[string]string { return c.hijacked.ParameterStatuses }

// Standby reports whether the server was in recovery at the end of the last command.
func (c *Conn) Standby() bool { return c.Parameters()["in_hot_standby"] == "on" && !c.promoted }

// PID returns the process ID of the upstream's session.
func (c *Conn) PID() uint32 { return c.hijacked.PID }

// MajorVersion returns the upstream's major version.
func (c *Conn) MajorVersion() int { return MajorVersion(c.Parameters()["server_version"]) }

// MajorVersion returns the number at the start of a server_version.
func MajorVersion(serverVersion string) int {
	major, _ := strconv.Atoi(strings.TrimSuffix(serverVersion, strings.TrimLeft(serverVersion, "0123456789")))
	return major
}

// Cancel asks the upstream, over a new connection, to interrupt this session's
// command. It works after Close, too.
func (c *Conn) Cancel(ctx context.Context) error {
	hijacked := *c.hijacked
	conn, err := pgconn.Construct(&hijacked)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, hijacked.Config.ConnectTimeout)
	defer cancel()
	return conn.CancelRequest(ctx)
}

// row is a result row in text form. NULL is the empty string.
type row []string

// Query runs a command and returns its rows.
func (c *Conn) Query(command string) ([][]string, error) {
	if err := c.Send(&pgproto3.Query{String: command}); err != nil {
		return nil, lost(err)
	}
	rows, _, err := c.readResult()
	return rows, err
}

// exec runs a command and returns its last row, if any.
func (c *Conn) exec(command string) (row, error) {
	rows, err := c.Query(command)
	if len(rows) == 0 {
		return nil, err
	}
	return rows[len(rows)-1], err
}

// execWaiting runs a command that may wait on the upstream, and returns its last row. A patience of zero means no
// limit. If the relay gives up it cancels the command: a waiting backend does not notice that its client has gone.
func (c *Conn) execWaiting(ctx context.Context, patience time.Duration, command string) (row, error) {
	defer c.BindReads(ctx, patience)()
	result, err := c.exec(command)
	if err != nil && (ctx.Err() != nil || errors.Is(err, ErrStalled)) {
		_ = c.Cancel(context.WithoutCancel(ctx)) // Nothing else can be done about it.
	}
	return result, err
}

// queryRow runs a command that must return a row with at least so many columns.
func (c *Conn) queryRow(command string, columns int) (row, error) {
	result, err := c.exec(command)
	if err == nil && len(result) < columns {
		return nil, fmt.Errorf("upstream answered %s with %d columns, expected %d", command, len(result), columns)
	}
	return result, err
}

// readResult reads until the upstream is ready for a command, or starts to stream.
func (c *Conn) readResult() (rows [][]string, streaming bool, err error) {
	for {
		m, readErr := c.Next()
		if readErr != nil {
			if err != nil {
				return nil, false, err // The upstream said why it hung up.
			}
			return nil, false, lost(readErr)
		}
		switch m.Type {
		case protocol.MsgDataRow:
			var decoded pgproto3.DataRow
			if err := decoded.Decode(m.Body); err != nil {
				return nil, false, err
			}
			var result row
			for _, value := range decoded.Values {
				result = append(result, string(value))
			}
			rows = append(rows, result)
		case protocol.MsgErrorResponse:
			err = protocol.ParseError(m.Body)
		case protocol.MsgNoticeResponse:
			c.warned = true
		case protocol.MsgParameterStatus:
			c.promoted = c.promoted || string(m.Body) == "in_hot_standby\x00off\x00"
			c.forwarded = c.forwarded || string(m.Body) == ForwardedParameter+"\x00on\x00"
			if c.askedForCompression && string(m.Body) == CompressionRequest {
				c.Decompress()
			}
		case protocol.MsgCopyBothResponse:
			return nil, true, nil
		case protocol.MsgReadyForQuery:
			return rows, false, err
		default:
		}
	}
}

// lost returns the error for a failed read or write. It does not wrap a network error, because a caller that also
// serves a client could take that for the end of the client's connection.
func lost(err error) error {
	switch {
	case wire.Gone(err):
		return protocol.Errorf(protocol.ConnectionFailure, "the upstream closed the connection")
	case errors.Is(err, wire.ErrSilent):
		return ErrStalled
	}
	return err
}

// ErrStalled says that the upstream neither answers nor hangs up.
var ErrStalled error = protocol.Errorf(protocol.ConnectionFailure,
	"the upstream is silent; terminating the connection due to timeout")
