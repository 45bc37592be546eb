package upstream

import (
	"fmt"
	"strconv"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// triggerQuery gives a text that stands for the catalog rows of protocol.DDLTriggerSQL, or null unless all are as that
// makes them. Its argument is the function's code, whose white space does not count.
const triggerQuery = `SELECT string_agg(concat_ws(':', e.oid, e.xmin, f.xmin, c.oid), ',' ORDER BY e.oid)
	FROM pg_event_trigger e JOIN pg_proc f ON f.oid = e.evtfoid JOIN pg_namespace s ON s.oid = f.pronamespace
		JOIN pg_class c ON c.relnamespace = s.oid AND c.relname = 'commands' AND c.relkind = 'S'
	WHERE s.nspname = 'walrelay_ddl' AND e.evtenabled = 'A'
		AND regexp_replace(f.prosrc, '[[:space:]]+', '', 'g') = regexp_replace(%s, '[[:space:]]+', '', 'g')
		AND (e.evtevent::text, coalesce(e.evttags, '{}'))
			IN (('ddl_command_start', '{ALTER TABLE}'), ('sql_drop', '{}'), ('ddl_command_end', '{}'))
	HAVING count(DISTINCT e.evtevent) = 3`

func triggerExpression() string {
	return "(" + fmt.Sprintf(triggerQuery, textList([]string{protocol.DDLTriggerBody})) + ")"
}

// countDDL returns how many commands the event trigger has noted, committed or not. The trigger must be installed.
func (c *Conn) countDDL() (int64, error) {
	result, err := c.queryRow("SELECT last_value + is_called::int FROM walrelay_ddl.commands", 1)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(result[0], 10, 64)
}

// MarkQuiet returns a mark of the present for the count in an inventory just taken. It is zero if a transaction with a
// noted command is still running: that keeps its lock on the sequence. The mark takes a transaction ID.
func (c *Conn) MarkQuiet(count int64) (feedback.Quiet, error) {
	busy, err := c.exec(`SELECT true FROM pg_locks l JOIN pg_database d ON d.oid = l.database
		WHERE d.datname = current_database() AND l.relation = 'walrelay_ddl.commands'::regclass
			AND l.mode = 'RowExclusiveLock'`)
	if err != nil || len(busy) > 0 {
		return feedback.Quiet{}, err
	}
	result, err := c.queryRow("SELECT pg_current_xact_id()", 1)
	if err != nil {
		return feedback.Quiet{}, err
	}
	xid, err := strconv.ParseUint(result[0], 10, 64)
	return feedback.Quiet{Commands: count, Since: protocol.FullXID(xid)}, err
}
