package integration

import (
	"fmt"
	"strings"
	"testing"
)

// expectExactInSQL has a slot for each list of options, and compares what the SQL functions return for it and for its
// twin. A list is empty or begins with a comma.
func (s *pluginScene) expectExactInSQL(lists ...string) {
	s.t.Helper()
	relayed, direct := s.Login(s.relay), s.Login(s.publisher)
	for i, options := range lists {
		slot := fmt.Sprint("s", i)
		s.takeOver(s.relay, slot, "")
		outcome(relayed, fmt.Sprintf("SELECT pg_logical_slot_peek_binary_changes('%s', NULL, 1%s)", slot, options))
	}
	middle := s.publisher.Insert(2)
	end := s.writeEverything()
	// Only the primary knows which transaction has sent a message that is not part of it.
	const rows = "SELECT md5(string_agg(concat_ws(' ', lsn, CASE WHEN position('longlong' IN data) = 0 THEN xid END, " +
		"md5(data)), ',')), count(*) FROM pg_logical_slot_%s_changes('NAME', %s%%s)"
	const position = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'NAME' -- %s"
	upTo := func(lsn fmt.Stringer) string { return fmt.Sprintf("'%s', NULL", lsn) }
	for i, options := range lists {
		for _, format := range []string{
			fmt.Sprintf(rows, "peek", upTo(end)), fmt.Sprintf(rows, "peek_binary", upTo(end)),
			fmt.Sprintf(rows, "peek_binary", "NULL, 9"), fmt.Sprintf(rows, "get_binary", upTo(middle)), position,
			fmt.Sprintf(rows, "get", "NULL, 3"), position, fmt.Sprintf(rows, "get_binary", upTo(end)), position,
		} {
			sql, slot := fmt.Sprintf(format, options), fmt.Sprint("s", i)
			want := worded(direct, strings.Replace(sql, "NAME", slot+"_direct", 1))
			equal(s.t, sql, worded(relayed, strings.Replace(sql, "NAME", slot, 1)), want)
			lacks(s.t, want, "|0", "does not exist")
		}
	}
}

func TestTestDecodingInSQLIsThatOfADirectSlot(t *testing.T) {
	newPluginScene(t, "test_decoding").expectExactInSQL(
		"", ", 'skip-empty-xacts', '1', 'include-xids', '0', 'include-timestamp', '1'", ", 'force-binary', '1'")
}
