package undo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
)

// connectTimeout applies if the connection string sets none.
const connectTimeout = 10 * time.Second

const couldNotConnect = "could not connect to the subscriber: %s"

// subscriber is a read-only transaction on a slot's subscriber, with a snapshot from right before the transactions to
// undo.
type subscriber struct {
	*tablediff.Session
	// conn is the session's, for prepared statements.
	conn *pgconn.PgConn
}

func openSubscriber(
	ctx context.Context, request Request, tables map[protocol.QualifiedName]*table,
) (_ *subscriber, err error) {
	config, err := pgconn.ParseConfig(request.From)
	if err != nil { // The cause could quote a password.
		return nil, protocol.Errorf(protocol.InvalidParameterValue,
			"the connection string of --from is not valid, or names a file that cannot be read").
			WithHint("Write it as 'host=replica dbname=shop user=postgres'.")
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
	config.RuntimeParams["client_encoding"], config.RuntimeParams["application_name"] = "UTF8", "walrelay_undo"
	conn, err := pgconn.ConnectConfig(ctx, config)
	if refusal, is := errors.AsType[*pgconn.PgError](err); is {
		return nil, protocol.Errorf(protocol.SQLState(refusal.Code), couldNotConnect, refusal.Message)
	}
	if err != nil {
		return nil, protocol.Errorf(protocol.ConnectionFailure, couldNotConnect, err)
	}
	s := &subscriber{Session: tablediff.NewSession(conn, "subscriber"), conn: conn}
	if err := s.begin(ctx, request, tables); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *subscriber) set(ctx context.Context, settings map[string]string) error {
	for name, value := range settings {
		err := s.Exec(ctx, "SELECT pg_catalog.set_config(%s, %s, false)", protocol.QuoteText(name), protocol.QuoteText(value))
		if err != nil {
			return err
		}
	}
	return nil
}

// begin takes the snapshot, and has the session write values as the slot's stream does.
func (s *subscriber) begin(ctx context.Context, request Request, tables map[protocol.QualifiedName]*table) error {
	if err := s.Prepare(ctx); err != nil {
		return err
	}
	values, names := feedback.SplitSettings(request.Plan.Settings)
	if err := s.set(ctx, values); err != nil {
		return err
	}
	subscription, err := s.awaitStandstill(ctx, request)
	if err != nil {
		return err
	}
	if err := s.Exec(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"); err != nil {
		return err
	}
	// A TRUNCATE that is applied later would empty a table even for this snapshot.
	for _, t := range tables {
		if err := s.Exec(ctx, "LOCK TABLE %s IN ACCESS SHARE MODE", t.Name.Quoted()); err != nil {
			return err
		}
	}
	for _, t := range tables {
		if err := s.prepare(ctx, subscription, t); err != nil {
			return err
		}
		if err := s.checkOwnRows(ctx, subscription, t); err != nil {
			return err
		}
		if err := s.readFills(ctx, t); err != nil {
			return err
		}
	}
	if _, err := request.standsBeforeFirst(ctx, false); err != nil {
		return err
	}
	return s.set(ctx, names)
}

func (t *table) regclass() string { return protocol.QuoteText(t.Name.Quoted()) + "::regclass" }

// The kinds of a table's prepared statements.
const selectAll, selectByKey, selectAsText = "all", "key", "text"

func (t *table) statement(kind string) string { return fmt.Sprint(kind, t.ID) }

const tableQuery = `SELECT c.relkind, r.srsubstate, a.attname, format_type(a.atttypid, a.atttypmod)
	FROM pg_class c LEFT JOIN pg_subscription_rel r ON r.srrelid = c.oid AND r.srsubid = %[2]s
		LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
	WHERE c.oid = %[1]s`

// strangersQuery gives a trigger that can alter what is applied to a table, and whether any other subscribed table has
// its rows in it.
const strangersQuery = `SELECT
		(SELECT min(tgname::text) FROM pg_trigger WHERE tgrelid = ANY (tree) AND tgenabled IN ('R', 'A') AND tgtype & 3 = 3),
		EXISTS (SELECT FROM pg_subscription_rel WHERE (srsubid, srrelid) <> (%[2]s::oid, tree[1])
			AND (srrelid = ANY (tree) OR srrelid IN (SELECT relid FROM pg_partition_ancestors(tree[1]))))
	FROM (SELECT %[1]s::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(%[1]s))) t(tree)`

// checkOwnRows fails if a table is set up to have other rows on the subscriber than the primary sends.
func (s *subscriber) checkOwnRows(ctx context.Context, subscription string, t *table) error {
	rows, err := s.Rows(ctx, strangersQuery, t.regclass(), subscription)
	switch {
	case err != nil:
		return err
	case rows[0][0] != "":
		return feedback.CannotUndo(t.Name, "the subscriber's trigger %q may have altered its rows there", rows[0][0])
	case rows[0][1] == "t" && t.truncates:
		return feedback.CannotUndo(t.Name, "the subscriber's table gets rows from elsewhere too")
	}
	return nil
}

// prepare checks that the subscriber has a table as the primary has it, and prepares the statements that read it.
func (s *subscriber) prepare(ctx context.Context, subscription string, t *table) error {
	rows, err := s.Rows(ctx, tableQuery, t.regclass(), subscription)
	if err != nil {
		return err
	}
	if len(rows) == 0 || rows[0][1] != "r" {
		return feedback.CannotUndo(t.Name, "the subscription does not have that table, or its copy of it is from later")
	}
	types := map[string]string{}
	for _, row := range rows {
		types[row[2]] = row[3]
	}
	var names, casts, conditions []string
	for i, c := range t.Columns {
		if types[c.Name] != c.TypeSQL {
			return feedback.CannotUndo(t.Name, "the subscriber has no column %q of the type %s", c.Name, c.TypeSQL)
		}
		names = append(names, protocol.QuoteIdentifier(c.Name))
		// A domain may not allow NULL, which stands in for the values that the stream lacks.
		casts = append(casts, fmt.Sprintf("CASE WHEN $%d::text IS NOT NULL THEN $%[1]d::text::%s END", i+1, c.TypeSQL))
	}
	for i, place := range t.key {
		c := t.Columns[place]
		conditions = append(conditions, fmt.Sprintf("%s OPERATOR(%s.=) $%d::%s",
			names[place], protocol.QuoteIdentifier(cmp.Or(c.EqualityIn, protocol.CatalogSchema)), i+1, c.TypeSQL))
	}
	only := "ONLY "
	if rows[0][0] == "p" {
		only = ""
	}
	all := "SELECT " + strings.Join(append(names, "xmin"), ", ") + " FROM " + only + t.Name.Quoted()
	statements := map[string]string{selectAll: all, selectAsText: "SELECT " + strings.Join(casts, ", ")}
	if !t.keyless() {
		statements[selectByKey] = all + " WHERE " + strings.Join(conditions, " AND ")
	}
	for kind, sql := range statements {
		if _, err := s.conn.Prepare(ctx, t.statement(kind), sql, nil); err != nil {
			return s.Failure(ctx, err)
		}
	}
	return nil
}

func parameter(value *string) []byte {
	if value == nil {
		return nil
	}
	return append([]byte{}, *value...)
}

// each visits all rows of a table.
func (s *subscriber) each(ctx context.Context, t *table, visit func(Row) error) error {
	batch := &pgconn.Batch{}
	batch.ExecPrepared(t.statement(selectAll), nil, nil, nil)
	return s.run(ctx, batch, func(_ int, values [][]byte) error {
		row, err := t.row(values)
		if err != nil {
			return err
		}
		return visit(row)
	})
}

// fetch visits the rows that have the keys from before some changes.
func (s *subscriber) fetch(ctx context.Context, changes []*change, visit func(*table, Row) error) error {
	if len(changes) == 0 {
		return nil
	}
	batch := &pgconn.Batch{}
	for _, c := range changes {
		var key [][]byte
		for _, place := range c.table.key {
			key = append(key, parameter(c.before[place].Value))
		}
		batch.ExecPrepared(c.table.statement(selectByKey), key, nil, nil)
	}
	last := -1
	return s.run(ctx, batch, func(i int, values [][]byte) error {
		t := changes[i].table
		if i == last {
			return differs(t, "has several rows with one key")
		}
		last = i
		row, err := t.row(values)
		if err != nil {
			return err
		}
		return visit(t, row)
	})
}

// normalize replaces the values of some changes with the subscriber's texts for them.
func (s *subscriber) normalize(ctx context.Context, changes []*change) error {
	var rows []Row
	batch := &pgconn.Batch{}
	for _, c := range changes {
		for _, row := range []Row{c.before, c.after} {
			if len(row) == 0 {
				continue
			}
			values := make([][]byte, len(row))
			for i, column := range row {
				values[i] = parameter(column.Value)
			}
			rows = append(rows, row)
			batch.ExecPrepared(c.table.statement(selectAsText), values, nil, nil)
		}
	}
	if len(rows) == 0 {
		return nil
	}
	return s.run(ctx, batch, func(i int, values [][]byte) error {
		for place, value := range values {
			if value != nil {
				rows[i][place].Value = new(string(value))
			}
		}
		return nil
	})
}

// run visits each row of a batch's results, with the number of its statement. It holds one row at a time. After an
// error the connection is of no further use.
func (s *subscriber) run(ctx context.Context, batch *pgconn.Batch, visit func(int, [][]byte) error) error {
	results := s.conn.ExecBatch(ctx, batch)
	for i := 0; results.NextResult(); i++ {
		result := results.ResultReader()
		for result.NextRow() {
			if err := visit(i, result.Values()); err != nil {
				return err
			}
		}
		if _, err := result.Close(); err != nil {
			return s.Failure(ctx, err)
		}
	}
	return s.Failure(ctx, results.Close())
}
