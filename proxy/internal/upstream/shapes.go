package upstream

import (
	"encoding/json"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// definitionsQuery gives each table that some publications send changes under, with the columns that pgoutput sends of
// it. Unlike pg_get_publication_tables it locks no table, so during a migration it shows the columns from before.
//
// In tree, a partition is covered if its changes go under an ancestor's name, and excepted if PostgreSQL 19 leaves it
// out of all tables. The query goes through JSON, since not every version has every column. Names are bytes, since JSON
// could not carry every client_encoding. Its arguments are the publications, and the relation of their schemas.
const definitionsQuery = `WITH RECURSIVE
	pubs AS (SELECT oid, puballtables, pubviaroot, to_jsonb(p) @> '{"pubgencols": "s"}' AS stored
		FROM pg_publication p, %[1]s WHERE p.pubname = kept),
	tree(pub, id, covered, excepted) AS (
		SELECT p.oid, r.prrelid, false, to_jsonb(r) @> '{"prexcept": true}'
			FROM pubs p JOIN pg_publication_rel r ON r.prpubid = p.oid
		UNION SELECT p.oid, c.oid, false, false FROM pubs p, pg_class c
			WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p')
				AND (p.puballtables OR (p.oid, c.relnamespace) IN (SELECT pnpubid, pnnspid FROM %[2]s n))
		UNION SELECT t.pub, c.oid, p.pubviaroot, t.excepted FROM tree t JOIN pubs p ON p.oid = t.pub
			JOIN pg_inherits i ON i.inhparent = t.id JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition),
	members AS (SELECT pub, id, bool_or(covered) AS covered FROM tree GROUP BY pub, id HAVING NOT bool_or(excepted))
	SELECT DISTINCT ON (c.oid) json_build_object(
		'ID', c.oid::int8,
		'Schema', encode(convert_to(s.nspname, pg_client_encoding()), 'base64'),
		'Name', encode(convert_to(c.relname, pg_client_encoding()), 'base64'),
		'Columns', ARRAY(SELECT json_build_object('Name', encode(convert_to(a.attname, pg_client_encoding()), 'base64'),
				'Type', a.atttypid::int8, 'Modifier', a.atttypmod)
			FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
				AND CASE jsonb_typeof(listed) WHEN 'array' THEN listed @> to_jsonb(a.attnum)
					ELSE a.attgenerated = '' OR a.attgenerated = 's' AND p.stored END
			ORDER BY a.attnum))
	FROM (SELECT pub, id, bool_or(covered) OVER (PARTITION BY id) AS covered FROM members) m
		JOIN pubs p ON p.oid = m.pub JOIN pg_class c ON c.oid = m.id JOIN pg_namespace s ON s.oid = c.relnamespace
		LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid,
		jsonb_extract_path(to_jsonb(r), 'prattrs') listed
	WHERE NOT m.covered AND (c.relkind = 'r' AND c.relpersistence = 'p' OR c.relkind = 'p' AND p.pubviaroot)
	ORDER BY c.oid`

// Definitions returns the Relation message that each table of some publications would have now, but for its replica
// identity. It needs a connection in Logical mode, ForControl.
func (c *Conn) Definitions(publications []string) (map[protocol.RelationID][]byte, error) {
	if _, err := c.exec("SET jit = off; SET lock_timeout = '2s'"); err != nil {
		return nil, err
	}
	rows, err := c.Query(fmt.Sprintf(definitionsQuery, askedNames(publications), c.schemaMembers()))
	if err != nil {
		return nil, err
	}
	definitions := make(map[protocol.RelationID][]byte, len(rows))
	for _, row := range rows {
		var table struct {
			ID           protocol.RelationID
			Schema, Name []byte
			Columns      []protocol.Attribute
		}
		if err := json.Unmarshal([]byte(row[0]), &table); err != nil {
			return nil, fmt.Errorf("read the columns of the published tables: %w", err)
		}
		definitions[table.ID] = protocol.RelationMessage(table.ID, table.Schema, table.Name, table.Columns)
	}
	return definitions, nil
}
