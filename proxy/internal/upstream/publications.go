package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// The commands in this file need a connection in Logical mode, ForControl, whose search_path is the catalog alone.

// CheckPublications returns PostgreSQL's error for the first of the publications that does not exist now.
func (c *Conn) CheckPublications(publications []string) error {
	if len(publications) == 0 {
		return nil
	}
	missing, err := c.exec("SELECT asked FROM " + askedNames(publications) +
		" WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_publication WHERE pubname = kept)")
	if len(missing) > 0 {
		return protocol.Errorf(protocol.UndefinedObject, "publication %q does not exist", missing[0])
	}
	return err
}

// askedNames returns a relation of some names, each as it was asked for and as PostgreSQL keeps it. That is shorter if
// it has too many bytes in the database's encoding.
func askedNames(names []string) string {
	return "(SELECT DISTINCT asked, asked::pg_catalog.name AS kept FROM pg_catalog.unnest(ARRAY[" + textList(names) +
		"]::pg_catalog.text[]) asked) names"
}

// schemaMembers returns a relation of the schemas in publications, which is empty before PostgreSQL 15.
func (c *Conn) schemaMembers() string {
	if c.MajorVersion() < 15 {
		return "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid, '0'::xid AS xmin WHERE false)"
	}
	return "pg_publication_namespace"
}

// lookQuery gives a feedback.Look. It locks no table of the user's, and so waits for no DDL. It reads the xmin of
// catalog rows, because that changes with every update, even one that is undone later. Its arguments are the
// publications, the relation of schemas, the highest OID of the last look, and an expression for the exclusions.
const lookQuery = `WITH members AS (SELECT oid FROM pg_publication_rel UNION ALL SELECT oid FROM %[2]s n)
	SELECT (SELECT json_object_agg(asked, p.oid || ':' || encode(sha256(concat_ws(';', p.xmin,
			(SELECT string_agg(r.oid || ':' || r.xmin, ',' ORDER BY r.oid)
				FROM pg_publication_rel r WHERE r.prpubid = p.oid),
			(SELECT string_agg(n.oid::text, ',' ORDER BY n.oid) FROM %[2]s n WHERE n.pnpubid = p.oid),
			(WITH RECURSIVE tree(id) AS (
				SELECT r.prrelid FROM pg_publication_rel r WHERE r.prpubid = p.oid
				UNION SELECT c.oid FROM %[2]s n
					JOIN pg_class c ON c.relnamespace = n.pnnspid AND c.relkind IN ('r', 'p') WHERE n.pnpubid = p.oid
				UNION SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.id)
			SELECT string_agg(id::text, ',' ORDER BY id) FROM tree))::bytea), 'base64'))
		FROM pg_publication p, %[1]s WHERE p.pubname = kept),
	count(*), count(*) FILTER (WHERE oid <= %[3]d::oid), coalesce(max(oid), 0),
	CASE WHEN pg_is_in_recovery() OR NOT current_setting('track_counts')::bool THEN -1
		ELSE pg_stat_get_tuples_deleted('pg_publication_rel'::regclass)
			+ coalesce(pg_stat_get_tuples_deleted(to_regclass('pg_publication_namespace')), 0) END,
	CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END,
	pg_snapshot_xmin(pg_current_snapshot()), pg_snapshot_xmax(pg_current_snapshot()), %[4]s
	FROM members`

// exclusionsQuery gives Look.Exclusions on PostgreSQL 19, where a publication can have all tables but some, and can
// give up all its tables for all sequences.
const exclusionsQuery = `(SELECT encode(sha256(string_agg(id, ',' ORDER BY id)::bytea), 'base64')
	FROM (SELECT oid::text FROM pg_publication_rel WHERE prexcept
		UNION ALL SELECT oid || ':' || xmin FROM pg_publication WHERE puballsequences AND NOT puballtables) e(id))`

// LookAtPublications reads the present state of the publications, which the census compares with earlier ones.
func (c *Conn) LookAtPublications(publications []string, census feedback.Census) (look feedback.Look, err error) {
	exclusions := "NULL"
	if c.MajorVersion() >= 19 {
		exclusions = exclusionsQuery
	}
	query := fmt.Sprintf(lookQuery, askedNames(publications), c.schemaMembers(), census.LastMember, exclusions)
	result, err := c.queryRow(query, 9)
	if err != nil {
		return look, err
	}
	if result[0] != "" {
		if err := json.Unmarshal([]byte(result[0]), &look.Digests); err != nil {
			return look, err
		}
	}
	numbers := strings.Join(slices.Concat(result[1:5], result[6:8]), " ")
	_, err = fmt.Sscan(numbers, &look.Members, &look.Older, &look.LastMember, &look.Deleted, &look.Xmin, &look.Xmax)
	if err != nil {
		return look, fmt.Errorf("read the upstream's publications: %w", err)
	}
	look.Exclusions = result[8]
	look.Position, err = protocol.ParseLSN(result[5])
	return look, err
}

