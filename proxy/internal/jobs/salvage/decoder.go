package salvage

import (
	"context"
	"encoding/binary"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

const slotName = "salvage"

// decoder is a session on the scratch server, in the database to be decoded.
type decoder struct {
	server   *server
	conn     *pgconn.PgConn
	database walrec.OID
	// xmin is the scratch slot's catalog_xmin, as lookAtSlot last saw it.
	xmin protocol.XID
}

// value runs a query and returns the first column of its first row, or "" if it has no rows.
func (d *decoder) value(ctx context.Context, query string, arguments ...string) (string, error) {
	result := d.query(ctx, query, 0, arguments...).Read()
	if result.Err != nil || len(result.Rows) == 0 {
		return "", result.Err
	}
	return string(result.Rows[0][0]), nil
}

func (d *decoder) query(ctx context.Context, query string, format int16, arguments ...string) *pgconn.ResultReader {
	var values [][]byte
	for _, argument := range arguments {
		values = append(values, []byte(argument))
	}
	return d.conn.ExecParams(ctx, query, values, nil, nil, []int16{format})
}

func (d *decoder) number(ctx context.Context, query string) (uint32, error) {
	text, err := d.value(ctx, query)
	n, _ := strconv.ParseUint(text, 10, 32) // NULL is zero.
	return uint32(n), err
}

func (d *decoder) awaitReplay(ctx context.Context, pos protocol.LSN) error {
	return d.server.await(ctx, fmt.Sprint("replay up to ", pos), func() (bool, error) {
		reached, err := d.value(ctx, "SELECT pg_last_wal_replay_lsn() >= $1", pos.String())
		return reached == "t", err
	})
}

// lookAtSlot reads the scratch slot's catalog_xmin into xmin. That is zero while the slot has no position yet.
func (d *decoder) lookAtSlot(ctx context.Context) error {
	xmin, err := d.number(ctx, "SELECT catalog_xmin FROM pg_replication_slots WHERE restart_lsn IS NOT NULL")
	d.xmin = protocol.XID(xmin)
	return err
}

// threatens reports whether the replay of a cleanup would invalidate the slot.
func (d *decoder) threatens(c *walrec.Cleanup) bool { return !walrec.Precedes(c.Horizon, d.xmin) }

// skipTo advances the scratch slot to pos without producing output. It never moves the slot back.
func (d *decoder) skipTo(ctx context.Context, pos protocol.LSN) error {
	const query = "SELECT pg_replication_slot_advance(slot_name, greatest($1, confirmed_flush_lsn)) " +
		"FROM pg_replication_slots"
	_, err := d.value(ctx, query, pos.String())
	return err
}

// decode passes to take the pgoutput messages of all the WAL that has been replayed, and moves the slot past them. If
// it fails before the first message, the slot stays where it was.
func (d *decoder) decode(ctx context.Context, selection protocol.Selection, take func(protocol.XLogData) error) error {
	rows := d.query(ctx, `SELECT lsn, data FROM pg_logical_slot_get_binary_changes($1, NULL, NULL,
		'proto_version', '1', 'publication_names', $2, 'messages', 'true')`, 1, slotName, selection.PublicationNames())
	for rows.NextRow() {
		m := protocol.XLogData{Start: protocol.LSN(binary.BigEndian.Uint64(rows.Values()[0])), Data: rows.Values()[1]}
		if kind := protocol.OutputKind(m.Data[0]); kind == protocol.OutRelation || kind == protocol.OutType {
			m.Start = 0 // A walsender sends these messages without an LSN.
		}
		if err := take(m); err != nil {
			return err
		}
	}
	_, err := rows.Close()
	return err
}

func (d *decoder) checkPublications(ctx context.Context, publications []string) error {
	for _, name := range publications {
		if found, err := d.value(ctx, "SELECT 1 FROM pg_publication WHERE pubname = $1", name); err != nil {
			return err
		} else if found == "" {
			return protocol.Errorf(protocol.UndefinedObject, "publication %q did not exist at --from", name).
				WithHint("Changes can only be decoded by a publication that existed when they were made.")
		}
	}
	return nil
}
