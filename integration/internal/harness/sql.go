package harness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
)

// Session is an SQL connection.
type Session struct{ Conn *pgconn.PgConn }

func (s *Server) connect() (*Session, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx, fmt.Sprintf("host=127.0.0.1 port=%d user=%s dbname=%s sslmode=disable",
		s.Port(), Superuser, cmp.Or(s.database, "postgres")))
	return &Session{Conn: conn}, err
}

// In returns a handle on the same server whose SQL runs in another database.
func (s *Server) In(database string) *Server {
	other := *s
	other.database = database
	return &other
}

// Login opens an ordinary connection as Role. Its options override Conninfo's.
func (w *World) Login(e Endpoint, options ...string) *Session {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx, DatabaseConninfo(e)+" sslmode=disable "+strings.Join(options, " "))
	w.Must(err)
	session := &Session{Conn: conn}
	w.t.Cleanup(session.close)
	return session
}

// ClientArgs returns the arguments that connect one of PostgreSQL's programs to the server as the superuser.
func (s *Server) ClientArgs() []string {
	return []string{"--host", "127.0.0.1", "--port", fmt.Sprint(s.Port()), "--username", Superuser}
}

// Session opens a superuser's connection that lasts as long as the scenario.
func (s *Server) Session() *Session {
	s.w.t.Helper()
	session, err := s.connect()
	s.w.Must(err)
	s.w.t.Cleanup(session.close)
	return session
}

func (s *Session) close() { _ = s.Conn.Close(context.Background()) }

// Try runs statements and returns the last one's rows, as psql --no-align prints them.
func (s *Session) Try(sql string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	results, err := s.Conn.Exec(ctx, sql).ReadAll()
	if err != nil {
		return "", fmt.Errorf("%s: %w", sql, err)
	}
	var rows []string
	for _, row := range results[len(results)-1].Rows {
		rows = append(rows, string(bytes.Join(row, []byte("|"))))
	}
	return strings.Join(rows, "\n"), nil
}

// Try runs statements as Session.Try does, on a new connection of the superuser.
func (s *Server) Try(sql string) (string, error) {
	session, err := s.connect()
	if err != nil {
		return "", err
	}
	defer session.close()
	return session.Try(sql)
}

// Exec is Try for statements that must succeed.
func (s *Server) Exec(sql string) string {
	s.w.t.Helper()
	rows, err := s.Try(sql)
	s.w.Must(err)
	return rows
}

// Expect fails the scenario unless a query returns want now.
func (s *Server) Expect(sql, want string) {
	s.w.t.Helper()
	s.w.Must(s.check(sql, want))
}

// Await repeats a query until it returns want.
func (s *Server) Await(sql, want string) {
	s.w.t.Helper()
	s.w.Eventually(func() error { return s.check(sql, want) })
}

func (s *Server) check(sql, want string) error {
	got, err := s.Try(sql)
	if err == nil && got != want {
		return fmt.Errorf("%s: got %q, want %q", sql, got, want)
	}
	return err
}

// LSN runs a query that returns one LSN, and parses the result.
func (s *Server) LSN(sql string) protocol.LSN {
	s.w.t.Helper()
	lsn, err := protocol.ParseLSN(s.Exec(sql))
	s.w.Must(err)
	return lsn
}

// Flushed returns the position up to which a primary has flushed its WAL.
func (s *Server) Flushed() protocol.LSN {
	s.w.t.Helper()
	return s.LSN("SELECT pg_current_wal_flush_lsn()")
}

// Insert adds rows to the table t, about 170 bytes of WAL each, and returns the end of the WAL.
func (s *Server) Insert(rows int) protocol.LSN {
	s.w.t.Helper()
	s.Exec(fmt.Sprintf("INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, %d)", rows))
	return s.Flushed()
}

// WriteSegments adds rows to the table t across n switches of the WAL segment, and returns the end of the WAL.
func (s *Server) WriteSegments(n int) protocol.LSN {
	s.w.t.Helper()
	for range n {
		s.Exec("INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, 100); SELECT pg_switch_wal()")
	}
	return s.Insert(1)
}

// RemoveWAL has a primary remove all WAL that no slot holds.
func (s *Server) RemoveWAL() {
	s.w.t.Helper()
	for range 2 {
		s.Exec("SELECT pg_switch_wal(); CHECKPOINT")
	}
}

// Digest is a query for the number of rows in the table t and a checksum of them.
const Digest = "SELECT count(*), sum(hashtext(t::text)) FROM t"

// AwaitEqual waits until a standby has the rows of t that a primary has now.
func (s *Server) AwaitEqual(primary *Server) {
	s.w.t.Helper()
	s.Await(Digest, primary.Exec(Digest))
}

// SlotQuery returns a query for an expression over a slot's row in pg_replication_slots.
func SlotQuery(slot, expression string) string {
	return fmt.Sprintf("SELECT %s FROM pg_replication_slots WHERE slot_name = '%s'", expression, slot)
}

// WriteNoise writes WAL that does not compress, and returns its end.
func (s *Server) WriteNoise(megabytes int) protocol.LSN {
	s.w.t.Helper()
	const sql = `WITH noise AS (SELECT string_agg(sha512(i::text::bytea), '') AS bytes FROM generate_series(1, 16384) i)
		SELECT count(pg_logical_emit_message(false, 'noise', bytes)) FROM noise, generate_series(1, %d)`
	s.Exec(fmt.Sprintf(sql, megabytes))
	return s.Insert(1)
}
