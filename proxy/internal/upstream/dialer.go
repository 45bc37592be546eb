// Package upstream connects to the upstream and runs single commands on it.
//
// Only the WAL connection has the relay's name as its application_name. Every other
// adds a suffix, or the relay would vote twice among synchronous standbys.
package upstream

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
)

// defaultConnectTimeout applies to each host if the connection string sets none.
const defaultConnectTimeout = 10 * time.Second

// Purpose is the suffix of a connection's application_name.
type Purpose string

// What the relay connects for.
const (
	ForWAL      Purpose = ""
	ForBackfill Purpose = "_backfill"
	ForControl  Purpose = "_control"
	ForGuard    Purpose = "_guard"
	ForLogin    Purpose = "_login"
	ForTunnel   Purpose = "_tunnel"
)

// Dialer opens connections as one role. It is safe for concurrent use.
type Dialer struct {
	config *pgconn.Config
	name   protocol.SlotName
	anchor *anchor
}

// NewDialer reads a libpq connection string, with the PG* variables and the
// password file. name is the relay's.
func NewDialer(conninfo string, name protocol.SlotName) (*Dialer, error) {
	config, err := parseConninfo(conninfo)
	if err != nil {
		return nil, protocol.Errorf(protocol.InvalidParameterValue, "upstream connection string: %v", err).
			WithHint("Write it as 'host=db1 port=5432 user=replicator' or as postgresql://replicator@db1:5432.")
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = defaultConnectTimeout
	}
	return &Dialer{config: config, name: name, anchor: new(anchor)}, nil
}

// Name returns the relay's name, which is also that of its upstream slot.
func (d *Dialer) Name() protocol.SlotName { return d.name }

// Role returns the role that the dialer logs in as.
func (d *Dialer) Role() string { return d.config.User }

// Password returns the role's password, or "" if none is known.
func (d *Dialer) Password() string { return d.config.Password }

// Address returns the first host and port of the connection string.
func (d *Dialer) Address() string {
	_, address := pgconn.NetworkAddress(d.config.Host, d.config.Port)
	return address
}

// As returns a dialer for a client. It reaches and verifies the same servers, but
// has none of the relay's credentials or session options.
func (d *Dialer) As(role, password string) *Dialer {
	config := d.config.Copy()
	config.User, config.Password, config.SSLCertMode = role, password, "disable"
	clear(config.RuntimeParams)
	return &Dialer{config: config, name: d.name, anchor: d.anchor}
}

// Dial opens a physical replication connection, whose reads end with ctx.
func (d *Dialer) Dial(ctx context.Context, purpose Purpose) (*Conn, error) {
	bufferSize := 64 << 10
	if purpose == ForWAL {
		bufferSize = 1 << 20
	}
	return d.dialPhysical(ctx, string(d.name)+string(purpose), bufferSize)
}

// DialTunnel opens a connection that stands for a client's, under the client's own
// application_name unless that could pass for the relay's.
func (d *Dialer) DialTunnel(ctx context.Context, applicationName string) (*Conn, error) {
	if applicationName == "" || strings.EqualFold(applicationName, string(d.name)) {
		return d.Dial(ctx, ForTunnel)
	}
	return d.dialPhysical(ctx, applicationName, 256<<10)
}

func (d *Dialer) dialPhysical(ctx context.Context, applicationName string, bufferSize int) (*Conn, error) {
	config := d.config.Copy()
	config.Database = "replication"
	config.RuntimeParams["replication"], config.RuntimeParams["application_name"] = "true", applicationName
	return d.connect(ctx, config, bufferSize)
}

// dialSQL opens an ordinary connection, which pg_hba.conf may well refuse.
func (d *Dialer) dialSQL(ctx context.Context) (*Conn, error) {
	config := d.config.Copy()
	if config.Database == "" || config.Database == "replication" {
		config.Database = "postgres"
	}
	config.RuntimeParams["application_name"] = string(d.name) + string(ForControl)
	return d.connect(ctx, config, 4<<10)
}

func (d *Dialer) connect(ctx context.Context, config *pgconn.Config, bufferSize int) (*Conn, error) {
	hijacked, reached, err := d.loginAnywhere(ctx, config)
	switch refusal, refused := errors.AsType[*pgconn.PgError](err); {
	case err == nil:
		return newConn(ctx, d, reached, hijacked, bufferSize), nil
	case errors.Is(ctx.Err(), context.Canceled):
		return nil, context.Cause(ctx)
	case refused:
		err = &protocol.Error{Code: protocol.SQLState(refusal.Code), Message: refusal.Message, Detail: refusal.Detail, Hint: refusal.Hint}
	default:
		// pgconn lists each attempt on a line; the last is the one without a fallback.
		text := err.Error()
		if _, cause, found := strings.Cut(text, "`:"); found {
			text = cause
		}
		err = protocol.Errorf(protocol.ConnectionFailure, "%s", strings.TrimSpace(text[strings.LastIndexByte(text, '\n')+1:]))
	}
	return nil, fmt.Errorf("could not connect to the upstream: %w", err)
}

// login lets pgconn connect and authenticate, then takes the socket from it.
func login(ctx context.Context, config *pgconn.Config) (*pgconn.HijackedConn, error) {
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	// After a slow write pgconn may still be reading in the background. SyncConn ends
	// that with an empty query, which does its job even though it is rejected.
	syncCtx, cancel := context.WithTimeout(ctx, config.ConnectTimeout)
	defer cancel()
	err = conn.SyncConn(syncCtx)
	for retries := 0; err != nil && !conn.IsClosed() && retries < 3; retries++ {
		err = conn.SyncConn(syncCtx)
	}
	if err != nil {
		return nil, errors.Join(conn.Close(syncCtx), err)
	}
	return conn.Hijack()
}

// Denied reports whether err is the upstream's refusal of a role, as opposed to its
// being down, full or not yet ready.
func Denied(err error) bool {
	code := protocol.CodeOf(err)
	return code == protocol.InvalidAuthorization || code == protocol.InvalidPassword || code == protocol.InsufficientPrivilege
}
