package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// connect opens a connection with config. A failure has the upstream's SQLSTATE if the upstream refused the login.
func (d *Dialer) connect(ctx context.Context, config *pgconn.Config, bufferSize int) (*Conn, error) {
	hijacked, reached, err := d.loginAnywhere(ctx, config)
	switch refusal, refused := errors.AsType[*pgconn.PgError](err); {
	case err == nil:
		return newConn(ctx, d, reached, hijacked, bufferSize), nil
	case errors.Is(ctx.Err(), context.Canceled):
		return nil, context.Cause(ctx)
	case refused:
		err = &protocol.Error{
			Code: protocol.SQLState(refusal.Code), Message: refusal.Message, Detail: refusal.Detail, Hint: refusal.Hint,
		}
	default:
		err = protocol.Errorf(failureCode(lastAttempt(err)), "%s", lastAttemptText(err))
	}
	return nil, fmt.Errorf("could not connect to the upstream: %w", err)
}

// failureCode returns ConnectionFailure if no suitable server was there. It returns UnableToConnect if the relay
// reached one but could not agree with it, for example on the method of authentication.
func failureCode(err error) protocol.SQLState {
	_, network := errors.AsType[net.Error](err)
	if network || wire.Gone(err) || pgconn.Timeout(err) || errors.Is(err, errOtherKind) {
		return protocol.ConnectionFailure
	}
	return protocol.UnableToConnect
}

// loginAnywhere tries the anchored server alone, or else each host in turn.
func (d *Dialer) loginAnywhere(
	ctx context.Context, config *pgconn.Config,
) (hijacked *pgconn.HijackedConn, reached server, err error) {
	var servers []server
	for _, attempt := range attempts(config) {
		servers = append(servers, server{host: attempt.Host, port: attempt.Port})
	}
	if anchored := cmp.Or(d.anchor.Load(), d.anchor.chosen.Load()); anchored != nil {
		servers = []server{*anchored}
	}
	for _, reached = range slices.Compact(servers) {
		hijacked, err = login(ctx, reached.only(config))
		if err == nil {
			if address, ok := hijacked.Conn.RemoteAddr().(*net.TCPAddr); ok {
				reached.ip = address.AddrPort().Addr().Unmap().String()
			}
			break
		}
		// As in libpq, a refused login ends the search.
		if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && strings.HasPrefix(refusal.Code, "28") {
			break
		}
	}
	return hijacked, reached, err
}

// login lets pgconn connect and authenticate, then takes the socket from it.
func login(ctx context.Context, config *pgconn.Config) (*pgconn.HijackedConn, error) {
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, config.ConnectTimeout)
	defer cancel()
	return takeSocket(ctx, conn)
}

// Denied reports whether err is the upstream's refusal of a role, as opposed to its
// being down, full or not yet ready.
func Denied(err error) bool {
	return slices.Contains([]protocol.SQLState{
		protocol.InvalidAuthorization, protocol.InvalidPassword,
		protocol.InsufficientPrivilege, protocol.InvalidCatalogName,
	}, protocol.CodeOf(err))
}
