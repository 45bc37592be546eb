package upstream

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// fullXmin is the xmin of the catalog row w, with the newest epoch that it can have. It needs the relation nextXID.
const (
	fullXmin = "e.next - ((e.next - w.xmin::text::int8) & 4294967295)"
	nextXID  = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS next) e"
)

// tableFactsQuery gives a protocol.TableFacts for each table. A table's tree is itself and its partitions, and its
// family has its ancestors too. Columns that not every version has are read through JSON.
const tableFactsQuery = `WITH refs AS NOT MATERIALIZED (
		SELECT c.oid, name, jsonb_build_object('ID', c.oid::int8, 'Name', name, 'Partitioned', c.relkind = 'p') AS ref
		FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace,
			concat('"', replace(s.nspname, '"', '""'), '"."', replace(c.relname, '"', '""'), '"') name),
	keys AS NOT MATERIALIZED (
		SELECT k.conrelid, k.confrelid, jsonb_build_object('Name', k.conname,
			'Child', (SELECT ref FROM refs WHERE oid = k.conrelid), 'Parent', (SELECT ref FROM refs WHERE oid = k.confrelid),
			'ChildColumns', ARRAY(SELECT a.attname FROM unnest(k.conkey) WITH ORDINALITY u(num, place)
				JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = u.num ORDER BY place),
			'ParentColumns', ARRAY(SELECT a.attname FROM unnest(k.confkey) WITH ORDINALITY u(num, place)
				JOIN pg_attribute a ON a.attrelid = k.confrelid AND a.attnum = u.num ORDER BY place),
			'ChildLeaves', ARRAY(SELECT relid::oid::int8 FROM pg_partition_tree(k.conrelid) WHERE isleaf
				UNION SELECT oid::int8 FROM pg_class WHERE oid = k.conrelid AND relkind <> 'p'),
			'ActsOnDelete', k.confdeltype NOT IN ('a', 'r'), 'ActsOnUpdate', k.confupdtype NOT IN ('a', 'r'),
			'Temporal', to_jsonb(k) -> 'conperiod') AS key
		FROM pg_constraint k WHERE k.contype = 'f' AND k.conparentid = 0 AND NOT to_jsonb(k) @> '{"conenforced": false}')
	SELECT (SELECT ref FROM refs WHERE oid = c.oid) || jsonb_build_object(
		'Columns', ARRAY(SELECT jsonb_strip_nulls(jsonb_build_object('Name', a.attname, 'Type', a.atttypid::int8,
				'TypeSQL', format_type(a.atttypid, a.atttypmod),
				'EqualityIn', (WITH RECURSIVE types(id) AS (
						SELECT a.atttypid UNION ALL SELECT t.typbasetype FROM types JOIN pg_type t ON t.oid = id)
					SELECT min(s.nspname::text) FROM types JOIN pg_type t ON t.oid = id AND t.typtype = 'b'
						JOIN pg_namespace s ON s.oid = t.typnamespace AND s.nspname <> 'pg_catalog'
						JOIN pg_operator o ON (o.oprname, o.oprleft, o.oprright, o.oprnamespace) = ('=', id, id, s.oid)),
				'Generated', a.attgenerated <> '', 'AlwaysIdentity', a.attidentity = 'a',
				'Unique', EXISTS (SELECT FROM pg_index i
					JOIN pg_attribute o ON o.attrelid = i.indrelid AND o.attnum = ANY (i.indkey) AND o.attname = a.attname
					WHERE i.indrelid = ANY (tree) AND i.indisunique),
				'Missing', ARRAY(SELECT DISTINCT array_to_string(o.attmissingval, '') FROM pg_attribute o
					WHERE o.attrelid = ANY (tree) AND o.attname = a.attname AND o.atthasmissing),
				'Sequence', (SELECT min(r.name) FROM pg_depend d JOIN pg_sequence q ON q.seqrelid = d.objid
						JOIN refs r ON r.oid = d.objid
						JOIN pg_attribute o ON (o.attrelid, o.attnum, o.attname) = (d.refobjid, d.refobjsubid, a.attname)
					WHERE d.classid = 'pg_class'::regclass AND d.refclassid = d.classid AND d.refobjid = ANY (family)
						AND a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype))))
			FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum),
		'Key', (SELECT array_agg(a.attname ORDER BY a.attnum) FROM pg_index i
				JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
			WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indimmediate
				AND i.indpred IS NULL AND i.indexprs IS NULL
			GROUP BY i.indexrelid, i.indisreplident, i.indisprimary HAVING bool_and(a.attnotnull)
			ORDER BY i.indisreplident DESC, i.indisprimary DESC, i.indexrelid LIMIT 1),
		'MixedIdentity', EXISTS (SELECT FROM pg_class p
			WHERE p.oid = ANY (tree) AND p.relkind = 'r' AND c.relreplident = 'f' AND p.relreplident <> 'f'),
		'PartitionsAltered', (SELECT max(` + fullXmin + `) FROM pg_class w, ` + nextXID + `
			WHERE w.oid = ANY (tree) AND w.oid <> c.oid),
		'Siblings', ARRAY(SELECT relid::oid::int8 FROM pg_partition_tree(pg_partition_root(c.oid))
			WHERE isleaf AND relid <> ALL (tree)),
		'Deferrable', (SELECT min(conname::text) FROM pg_constraint
			WHERE conrelid = ANY (tree) AND condeferrable AND contype IN ('p', 'u', 'x')),
		'References', ARRAY(SELECT key FROM keys WHERE conrelid = ANY (family)),
		'Referenced', ARRAY(SELECT key FROM keys WHERE confrelid = ANY (family)))
	|| (SELECT jsonb_build_object('OnOrigin', min(name) FILTER (WHERE enabled = 'O'),
			'OnReplica', min(name) FILTER (WHERE enabled = 'R'), 'Always', min(name) FILTER (WHERE enabled = 'A'))
		FROM (SELECT tgname::text, tgenabled FROM pg_trigger WHERE tgrelid = ANY (tree) AND NOT tgisinternal
			UNION ALL SELECT tgname::text, tgenabled FROM pg_trigger
				WHERE tgrelid = ANY (tree) AND tgparentid <> 0 AND tgconstraint = 0
			UNION ALL SELECT rulename::text, ev_enabled FROM pg_rewrite WHERE ev_class = c.oid) acting(name, enabled))
	FROM pg_class c,
		LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid))) t(tree),
		LATERAL (SELECT tree || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) f(family)
	WHERE c.oid = ANY ('{%s}'::oid[])`

