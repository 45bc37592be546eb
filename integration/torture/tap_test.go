//go:build torture

package torture

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// tap is a consumer that checks what it gets. Like a standby or a subscriber, it keeps its own position.
type tap struct {
	*cluster
	slot    string
	path    parts
	logical bool
	delay   time.Duration

	mu sync.Mutex
	// pos is the end of the WAL, or of the last transaction, that it has. It is zero until the slot exists.
	pos      protocol.LSN
	timeline protocol.TimelineID
	// confirmed is the last position that it has reported, and when it asked for that stream.
	confirmed protocol.LSN
	askedAt   time.Time
	problem   error
	// got has the transactions that were not compared with the reference yet, and checked is where those before end.
	got     []transaction
	checked protocol.LSN
}

func (t *tap) state() (pos protocol.LSN, problem error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pos, t.problem
}

func (t *tap) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
}

// reached is for await.
func (t *tap) reached(end protocol.LSN) error {
	pos, problem := t.state()
	return unless(pos >= end, "%s is at %s, and not at %s; its last error: %v", t.slot, pos, end, problem)
}

// create makes the slot, on the primary or through a relay.
func (t *tap) create(conninfo func() string) {
	call := fmt.Sprintf("SELECT pg_create_physical_replication_slot('%s', true)", t.slot)
	if t.logical {
		call = fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", t.slot)
	}
	retry(t.ctx, func() error {
		_, created := ask(t.ctx, conninfo(), call) // An attempt that seemed to fail may have made it.
		text, err := ask(t.ctx, conninfo(), harness.SlotQuery(t.slot, "coalesce(confirmed_flush_lsn, restart_lsn)")+" AND NOT active")
		pos, unparsed := protocol.ParseLSN(text)
		t.update(func() { t.pos, t.checked, t.problem = pos, pos, errors.Join(created, err) })
		return unparsed
	})
}

func (t *tap) run(ctx context.Context) {
	retry(ctx, func() error {
		err := t.stream(ctx)
		t.update(func() { t.problem = err })
		return err
	})
}

// reader checks one connection's messages, and returns the position to confirm.
type reader interface {
	data(pglogrepl.XLogData) (protocol.LSN, error)
	keepalive(sent protocol.LSN) protocol.LSN
}

// stream uses one connection, until it fails. It uses none of the relay's decoders.
func (t *tap) stream(ctx context.Context) error {
	start, mode := t.startWAL, " replication=true"
	if t.logical {
		start, mode = t.startChanges, " replication=database"
	}
	session, hangUp, err := connect(ctx, t.conninfo(t.path)+mode)
	if err != nil {
		return err
	}
	defer hangUp()
	in, command := start()
	t.update(func() { t.confirmed, t.askedAt = 0, time.Now() })
	socket, frontend := session.Conn.Conn(), session.Conn.Frontend()
	send := func(message []byte) { _, _ = socket.Write(message) } // The next read fails too.
	send(protocol.Append(nil, &pgproto3.Query{String: command}))
	for confirmed := protocol.LSN(0); ; {
		_ = socket.SetDeadline(time.Now().Add(2 * timeout))
		message, err := frontend.Receive()
		if err != nil {
			return err
		}
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			return pgconn.ErrorResponseToPgError(m)
		case *pgproto3.CopyDone, *pgproto3.ReadyForQuery:
			return errors.New("the timeline has ended")
		case *pgproto3.CopyBothResponse:
			send(protocol.Horizon{}.Append(nil, time.Now()))
		case *pgproto3.CopyData:
			pos, err := receive(in, m.Data)
			if err != nil {
				t.broken(sameStream, "%s: %v", t.slot, err)
				return err
			}
			if pos > confirmed || m.Data[0] == pglogrepl.PrimaryKeepaliveMessageByteID {
				confirmed = max(confirmed, pos)
				t.update(func() { t.confirmed = confirmed })
				send(protocol.StandbyStatus{Write: confirmed, Flush: confirmed, Apply: confirmed}.Append(nil, time.Now()))
			}
		}
	}
}

func receive(in reader, body []byte) (protocol.LSN, error) {
	if body[0] == pglogrepl.PrimaryKeepaliveMessageByteID {
		m, err := pglogrepl.ParsePrimaryKeepaliveMessage(body[1:])
		return in.keepalive(protocol.LSN(m.ServerWALEnd)), err
	}
	m, err := pglogrepl.ParseXLogData(body[1:])
	if err != nil {
		return 0, err
	}
	return in.data(m)
}