// publicationsQuery gives a protocol.Publication for each name. It goes through JSON, since not every version has
// every column. From PostgreSQL 16 on, a table without a column list has all its columns listed. A row's xmin is
// given the newest epoch that it can have. From 19 on, a publication of all tables has rows for its exceptions, and
// nothing shows when a table ceased to be one.
const publicationsQuery = `SELECT asked, json_build_object(
		'Actions', p.pubinsert::int + 2 * p.pubupdate::int + 4 * p.pubdelete::int + 8 * p.pubtruncate::int,
		'Altered', e.next - ((e.next - p.xmin::text::int8) & 4294967295),
		'AllTables', p.puballtables AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE r.prpubid = p.oid),
		'Reshapable', to_jsonb(p) ? 'puballsequences',
		'Open', p.puballtables OR to_jsonb(p) @> '{"puballsequences": true}'
			OR EXISTS (SELECT FROM %[2]s n WHERE n.pnpubid = p.oid)
			OR EXISTS (SELECT FROM pg_publication_rel r JOIN pg_class c ON c.oid = r.prrelid
				WHERE r.prpubid = p.oid AND c.relkind = 'p'),
		'Tables', (SELECT json_agg(json_build_object(
				'ID', c.oid::int8,
				'Name', '"' || replace(s.nspname, '"', '""') || '"."' || replace(c.relname, '"', '""') || '"',
				'Filter', %[3]s,
				'Columns', concat(nullif(to_jsonb(p) ->> 'pubgencols', 'n'),
					CASE WHEN EXISTS (SELECT FROM pg_publication_rel r
						WHERE r.prpubid = p.oid AND r.prrelid = c.oid AND to_jsonb(r) ->> 'prattrs' IS NOT NULL)
					THEN to_jsonb(t) ->> 'attrs' END),
				'Joined', (SELECT max(e.next - ((e.next - w.xmin::text::int8) & 4294967295)) FROM (SELECT p.xmin
					UNION ALL SELECT r.xmin FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = c.oid) w
					HAVING count(*) = 2 OR p.puballtables AND NOT to_jsonb(p) ? 'puballsequences'),
				'Ancestors', ARRAY(SELECT a.relid::oid::int8 FROM pg_partition_ancestors(c.oid) a
					WHERE a.relid <> c.oid),
				'Partitions', ARRAY(SELECT d.relid::oid::int8 FROM pg_partition_tree(c.oid) d WHERE d.relid <> c.oid)))
			FROM (SELECT * FROM pg_get_publication_tables(p.pubname::text)) t
				JOIN pg_class c ON c.oid = t.relid JOIN pg_namespace s ON s.oid = c.relnamespace))
	FROM pg_publication p, %[1]s, (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS next) e
	WHERE p.pubname = kept`

// Publications returns the present definitions of the named publications. It leaves out any that does not exist.
func (c *Conn) Publications(names []string) (map[string]protocol.Publication, error) {
	filter := "pg_get_expr(t.qual, c.oid)"
	if c.MajorVersion() < 15 {
		filter = "NULL"
	}
	rows, err := c.Query(fmt.Sprintf(publicationsQuery, askedNames(names), c.schemaMembers(), filter))
	if err != nil {
		return nil, err
	}
	publications := map[string]protocol.Publication{}
	for _, row := range rows {
		var publication protocol.Publication
		if err := json.Unmarshal([]byte(protocol.SpellBytes(row[1])), &publication); err != nil {
			return nil, fmt.Errorf("read publication %q: %w", row[0], err)
		}
		publications[row[0]] = publication
	}
	return publications, nil
}

// probeMessages is how many messages Decodes reads on PostgreSQL 14, which also sends empty transactions.
const probeMessages = 100_000

// ErrCannotTell says that the upstream does not let the relay peek at a slot.
var ErrCannotTell = errors.New("the upstream cannot tell whether a slot decodes")

// Decodes reports whether an inactive slot is known to decode its next change under some publications. It does not
// if one of them is younger than the change: PostgreSQL 18 then warns and goes without that publication, and older
// versions fail. If the upstream is a relay, the error is ErrCannotTell.
func (c *Conn) Decodes(ctx context.Context, slot protocol.SlotName, selection protocol.Selection) (bool, error) {
	messages := 1
	if c.MajorVersion() < 15 {
		messages = probeMessages
	}
	if _, err := c.exec("SET client_min_messages = warning"); err != nil {
		return false, err
	}
	c.warned = false
	_, err := c.execWaiting(ctx, advanceTimeout, fmt.Sprintf(
		"SELECT count(*) FROM pg_logical_slot_peek_binary_changes('%s', NULL, %d, "+
			"'proto_version', '1', 'publication_names', %s)",
		slot, messages, textList([]string{selection.PublicationNames()})))
	switch code := protocol.CodeOf(err); {
	case err == nil, code == protocol.UndefinedObject:
	case code.Transient():
		return false, err
	// Two column lists for one table, or a row filter that fails. The publications were found, and a direct slot fails
	// too.
	case !c.Relay() && (code == protocol.FeatureNotSupported || code[:2] == "22"):
		return !c.warned, nil
	default:
		return false, ErrCannotTell
	}
	return err == nil && !c.warned, nil
}

// textList returns a list of SQL expressions for the texts. They are in hex, since quoting depends on the encoding.
func textList(texts []string) string {
	values := make([]string, len(texts))
	for i, text := range texts {
		values[i] = fmt.Sprintf(
			"pg_catalog.convert_from(pg_catalog.decode('%x', 'hex'), pg_catalog.pg_client_encoding())", text)
	}
	return strings.Join(values, ", ")
}