// TableFacts describes those of some tables that exist. It needs a connection in Logical mode, ForControl, in UTF-8.
// Values are written under the given settings, which the session keeps.
func (c *Conn) TableFacts(
	ids []protocol.RelationID, settings map[string]string,
) (map[protocol.RelationID]protocol.TableFacts, error) {
	for name, value := range settings {
		if _, err := c.exec("SELECT set_config(" + textList([]string{name, value}) + ", false)"); err != nil {
			return nil, err
		}
	}
	rows, err := c.Query(fmt.Sprintf(tableFactsQuery, strings.ReplaceAll(strings.Trim(fmt.Sprint(ids), "[]"), " ", ",")))
	if err != nil {
		return nil, err
	}
	tables := map[protocol.RelationID]protocol.TableFacts{}
	for _, row := range rows {
		var table protocol.TableFacts
		if err := json.Unmarshal([]byte(row[0]), &table); err != nil {
			return nil, fmt.Errorf("read the description of a table: %w", err)
		}
		tables[table.ID] = table
	}
	return tables, nil
}

// CurrentSettings returns the values that some settings have in the session.
func (c *Conn) CurrentSettings(names []string) (map[string]string, error) {
	rows, err := c.Query("SELECT name, current_setting(name) FROM unnest(ARRAY[" + textList(names) + "]) name")
	settings := map[string]string{}
	for _, row := range rows {
		settings[row[0]] = row[1]
	}
	return settings, err
}

// listingsQuery gives each table that a publication has by its own name, an ancestor's or a schema's, with the newest
// transaction that has listed one of those.
const listingsQuery = `SELECT asked, json_object_agg(id, listed) FROM (
	SELECT asked, id, max(` + fullXmin + `) AS listed FROM pg_publication p, %[1]s, ` + nextXID + `,
		LATERAL (SELECT r.prrelid, r.xmin FROM pg_publication_rel r WHERE r.prpubid = p.oid
			UNION ALL SELECT c.oid, n.xmin FROM %[2]s n
				JOIN pg_class c ON c.relnamespace = n.pnnspid AND c.relkind IN ('r', 'p') WHERE n.pnpubid = p.oid) w(top, xmin),
		LATERAL (SELECT top UNION SELECT relid::oid FROM pg_partition_tree(top)) tree(id)
	WHERE p.pubname = kept GROUP BY asked, id) listings GROUP BY asked`

// Listings says for each of some publications when it came to list its tables.
func (c *Conn) Listings(publications []string) (map[string]feedback.Listings, error) {
	rows, err := c.Query(fmt.Sprintf(listingsQuery, askedNames(publications), c.schemaMembers()))
	if err != nil {
		return nil, err
	}
	all := map[string]feedback.Listings{}
	for _, row := range rows {
		var listings feedback.Listings
		if err := json.Unmarshal([]byte(row[1]), &listings); err != nil {
			return nil, fmt.Errorf("read the tables of publication %q: %w", row[0], err)
		}
		all[row[0]] = listings
	}
	return all, nil
}

// NextXID returns an ID that is later than that of any transaction which has ended.
func (c *Conn) NextXID() (next protocol.FullXID, _ error) {
	result, err := c.queryRow("SELECT pg_snapshot_xmax(pg_current_snapshot())", 1)
	if err == nil {
		_, err = fmt.Sscan(result[0], &next)
	}
	return next, err
}
