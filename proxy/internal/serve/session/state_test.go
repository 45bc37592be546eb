package session

import "testing"

func TestMayLeaveState(t *testing.T) {
	for sql, want := range map[string]bool{
		"": false, "SELECT 1; SHOW timezone": false,
		"select count(1) from pg_publication where pubname in ('set', 'f(')":                                    false,
		"CREATE PUBLICATION p FOR TABLE t (a) WITH (publish = 'update'); SELECT pg_catalog.pg_is_in_recovery()": false,

		"SET timezone = 'UTC'": true, "SELECT 1; LISTEN news": true,
		`SELECT "pg_advisory_lock"(1)`: true, "SELECT 1 INTO TEMP t": true,
		"DROP PUBLICATION p; SELECT nextval('s')":         true,
		"WITH w AS (INSERT INTO t DEFAULT VALUES) SELECT": true, "DO $$ $$": true,
		"SELECT pg_create_logical_replication_slot('s', 'pgoutput', true)": true,
		"DECLARE c CURSOR WITH HOLD FOR SELECT":                            true,
	} {
		if mayLeaveState(sql, true) != want {
			t.Errorf("%q should give %t", sql, want)
		}
	}
}
