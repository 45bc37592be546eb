package upstream

import (
	"encoding/json"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// definitionsQuery gives each table of some publications, with the columns that pgoutput sends of it. It goes through
// JSON, since PostgreSQL 14 has no column lists, and 15 lists no columns for a table that has none. Names are bytes,
// since JSON could not carry every client_encoding.
const definitionsQuery = `SELECT DISTINCT ON (c.oid) json_build_object(
		'ID', c.oid::int8,
		'Schema', encode(convert_to(s.nspname, pg_client_encoding()), 'base64'),
		'Name', encode(convert_to(c.relname, pg_client_encoding()), 'base64'),
		'Columns', ARRAY(SELECT json_build_object('Name', encode(convert_to(a.attname, pg_client_encoding()), 'base64'),
				'Type', a.atttypid::int8, 'Modifier', a.atttypmod)
			FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
				AND CASE jsonb_typeof(listed) WHEN 'array' THEN listed @> to_jsonb(a.attnum) ELSE a.attgenerated = '' END
			ORDER BY a.attnum))
	FROM pg_publication p, LATERAL (SELECT * FROM pg_get_publication_tables(p.pubname::text)) t
		JOIN pg_class c ON c.oid = t.relid JOIN pg_namespace s ON s.oid = c.relnamespace,
		jsonb_extract_path(to_jsonb(t), 'attrs') listed
	WHERE p.pubname::text IN (%s) ORDER BY c.oid`

// Definitions returns the Relation message that each table of some publications would have now, but for its replica
// identity. It needs a connection in Logical mode, ForControl, and fails if a table is locked for over two seconds.
func (c *Conn) Definitions(publications []string) (map[protocol.RelationID][]byte, error) {
	if _, err := c.exec("SET jit = off; SET lock_timeout = '2s'"); err != nil {
		return nil, err
	}
	rows, err := c.Query(fmt.Sprintf(definitionsQuery, textList(publications)))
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
