package session

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

// maxJudgedSQL is the length of the longest SQL that mayLeaveState examines. Longer SQL counts as leaving state.
const maxJudgedSQL = 64 << 10

var (
	// statelessCommands are the first words of commands that leave nothing in a session by themselves.
	statelessCommands = strings.Fields("select show table values with begin start commit end rollback")
	// statelessCalls are the keywords that a bracket can follow, and the functions that replication clients call.
	statelessCalls = strings.Fields(`
		all and any array as by case cast coalesce else exists filter from in join lateral not nullif on or
		select then union using values when where with
		array_agg count current_database current_schema current_setting format_type max min quote_ident string_agg
		unnest version pg_backend_pid pg_current_wal_flush_lsn pg_current_wal_lsn pg_drop_replication_slot
		pg_export_snapshot pg_get_expr pg_get_publication_tables pg_get_replica_identity_index pg_is_in_recovery
		pg_last_wal_receive_lsn pg_last_wal_replay_lsn pg_replication_slot_advance pg_wal_lsn_diff txid_current`)
)

// backendPID finds a call of pg_backend_pid. Whoever gets the result may signal that process to end the stream, so the
// process must stay, and its ID must not pass to another.
var backendPID = regexp.MustCompile(`(?i)\bpg_backend_pid\b`)

// mayLeaveState reports whether SQL could leave something in its session that the client can observe. Some state
// shows in no catalog, such as a custom setting or currval, so everything counts that is not known to be harmless.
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
			publication = next.Is("publication") && (t.Is("create") || t.Is("alter") || t.Is("drop"))
			if !publication && !slices.ContainsFunc(statelessCommands, t.Is) {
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

// stateQuery finds state in a session, whichever function, view or trigger created it. The first column says that
// there is state that other sessions can see and rely on: an advisory lock or a temporary slot. The second says that
// there is private state: a temporary schema or a LISTEN.
const stateQuery = `SELECT EXISTS (SELECT FROM pg_catalog.pg_locks ` +
	`WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() AND locktype OPERATOR(pg_catalog.=) 'advisory') ` +
	`OR EXISTS (SELECT FROM pg_catalog.pg_replication_slots ` +
	`WHERE temporary AND active_pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()), ` +
	`pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0::pg_catalog.oid ` +
	`OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels())`

// releaseUpstream ends the upstream session before a stream from the spool, unless the client could notice. shared
// says that the session stays open and has state that others can see or rely on: an advisory lock, a temporary slot,
// a transaction, or a process ID that the client knows.
func (s *session) releaseUpstream(ctx context.Context) (shared bool, err error) {
	if !s.tunnel.Open() {
		return false, nil
	}
	if s.hasUpstreamSlot || s.knowsBackend || s.tunnel.Status() != 'I' {
		return true, nil
	}
	if s.ranSQL {
		rows, err := s.tunnel.Query(ctx, stateQuery)
		if !s.tunnel.Open() {
			return false, err
		}
		// If the query fails, as for lack of rights, the session could have any state.
		if answered := err == nil && len(rows) == 1 && len(rows[0]) == 2; !answered || rows[0][0] != "f" {
			return true, nil
		}
		s.hasState = s.hasState || rows[0][1] != "f"
	}
	if !s.hasState {
		s.tunnel.Close()
		s.ranSQL = false
	}
	return false, nil
}

// stream runs a stream from the spool. If the upstream session has shared state, the stream ends when that session
// does. The loss of any other state cannot be noticed before the client's next command, so the stream goes on, and
// the client's session ends after it.
func (s *session) stream(ctx context.Context, shared bool, send func(context.Context) ([]byte, error)) ([]byte, error) {
	watched, stop := s.tunnel.Watch(ctx, true)
	if shared {
		reply, err := send(watched)
		if lost := stop(); lost != nil {
			return nil, lost
		}
		return s.endStream(reply, err)
	}
	stopNoting := context.AfterFunc(watched, func() {
		if ctx.Err() == nil {
			s.log.Info("a client has lost its upstream session, so its connection will end after its stream",
				zap.Error(context.Cause(watched)))
		}
	})
	reply, err := send(ctx)
	stopNoting()
	s.lost = stop()
	return s.endStream(reply, err)
}

// nextMessage waits for the client. Meanwhile it passes on what the upstream session says, such as its end.
func (s *session) nextMessage(ctx context.Context) (protocol.Message, error) {
	if s.lost != nil {
		return protocol.Message{}, s.lost
	}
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
