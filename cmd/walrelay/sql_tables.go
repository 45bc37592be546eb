package main

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// A change to a table is not one to the tables that inherit from it, but a change to a partitioned table
// is one to its partitions. ONLY would leave out both, and the stream does not say which kind a table is.
// So the statements ask the catalog of the server that runs them, as a subscriber does.

// ownRows returns a condition that is true for the rows of a table itself, or of its partitions.
func ownRows(table protocol.QualifiedName) string {
	return fmt.Sprintf("(tableoid = %s::regclass OR pg_partition_root(tableoid) IS NOT NULL)", nameLiteral(table))
}

// truncateOwnRows returns a statement that truncates tables together, with their partitions. options is appended to the
// TRUNCATE.
func truncateOwnRows(tables []protocol.QualifiedName, options string) string {
	list := "SELECT string_agg(CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || oid::regclass, ', ') " +
		"FROM pg_class WHERE oid = ANY (%s::regclass[])"
	return doBlock("EXECUTE 'TRUNCATE ' || (%s) || '%s';", fmt.Sprintf(list, nameArray(tables)), options)
}

// silenceTriggers returns a statement that keeps the tables' triggers and rules from firing, since the stream already
// has their effects. Setting session_replication_role takes a privilege, so the statement sets it only if such a
// trigger or rule exists. Foreign keys alone are left to act.
func silenceTriggers(tables []protocol.QualifiedName) string {
	const acting = "SELECT tgrelid FROM pg_trigger WHERE NOT tgisinternal AND tgenabled = 'O' " +
		"UNION SELECT ev_class FROM pg_rewrite WHERE ev_enabled = 'O'"
	return doBlock("IF EXISTS (SELECT FROM (%s) a (id), unnest(%s::text[]) t (name) "+
		"WHERE id = to_regclass(name) OR id IN (SELECT relid FROM pg_partition_tree(to_regclass(name)))) "+
		"THEN SET LOCAL session_replication_role = replica; END IF;", acting, nameArray(tables))
}

// doBlock returns a DO statement with the formatted body. It picks a dollar-quote tag that the body does not contain.
func doBlock(format string, args ...any) string {
	body, tag := fmt.Sprintf(format, args...), "$do"
	for strings.Contains(body, tag+"$") {
		tag += "o"
	}
	return fmt.Sprintf("DO %s$ BEGIN %s END %[1]s$", tag, body)
}

// nameLiteral returns a table's name as a string literal that can be cast to regclass, which knows no Unicode escapes.
func nameLiteral(table protocol.QualifiedName) string {
	return protocol.PrintableText(table.Quoted())
}

func nameArray(tables []protocol.QualifiedName) string {
	literals := make([]string, len(tables))
	for i, table := range tables {
		literals[i] = nameLiteral(table)
	}
	return "ARRAY[" + strings.Join(literals, ", ") + "]"
}
