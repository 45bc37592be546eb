package protocol

import (
	"strings"
	"testing"
)

func TestExclusiveDatabase(t *testing.T) {
	for sql, want := range map[string]string{
		`DROP DATABASE Shop;`:                         "DROP DATABASE shop",
		`drop /* x */ database if exists "S" (force)`: "DROP DATABASE S",
		`ALTER DATABASE a RENAME TO b`:                "ALTER DATABASE a",
		`ALTER DATABASE a SET TABLESPACE t`:           "ALTER DATABASE a",
		`CREATE DATABASE b WITH OWNER o TEMPLATE = a`: "CREATE DATABASE a",
		`CREATE DATABASE template TEMPLATE a`:         "CREATE DATABASE a",
		`CREATE DATABASE b`:                           "",
		`CREATE DATABASE b TEMPLATE`:                  "",
		`ALTER DATABASE a SET work_mem = '1GB'`:       "",
		`DROP DATABASE`:                               "",
		`DROP TABLE database`:                         "",
		`SELECT database a`:                           "",
		``:                                            "",
	} {
		tokens, _ := LexSQL(sql, true)
		command, database := ExclusiveDatabase(tokens)
		if got := strings.TrimSpace(command + " " + database); got != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
}
