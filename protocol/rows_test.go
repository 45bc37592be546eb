package protocol

import (
	"bytes"
	"encoding/binary"
	"testing"
	"unicode/utf8"
)

func TestQualifiedNames(t *testing.T) {
	for text, want := range map[string]QualifiedName{
		"t": {Name: "t"}, "s.T": {"s", "T"}, ` s . t`: {"s", "t"}, `"a.b"."c""d"`: {"a.b", `c"d`}, `s."*"`: {"s", "*"},
		"": {}, " ": {}, "a.b.c": {}, "a,b": {}, "s.*": {}, `"a`: {}, `""`: {}, "s.": {}, "\xff": {},
	} {
		if got, err := ParseQualifiedName(text); err == nil && got != want || (err != nil) != (want == QualifiedName{}) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func FuzzQualifiedName(f *testing.F) {
	f.Add("public", "t")
	f.Add(`a."b`, " C\n")
	f.Fuzz(func(t *testing.T, schema, name string) {
		want := QualifiedName{Schema: schema, Name: name}
		got, err := ParseQualifiedName(want.String())
		if got != want && name != "" && utf8.ValidString(schema) && utf8.ValidString(name) {
			t.Errorf("%s: got %+v, %v", want, got, err)
		}
	})
}

func FuzzParseRows(f *testing.F) {
	f.Add([]byte("U\x00\x00\x40\x00K\x00\x02t\x00\x00\x00\x011nN\x00\x02b\x00\x00\x00\x02abu"))
	f.Add([]byte("I\x00\x00\x40\x00N\x00\x02t\xff\xff\xff\xff"))
	f.Add([]byte("R\x00\x00\x40\x00public\x00t\x00d\x00\x02\x01id\x00\x00\x00\x00\x17"))
	f.Add([]byte("M\x01\x00\x00\x00\x00\x00\x00\x00\x09prefix"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := ParseOutput(data); err != nil {
			return
		}
		_, _ = ParseColumns(data)
		ParseDefinedName(data)
		ParseOrigin(data)
		ParseLogicalMessage(data)
		change, err := ParseRowChange(data, 2)
		if err == nil && (change.Old != nil && len(change.Old) != 2 || change.New != nil && len(change.New) != 2) {
			t.Errorf("got %+v", change)
		}
		// Written out again, the rows read the same.
		again := bytes.Clone(data[:5])
		for tag, row := range map[byte][]Value{'K': change.Old, 'N': change.New} {
			if row != nil {
				again = append(again, tag, 0, 2)
			}
			for _, v := range row {
				again = append(again, byte(v.Kind))
				if v.Data != nil {
					again = append(binary.BigEndian.AppendUint32(again, uint32(len(v.Data))), v.Data...)
				}
			}
		}
		got, _ := ParseRowChange(again, 2)
		equal(t, "rows", [][]Value{got.Old, got.New}, [][]Value{change.Old, change.New})
	})
}
