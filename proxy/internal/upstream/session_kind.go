package upstream

import (
	"context"
	"errors"
	"os"

	"github.com/jackc/pgx/v5/pgconn"
)

// sessionKind is a value of target_session_attrs. Any value but the four below accepts every server.
type sessionKind string

const (
	primarySession   sessionKind = "primary"
	standbySession   sessionKind = "standby"
	readWriteSession sessionKind = "read-write"
	readOnlySession  sessionKind = "read-only"
)

var errOtherKind = errors.New("server does not match target_session_attrs, which for a list of hosts is primary")

// sessionKind returns the value of target_session_attrs, and reports whether it lets the relay look for the primary
// among several hosts. It does if it asks for a primary or is left out. An "any" in a service file counts as left out.
func (k keywords) sessionKind() (kind sessionKind, wantsPrimary bool) {
	const keyword, variable = "target_session_attrs", "PGTARGETSESSIONATTRS"
	value, _ := k.lookup(keyword, variable)
	kind = sessionKind(value)
	if value == "" || value == "any" {
		return kind, k.given[keyword] != "any" && os.Getenv(variable) != "any"
	}
	return kind, kind == primarySession || kind == readWriteSession
}

// validate takes the place of pgconn's checks of target_session_attrs. Those run SQL, which a physical replication
// connection rejects. Like libpq, it goes by the parameters that the server reports.
func (k sessionKind) validate(_ context.Context, conn *pgconn.PgConn) error {
	standby := conn.ParameterStatus("in_hot_standby") == "on"
	readOnly := standby || conn.ParameterStatus("default_transaction_read_only") == "on"
	if k == primarySession && standby || k == standbySession && !standby ||
		k == readWriteSession && readOnly || k == readOnlySession && !readOnly {
		return errOtherKind
	}
	return nil
}
