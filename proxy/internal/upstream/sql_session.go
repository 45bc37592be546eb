package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
)

// ForCompare is the purpose of the sessions that read a subscription's tables.
const ForCompare Purpose = "_compare"

// Surrender hands an idle connection over to pgconn, for work that needs COPY. The Conn must not be used again.
func (c *Conn) Surrender() (*pgconn.PgConn, error) {
	c.Detach()
	hijacked := *c.hijacked
	// The last read has left its deadline, which would end the session in the midst of that work.
	if err := hijacked.Conn.SetDeadline(time.Time{}); err != nil {
		c.Close()
		return nil, lost(err)
	}
	return pgconn.Construct(&hijacked)
}

// CheckConninfo returns an error that names what is wrong with a subscriber's connection string, and no secret.
func CheckConninfo(conninfo string) error {
	_, err := parseSubscriber(conninfo)
	return err
}

func parseSubscriber(conninfo string) (*source, error) {
	parsed, err := parseConninfo(conninfo)
	if err != nil {
		return nil, protocol.Errorf(protocol.InvalidParameterValue, "subscriber's connection string: %v", err).
			WithHint("Write it as 'host=replica dbname=shop user=postgres'.")
	}
	return parsed, nil
}

// DialSubscriber opens an ordinary connection to a subscriber. Its connection string is read as the upstream's is.
func (d *Dialer) DialSubscriber(ctx context.Context, conninfo string) (*pgconn.PgConn, error) {
	parsed, err := parseSubscriber(conninfo)
	if err != nil {
		return nil, err
	}
	config := parsed.Config
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, defaultConnectTimeout)
	config.RuntimeParams["application_name"] = string(d.name) + string(ForCompare)
	delete(config.RuntimeParams, "replication")
	conn, err := pgconn.ConnectConfig(ctx, config)
	const failed = "could not connect to the subscriber: %s"
	switch refusal, refused := errors.AsType[*pgconn.PgError](err); {
	case err == nil:
		return conn, nil
	case refused:
		return nil, protocol.Errorf(protocol.SQLState(refusal.Code), failed, refusal.Message)
	}
	return nil, protocol.Errorf(failureCode(lastAttempt(err)), failed, lastAttemptText(err))
}

// CreateSlotWithSnapshot makes a temporary slot of pgoutput, and returns where it begins. A snapshot of that position
// can be imported until the connection's next command. It waits for the transactions that are running. The name must be
// valid.
func (c *Conn) CreateSlotWithSnapshot(
	ctx context.Context, name protocol.SlotName,
) (begin protocol.LSN, snapshot string, _ error) {
	c.makeRoomForSlot(name)
	// The session must outlast the whole resync, since the slot ends with it.
	_, err := c.exec("SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings WHERE name IN " +
		"('idle_session_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout', 'lock_timeout')")
	if err != nil {
		return 0, "", err
	}
	result, err := c.execWaiting(ctx, 0,
		fmt.Sprintf(`CREATE_REPLICATION_SLOT "%s" TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT`, name))
	if err != nil {
		return 0, "", err
	}
	if len(result) < 3 {
		return 0, "", errors.New("the upstream created a slot without a snapshot")
	}
	begin, err = protocol.ParseLSN(result[1])
	return begin, result[2], err
}

// InsertPosition is an expression for the end of a primary's last WAL record. The insert position itself can lie past
// the next page's header, which no stream reaches until more is written.
const InsertPosition = `(SELECT CASE
		WHEN mod(l - '0/0', 8192) = CASE WHEN mod(l - '0/0', segment) < 8192 THEN 40 ELSE 24 END
		THEN l - mod(l - '0/0', 8192) ELSE l END
	FROM pg_current_wal_insert_lsn() l, pg_size_bytes(current_setting('wal_segment_size')) segment)`
