package protocol

import (
	"strconv"
	"strings"
)

// ddlNotePrefix is the prefix of the event trigger's logical messages.
const ddlNotePrefix = "walrelay.ddl"

// DDLTriggerBody is the code of the event trigger's function. Its message has the OID of each publication that a
// command has changed, and the word "tables" if that may have created, moved or dropped a table. ALTER TABLE is noted
// at its start, since DETACH PARTITION CONCURRENTLY commits before its end. The sequence shows at once, and to any
// session, that there has been such a command.
const DDLTriggerBody = `
DECLARE
  notes text[] := '{}';
BEGIN
  IF tg_event = 'ddl_command_start' OR tg_tag = 'ALTER EXTENSION' THEN
    notes := '{tables}';
  ELSIF tg_event = 'sql_drop' THEN
    notes := ARRAY(SELECT CASE
        WHEN o.object_type = 'publication' THEN o.objid::text
        WHEN o.object_type LIKE 'publication %'
          THEN (SELECT p.oid::text FROM pg_publication p WHERE p.pubname = o.address_args[1])
        WHEN o.object_type = 'table' AND NOT o.is_temporary THEN 'tables' END
      FROM pg_event_trigger_dropped_objects() o);
  ELSE
    notes := ARRAY(SELECT CASE
        WHEN c.object_type = 'publication' THEN c.objid::text
        WHEN c.object_type LIKE 'publication %' THEN (SELECT p.oid::text FROM pg_publication p
          WHERE p.pubname = (pg_identify_object_as_address(c.classid, c.objid, 0)).object_args[1])
        WHEN c.command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO') AND c.schema_name <> 'pg_temp'
          THEN 'tables' END
      FROM pg_event_trigger_ddl_commands() c);
  END IF;
  notes := ARRAY(SELECT DISTINCT n FROM unnest(notes) n WHERE n IS NOT NULL);
  IF cardinality(notes) > 0 THEN
    PERFORM nextval('walrelay_ddl.commands');
    PERFORM pg_logical_emit_message(true, '` + ddlNotePrefix + `', array_to_string(notes, ' '));
  END IF;
END
`

// DDLTriggerSQL installs the event trigger by which a relay without WAL learns of changes to publications.
const DDLTriggerSQL = `-- Run this as a superuser, in each database whose consumers are to share a feed.
-- DROP SCHEMA walrelay_ddl CASCADE removes it.
BEGIN;
CREATE SCHEMA walrelay_ddl;
CREATE SEQUENCE walrelay_ddl.commands;
GRANT USAGE ON SCHEMA walrelay_ddl TO PUBLIC;
GRANT SELECT ON walrelay_ddl.commands TO PUBLIC;
CREATE FUNCTION walrelay_ddl.note() RETURNS event_trigger
  LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$` + DDLTriggerBody + `$$;
CREATE EVENT TRIGGER walrelay_ddl_start ON ddl_command_start WHEN TAG IN ('ALTER TABLE')
  EXECUTE FUNCTION walrelay_ddl.note();
CREATE EVENT TRIGGER walrelay_ddl_drop ON sql_drop EXECUTE FUNCTION walrelay_ddl.note();
CREATE EVENT TRIGGER walrelay_ddl_end ON ddl_command_end EXECUTE FUNCTION walrelay_ddl.note();
ALTER EVENT TRIGGER walrelay_ddl_start ENABLE ALWAYS;
ALTER EVENT TRIGGER walrelay_ddl_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER walrelay_ddl_end ENABLE ALWAYS;
COMMIT;
`

// DDLNote is a message of that trigger. Any role can forge one, so it may only raise doubt.
type DDLNote struct {
	Publications []uint32
	Tables       bool
	// Garbled says that the message is not one of the trigger's, or was not read whole.
	Garbled bool
}

// ParseDDLNote reads a logical message, or its first piece, and reports whether that has the trigger's prefix.
func ParseDDLNote(m XLogData) (note DDLNote, is bool) {
	prefix, content := ParseLogicalMessage(m.Data)
	if string(prefix) != ddlNotePrefix {
		return note, false
	}
	note.Garbled = m.Missing > 0
	for word := range strings.FieldsSeq(string(content)) {
		oid, err := strconv.ParseUint(word, 10, 32)
		if err == nil {
			note.Publications = append(note.Publications, uint32(oid))
		}
		note.Tables, note.Garbled = note.Tables || word == "tables", note.Garbled || err != nil && word != "tables"
	}
	return note, true
}
