package protocol

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"
)

func FuzzCopiedTable(f *testing.F) {
	for sql, want := range map[string]string{
		"COPY public.t TO STDOUT":                                       "public.t",
		`COPY "My".  "from" (a, b) TO STDOUT WITH (FORMAT binary)`:      `"My".from`,
		`COPY (SELECT a, "from" FROM ONLY s.t WHERE (a > 1)) TO STDOUT`: "s.t",
		"COPY (SELECT a FROM s.t) TO STDOUT":                            "s.t",
		"COPY s.\"caf\xe9\" TO STDOUT":                                  `s."caf<e9>"`,
		"COPY t TO STDOUT":                                              "",
		"COPY (":                                                        "",
		"SELECT a FROM s.t":                                             "",
	} {
		if got, found := CopiedTable(sql); got.String() != want || found != (want != "") {
			f.Errorf("%s: got %s, want %s", sql, got, want)
		}
		f.Add(sql)
	}
	f.Fuzz(func(t *testing.T, sql string) {
		if table, found := CopiedTable(sql); !found && table != (QualifiedName{}) {
			t.Errorf("%s: found nothing, and %s", sql, table)
		}
	})
}

func TestOnlySomeSettingsWriteOtherText(t *testing.T) {
	a := map[string]string{
		"datestyle": "ISO, MDY", "extra_float_digits": "1", "timezone": "UTC", "bytea_output": "hex", "lc_monetary": "C",
	}
	b := map[string]string{
		"datestyle": "ISO, DMY", "extra_float_digits": "3", "timezone": "Etc/UTC", "bytea_output": "escape",
	}
	c := map[string]string{
		"datestyle": "SQL, DMY", "extra_float_digits": "0", "timezone": "Asia/Tokyo", "bytea_output": "hex",
	}
	const want = "[bytea_output] [datestyle extra_float_digits timezone]"
	if got := fmt.Sprint(OtherText(a, b), OtherText(a, c)); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if Shapes("timezone", pgtype.DateOID) || !Shapes("datestyle", pgtype.DateOID) || !Shapes("timezone", 16384) {
		t.Error("a setting shapes the wrong types")
	}
}
