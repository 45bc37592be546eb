package upstream

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

// silentServer admits anybody and answers no command. It calls asked for each command, and canceled for each cancel
// request.
func silentServer(t *testing.T, asked, canceled func()) *Dialer {
	port := listen(t, func(socket net.Conn) {
		backend := pgproto3.NewBackend(socket, socket)
		first, err := backend.ReceiveStartupMessage()
		if _, is := first.(*pgproto3.CancelRequest); is {
			canceled()
			return
		}
		backend.Send(&pgproto3.AuthenticationOk{})
		backend.Send(&pgproto3.BackendKeyData{ProcessID: 1, SecretKey: []byte("four")})
		backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
		for err == nil && backend.Flush() == nil {
			var m pgproto3.FrontendMessage
			m, err = backend.Receive()
			if query, is := m.(*pgproto3.Query); is && query.String == "-- ping" { // From pgconn's SyncConn.
				backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
			} else if is {
				asked()
			}
		}
	})
	return newDialer(t, "host=127.0.0.1 port=%d user=relay sslmode=disable", port)
}

func TestAbandonedWaitIsCanceled(t *testing.T) {
	for name, wait := range map[string]func(context.Context, *Conn) error{
		"a drop":       func(ctx context.Context, c *Conn) error { return c.DropSlotWhenIdle(ctx, "s") },
		"a new slot":   func(ctx context.Context, c *Conn) error { return c.CreateTemporaryLogicalSlot(ctx, "s") },
		"on a standby": func(ctx context.Context, c *Conn) error { return c.CreateSeed(ctx, "s") },
		"out of patience": func(ctx context.Context, c *Conn) error {
			_, err := c.execWaiting(context.WithoutCancel(ctx), time.Millisecond, "SELECT")
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, giveUp := context.WithCancel(t.Context())
			defer giveUp()
			canceled := make(chan struct{})
			conn, err := silentServer(t, giveUp, func() { close(canceled) }).Dial(t.Context(), ForControl)
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if wait(ctx, conn) == nil {
				t.Fatal("the command succeeded without an answer")
			}
			select {
			case <-canceled:
			case <-time.After(10 * time.Second):
				t.Error("the command was left waiting on the server")
			}
		})
	}
}

func TestSurrenderLeavesNoDeadline(t *testing.T) {
	conn, err := silentServer(t, func() {}, func() {}).Dial(t.Context(), ForControl)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if err := conn.hijacked.Conn.SetReadDeadline(time.Now()); err != nil { // As that of the last read, some time later.
		t.Fatal(err)
	}
	surrendered, err := conn.Surrender()
	if err == nil {
		err = surrendered.Ping(t.Context())
	}
	if err != nil {
		t.Error(err)
	}
}
