// Package tablediff finds and mends the differences between a published table and its copy on a subscriber. It knows
// nothing of slots: the caller gives the two sessions snapshots that stand for the same moment.
//
// Each server sums up the hashes of its rows by ranges of their keys' hashes, which no collation affects. The primary's
// rows of the ranges that differ go into a temporary table on the subscriber, and so take on its types. They are
// matched there by their text. So two servers that hash a value differently cost time, and give no false difference.
package tablediff

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
)

// Session is a connection to the primary or to the subscriber. Its errors say which.
type Session struct {
	conn *pgconn.PgConn
	side string
}

// Pair is the two sessions of a comparison.
type Pair struct{ Primary, Subscriber *Session }

// NewSession takes a connection over. side names its server in errors.
func NewSession(conn *pgconn.PgConn, side string) *Session { return &Session{conn: conn, side: side} }

// Close ends the session, and with it any transaction.
func (s *Session) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = s.conn.Close(ctx) // The socket is closed in any case.
}

// Exec runs statements.
func (s *Session) Exec(ctx context.Context, format string, args ...any) error {
	return s.Failure(ctx, s.conn.Exec(ctx, fmt.Sprintf(format, args...)).Close())
}

// Rows runs statements, and returns the rows of the last. NULL is the empty string.
func (s *Session) Rows(ctx context.Context, format string, args ...any) (rows [][]string, _ error) {
	results, err := s.conn.Exec(ctx, fmt.Sprintf(format, args...)).ReadAll()
	if err != nil {
		return nil, s.Failure(ctx, err)
	}
	for _, values := range results[len(results)-1].Rows {
		row := make([]string, len(values))
		for i, value := range values {
			row[i] = string(value)
		}
		rows = append(rows, row)
	}
	return rows, nil
}

// Value returns the first value of the last statement's result, or "" if that has no row.
func (s *Session) Value(ctx context.Context, format string, args ...any) (string, error) {
	rows, err := s.Rows(ctx, format, args...)
	if len(rows) == 0 {
		return "", err
	}
	return rows[0][0], nil
}

// Records runs a query, and decodes each row into the fields that its columns name.
func Records[T any](ctx context.Context, s *Session, format string, args ...any) ([]T, error) {
	rows, err := s.Rows(ctx, "SELECT to_json(r.*) FROM (%s) r", fmt.Sprintf(format, args...))
	records := make([]T, len(rows))
	for i, row := range rows {
		err = errors.Join(err, json.Unmarshal([]byte(row[0]), &records[i]))
	}
	return records, err
}

// Failure words an error of the session's connection, or returns nil for nil.
func (s *Session) Failure(ctx context.Context, err error) error {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case refused:
		return &protocol.Error{
			Code: protocol.SQLState(refusal.Code), Message: "on the " + s.side + ": " + refusal.Message, Hint: refusal.Hint,
		}
	}
	return protocol.Errorf(protocol.ConnectionFailure, "lost the connection to the %s: %v", s.side, err)
}

// commonSettings make both servers write values alike, keep other people's code off the search path, and let no timeout
// end a long snapshot. With row_security off, a policy that would hide rows is an error.
const commonSettings = `SELECT pg_catalog.set_config('search_path', '', false);
	SELECT set_config(name, value, false) FROM (VALUES ('DateStyle', 'ISO, MDY'), ('IntervalStyle', 'postgres'),
		('extra_float_digits', '3'), ('lc_monetary', 'C'), ('standard_conforming_strings', 'on'), ('array_nulls', 'on'),
		('quote_all_identifiers', 'off'), ('xmloption', 'content'), ('client_encoding', 'UTF8'), ('row_security', 'off'),
		('statement_timeout', '0'), ('lock_timeout', '0'), ('idle_in_transaction_session_timeout', '0'),
		('idle_session_timeout', '0'), ('transaction_timeout', '0'), ('default_transaction_read_only', 'off'),
		('default_transaction_isolation', 'read committed'), ('client_min_messages', 'error'), ('jit', 'off'),
		('work_mem', '32MB'), ('client_connection_check_interval', '2s')) wanted (name, value)
	WHERE current_setting(name, true) IS NOT NULL`

// Prepare gives a session the settings that all of this package needs.
func (s *Session) Prepare(ctx context.Context) error { return s.Exec(ctx, commonSettings) }

// Align has both sessions write values as the slot's stream does, which shows where a column's type differs between the
// two servers. settings are the stream's, or nil if they are not known.
func (p Pair) Align(ctx context.Context, settings map[string]string) error {
	for _, name := range []string{"timezone", "bytea_output"} {
		value, err := p.Primary.Value(ctx,
			"SELECT set_config('%[1]s', coalesce(nullif(%s, ''), current_setting('%[1]s')), false)",
			name, protocol.QuoteText(settings[name]))
		if err == nil {
			err = p.Subscriber.Exec(ctx, "SELECT set_config('%s', %s, false)", name, protocol.QuoteText(value))
		}
		if err != nil {
			return err
		}
	}
	// Bytes of no known encoding travel as they do for the subscription.
	theirs := p.Subscriber.encoding()
	if theirs != sqlASCII && p.Primary.encoding() != sqlASCII {
		return nil
	}
	return p.Both(ctx, "SET client_encoding = "+protocol.QuoteText(theirs))
}

const sqlASCII = "SQL_ASCII"

func (s *Session) encoding() string { return s.conn.ParameterStatus("server_encoding") }

// Both runs a statement on each server.
func (p Pair) Both(ctx context.Context, sql string) error {
	if err := p.Primary.Exec(ctx, "%s", sql); err != nil {
		return err
	}
	return p.Subscriber.Exec(ctx, "%s", sql)
}

// Rollback ends the session's transaction, if it has one. Otherwise the server would log a warning.
func (s *Session) Rollback(ctx context.Context) error {
	if s.conn.TxStatus() == 'I' {
		return nil
	}
	return s.Exec(ctx, "ROLLBACK")
}

// Rollback ends both transactions.
func (p Pair) Rollback(ctx context.Context) error {
	return errors.Join(p.Primary.Rollback(ctx), p.Subscriber.Rollback(ctx))
}

// list joins what a function makes of each element.
func list[T any](all []T, text func(T) string) string {
	parts := make([]string, len(all))
	for i, one := range all {
		parts[i] = text(one)
	}
	return strings.Join(parts, ", ")
}
