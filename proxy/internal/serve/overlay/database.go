package overlay

import (
	"context"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// ownerQuery asks whether the session's role has the rights of a database's owner. %x is the name in UTF-8.
const ownerQuery = `SELECT pg_catalog.pg_has_role(session_user, datdba, 'MEMBER') FROM pg_catalog.pg_database
	WHERE datname OPERATOR(pg_catalog.=) pg_catalog.convert_from(pg_catalog.decode('%x', 'hex'), 'UTF8')::pg_catalog.name`

// vacate has unused feeds leave a database that a statement needs to itself. It does so only for a role that could
// drop the database, and only if no other feed would make the statement fail anyway.
func (o *Overlay) vacate(ctx context.Context, tokens []protocol.SQLToken) {
	command, database := protocol.ExclusiveDatabase(tokens)
	if command == "" || !o.relay.Room.OnlyUnusedFeedsIn(database) {
		return
	}
	// A failure leaves the feeds, and the server then refuses the statement.
	rows, _ := o.rights.asClient.query(ctx, fmt.Sprintf(ownerQuery, database))
	if len(rows) == 1 && rows[0][0] == "t" {
		o.relay.Room.Vacate(ctx, database, command, o.client.Role)
	}
}

// makeRoomForSlot comes before SQL that creates a slot on the upstream.
func (o *Overlay) makeRoomForSlot(ctx context.Context) {
	if granted, err := o.rights.get(ctx); err == nil && granted.replication {
		o.relay.Dialer.MakeRoomForSlot(ctx, "")
	}
}
