package session

import (
	"context"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/tunnel"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// copyWatcher follows a subscriber's table copy in the messages that the tunnel forwards: the
// creation of its slot, one COPY, and the start of its stream once the subscriber has committed the rows.
type copyWatcher struct {
	tunnel.Filter
	*slots.TableCopy
	slot protocol.SlotName
	// taken says that the slot exists, and table is the one that was asked for since.
	taken bool
	table protocol.QualifiedName
}

// watchCopy comes before the creation of a slot, which may be that of a table copy.
func (s *session) watchCopy(name protocol.SlotName) error {
	if !name.TableSync() {
		return nil
	}
	if s.copy == nil {
		tableCopy := s.Copies.Begin(&s.client, name, s.target.Database)
		s.copy = &copyWatcher{Filter: s.tunnel.Filter, TableCopy: tableCopy, slot: name}
		s.tunnel.Filter = s.copy
	}
	return s.copy.Announce()
}

// Response takes the snapshot from the row that answers the slot's creation.
func (w *copyWatcher) Response(ctx context.Context, m protocol.Message) (_ protocol.Message, keep bool) {
	var row pgproto3.DataRow
	isRow := !w.taken && m.Type == protocol.MsgDataRow && row.Decode(m.Body) == nil
	if isRow && len(row.Values) > 1 && string(row.Values[0]) == string(w.slot) {
		if snapshot, err := protocol.ParseLSN(string(row.Values[1])); err == nil {
			w.taken = true
			w.Taken(snapshot)
		}
	}
	return w.Filter.Response(ctx, m)
}

// noteSQL comes after a statement has succeeded. The watcher may be nil.
func (w *copyWatcher) noteSQL(text string) {
	if w == nil || !w.taken {
		return
	}
	if table, found := protocol.CopiedTable(text); found {
		w.table = table
	}
}

// noteStart comes before a logical stream begins. The watcher may be nil.
func (w *copyWatcher) noteStart(command protocol.StartLogical, major int) error {
	if w == nil || command.Slot != w.slot || w.table == (protocol.QualifiedName{}) {
		return nil
	}
	options, err := protocol.ParseOutputOptions(command.Options, major)
	if err != nil {
		return nil //nolint:nilerr // The upstream refuses the command, and the subscriber copies again.
	}
	return w.Copied(w.table, options.Publications)
}

// end comes when the session does. The watcher may be nil.
func (w *copyWatcher) end() {
	if w != nil {
		w.End()
	}
}
