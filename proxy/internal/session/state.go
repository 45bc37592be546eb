package session

import (
	"context"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// maxJudgedSQL is the longest text that can be found to leave no state.
const maxJudgedSQL = 64 << 10

var (
	// statelessCommands are the first words of commands that leave nothing in a session by themselves.
	statelessCommands = strings.Fields("select show table values with begin start commit end rollback")
	// statelessCalls are the keywords that a bracket can follow, and the functions that replication clients call.
	statelessCalls = strings.Fields(`all and any array as by case cast coalesce else exists filter from in join lateral not nullif on or
		select then union using values when where with
		array_agg count current_database current_schema current_setting format_type max min quote_ident string_agg unnest version
		pg_backend_pid pg_current_wal_flush_lsn pg_current_wal_lsn pg_drop_replication_slot pg_export_snapshot pg_get_expr
		pg_get_publication_tables pg_get_replica_identity_index pg_is_in_recovery pg_last_wal_receive_lsn pg_last_wal_replay_lsn
		pg_replication_slot_advance pg_wal_lsn_diff txid_current`)
)

// mayLeaveState reports whether SQL could leave something in its session that the client can observe.
// Some of that shows in no catalog, such as a custom setting or currval, so all that is not known to be harmless counts.
func mayLeaveState(sql string, standardStrings bool) bool {
	if len(sql) > maxJudgedSQL {
		return true
	}
	tokens, _ := protocol.LexSQL(sql, standardStrings) // The server runs nothing of a text that is not complete.
	publication := false
	for i, t := range tokens {
		next := protocol.SQLToken{}
		if i+1 < len(tokens) {
			next = tokens[i+1]
		}
		switch {
		case t.Is(";"):
		case i == 0 || tokens[i-1].Is(";"):
			if publication = next.Is("publication") && (t.Is("create") || t.Is("alter") || t.Is("drop")); !publication && !slices.ContainsFunc(statelessCommands, t.Is) {
				return true
			}
		case publication:
		case t.Is("into"), t.Is("update"), t.Is("delete"):
			return true
		case next.Is("(") && t.Kind != protocol.SQLSymbol && !slices.ContainsFunc(statelessCalls, t.Names):
			return true
		}
	}
	return false
}

// hiddenStateQuery has a row if a view or a trigger has left state behind SQL that looked harmless.
const hiddenStateQuery = `SELECT WHERE pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0::pg_catalog.oid ` +
	`OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) OR EXISTS (SELECT FROM pg_catalog.pg_locks ` +
	`WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() AND locktype OPERATOR(pg_catalog.=) 'advisory')`

// releaseUpstream ends the upstream session before a stream from the spool, unless the client could tell.
func (s *session) releaseUpstream(ctx context.Context) error {
	if !s.tunnel.Open() || s.hasState || s.tunnel.Status() != 'I' {
		return nil
	}
	if s.ranSQL {
		rows, err := s.tunnel.Query(ctx, hiddenStateQuery)
		if !s.tunnel.Open() {
			return err
		}
		// A session that may not ask is kept too.
		if s.hasState = err != nil || len(rows) > 0; s.hasState {
			return nil
		}
	}
	s.tunnel.Close()
	s.ranSQL = false
	return nil
}

// stream runs a stream from the spool. If it leaves an upstream session open, it ends when that does.
func (s *session) stream(ctx context.Context, send func(context.Context) ([]byte, error)) ([]byte, error) {
	watched, stop := s.tunnel.Watch(ctx, true)
	reply, err := send(watched)
	if lost := stop(); lost != nil {
		return nil, lost
	}
	return s.endStream(reply, err)
}

// nextMessage waits for the client. Meanwhile it passes on what the upstream session says, such as its end.
func (s *session) nextMessage(ctx context.Context) (protocol.Message, error) {
	if !s.tunnel.Open() {
		return s.conn.Next()
	}
	watched, stop := s.tunnel.Watch(ctx, false)
	unbind := s.conn.BindReads(watched, 0)
	m, err := s.conn.Next()
	unbind()
	if lost := stop(); lost != nil {
		return m, lost
	}
	return m, err
}
