package upstream

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// maxInventory is the most tables that a database may have for its feeds to be shared.
const maxInventory = 100_000

// ErrTooManyTables says that a database is past that limit.
var ErrTooManyTables = fmt.Errorf("the database has more than %d tables", maxInventory)

// inventoryQuery gives a feedback.Inventory, its snapshot and its tables. It locks no table of the user's. It goes
// through JSON, since not every version has every column. A table's name is in the server's encoding, which any name
// fits. A position just past a page's header is given as the page's start, which is where the WAL then ends.
//
// Its arguments are the publications, the relation of their schemas, whether types are wanted, a limit, and an
// expression for the event trigger.
const inventoryQuery = `SELECT json_build_object(
		'Position', ` + InsertPosition + `,
		'Database', (SELECT oid::int8 FROM pg_database WHERE datname = current_database()),
		'Trigger', %[5]s,
		'Synchronous', current_setting('synchronous_standby_names') <> '',
		'Publications', (SELECT json_object_agg(asked, json_build_object(
				'OID', p.oid::int8,
				'Digest', encode(sha256(concat_ws(';', p.oid, p.xmin, r.rows, n.rows)::bytea), 'base64'),
				'Actions', p.pubinsert::int + 2 * p.pubupdate::int + 4 * p.pubdelete::int + 8 * p.pubtruncate::int,
				'AllTables', p.puballtables, 'ViaRoot', p.pubviaroot, 'Generated', to_jsonb(p) ->> 'pubgencols',
				'Listed', r.listed, 'Narrowed', r.narrowed, 'ListsPartitioned', r.partitioned, 'Schemas', n.schemas))
			FROM pg_publication p, %[1]s,
				LATERAL (SELECT string_agg(r.oid || ':' || r.xmin, ',' ORDER BY r.oid) AS rows,
						json_agg(c.oid::int8 ORDER BY c.oid) AS listed, bool_or(c.relkind = 'p') AS partitioned,
						json_agg(c.oid::int8 ORDER BY c.oid)
							FILTER (WHERE coalesce(j ->> 'prqual', j ->> 'prattrs') IS NOT NULL) AS narrowed
					FROM pg_publication_rel r JOIN pg_class c ON c.oid = r.prrelid, to_jsonb(r) j
					WHERE r.prpubid = p.oid) r,
				LATERAL (SELECT string_agg(n.oid::text, ',' ORDER BY n.oid) AS rows, json_agg(n.pnnspid::int8) AS schemas
					FROM %[2]s n WHERE n.pnpubid = p.oid) n
			WHERE p.pubname = kept),
		'BaseTypes', (SELECT json_object_agg(oid, base::int8) FROM (SELECT t.oid, CASE t.typtype
				WHEN 'e' THEN 'text'::regtype::oid WHEN 'd' THEN t.typbasetype
				WHEN 'r' THEN (SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
				ELSE (SELECT e.oid FROM pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid AND e.typtype <> 'c')
				END AS base FROM pg_type t WHERE t.oid >= 10000) t WHERE base IS NOT NULL),
		'Objects', ARRAY(SELECT oid::int8 FROM pg_publication UNION ALL SELECT oid::int8 FROM pg_namespace),
		'Files', (SELECT json_object_agg(field, pg_relation_filenode(to_regclass(catalog))::int8) FROM (VALUES
			('Publications', 'pg_publication'), ('Schemas', 'pg_namespace'), ('ListedTables', 'pg_publication_rel'),
			('ListedSchemas', 'pg_publication_namespace'), ('Inherits', 'pg_inherits'), ('Depend', 'pg_depend')
			) f(field, catalog))),
	pg_current_snapshot(),
	to_json(ARRAY(SELECT json_build_object(
			'ID', c.oid::int8, 'Schema', c.relnamespace::int8, 'Partitioned', c.relkind = 'p',
			'Bytes', encode(replace(s.nspname || '.' || c.relname, chr(92), repeat(chr(92), 2))::bytea, 'base64'),
			'Parent', (SELECT min(i.inhparent::int8) FROM pg_inherits i
				WHERE c.relispartition AND i.inhrelid = c.oid AND NOT i.inhdetachpending),
			'Leaving', (SELECT min(i.inhparent::int8) FROM pg_inherits i
				WHERE c.relispartition AND i.inhrelid = c.oid AND i.inhdetachpending),
			'Types', ARRAY(SELECT DISTINCT a.atttypid::int8 FROM pg_attribute a
				WHERE %[3]t AND a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped))
		FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
		WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't' ORDER BY c.oid LIMIT %[4]d))`

// Wanted says what an inventory is to have.
type Wanted struct {
	Publications []string
	// Types adds those of the tables' columns. ByTrigger adds what is needed where the event trigger is the evidence.
	Types, ByTrigger bool
}

// Inventory reads who publishes which table. It needs a primary, and a connection in Logical mode, ForControl.
func (c *Conn) Inventory(wanted Wanted) (*feedback.Inventory, error) {
	if _, err := c.exec("SET jit = off"); err != nil {
		return nil, err
	}
	trigger := "NULL"
	if wanted.ByTrigger {
		trigger = triggerExpression()
	}
	result, err := c.queryRow(fmt.Sprintf(inventoryQuery,
		askedNames(wanted.Publications), c.schemaMembers(), wanted.Types, maxInventory+1, trigger), 3)
	if err != nil {
		return nil, err
	}
	inv, err := parseInventory(result, wanted.ByTrigger)
	if err == nil && inv.Trigger != "" {
		inv.Commands, err = c.countDDL()
	}
	return inv, err
}

func parseInventory(result row, byTrigger bool) (*feedback.Inventory, error) {
	var (
		inv    feedback.Inventory
		tables []struct {
			feedback.Table
			Bytes []byte
		}
	)
	err := json.Unmarshal([]byte(result[0]), &inv)
	if err == nil {
		inv.Snapshot, err = protocol.ParseSnapshot(result[1])
	}
	if err == nil {
		err = json.Unmarshal([]byte(result[2]), &tables)
	}
	if err != nil {
		return nil, fmt.Errorf("read the upstream's tables: %w", err)
	}
	if len(tables) > maxInventory {
		return nil, ErrTooManyTables
	}
	inv.Tables = make(map[protocol.RelationID]feedback.Table, len(tables))
	places := sha256.New()
	for _, table := range tables {
		_, _ = fmt.Fprintln(places, table.ID, table.Schema, table.Parent)
		table.Name = protocol.SpellBytes(string(table.Bytes))
		inv.Tables[table.ID] = table.Table
	}
	if byTrigger {
		inv.ByTrigger, inv.Places = true, string(places.Sum(nil))
	}
	return &inv, nil
}

// FlushUpTo has a primary flush its WAL up to a position soon, unless it has. An open transaction's last records can
// otherwise stay in memory for many seconds. That takes a transaction ID, whose commit waits for no standby.
func (c *Conn) FlushUpTo(pos protocol.LSN) error {
	_, err := c.exec(fmt.Sprintf("SELECT pg_current_xact_id() WHERE pg_current_wal_flush_lsn() < '%s'", pos))
	return err
}
