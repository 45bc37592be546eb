//go:build torture

package torture

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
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
	// text says that a logical tap has test_decoding.
	text bool
	// own is the reference of a tap with publications of its own.
	own *reference
	// streams says that it asks for streaming, and streamed counts the commits of the transactions that it so got.
	streams  bool
	streamed atomic.Int64
	delay    time.Duration
	// archives says that the tap replays nothing, so that no commit under remote_apply waits for it.
	archives bool

	mu sync.Mutex
	// pos is the end of the WAL, or of the last transaction, that the tap has. It is zero until the slot exists.
	pos      protocol.LSN
	timeline protocol.TimelineID
	// confirmed is the last position reported on the current stream, and askedAt is when the tap asked for that stream.
	confirmed protocol.LSN
	askedAt   time.Time
	problem   error
	// got has the transactions that are not compared with the reference yet. checked is the end of the last compared one.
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

// reached returns nil once the tap has everything before end, and until then an error that says where it is.
func (t *tap) reached(end protocol.LSN) error {
	pos, problem := t.state()
	return unless(pos >= end, "%s is at %s, and not at %s; its last error: %v", t.slot, pos, end, problem)
}

// create makes the tap's slot at conninfo, which leads to the primary or to a relay. It retries until the slot exists.
func (t *tap) create(conninfo func() string) {
	call := fmt.Sprintf("SELECT pg_create_physical_replication_slot('%s', true)", t.slot)
	if t.logical {
		call = fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', '%s')", t.slot, t.evidence().plugin)
	}
	retry(t.ctx, func() error {
		_, created := ask(t.ctx, conninfo(), call) // A failed attempt may have made the slot.
		query := harness.SlotQuery(t.slot, "coalesce(confirmed_flush_lsn, restart_lsn)") + " AND NOT active"
		text, err := ask(t.ctx, conninfo(), query)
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

// stream reads and checks one connection's stream until it fails. It decodes with pglogrepl, so that a fault
// in the relay's own decoders cannot hide.
func (t *tap) stream(ctx context.Context) error {
	start, mode := t.startWAL, " replication=true"
	if t.logical {
		start, mode = t.startChanges, " replication=database"
	}
	session, hangUp, err := connect(ctx, t.conninfo(t.path)+mode+" application_name="+t.slot)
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
				t.reports.Store(t.slot, max(confirmed, t.furthestReport(t.slot)))
				send(t.status(confirmed).Append(nil, time.Now()))
			}
		}
	}
}

// status returns the tap's report of a position.
func (t *tap) status(pos protocol.LSN) protocol.StandbyStatus {
	if t.archives {
		return protocol.StandbyStatus{Write: pos, Flush: pos}
	}
	return protocol.StandbyStatus{Write: pos, Flush: pos, Apply: pos}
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
