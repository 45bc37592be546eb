package protocol

import (
	"encoding/binary"
	"testing"
)

// keyedRelation describes a table of three columns. Each letter k in flags marks one as a part of the key.
func keyedRelation(table RelationID, identity byte, flags string) []byte {
	message := append(binary.BigEndian.AppendUint32([]byte("R"), uint32(table)), "s\x00t\x00"...)
	message = append(message, identity, 0, 3)
	for _, flag := range flags {
		message = append(appendBool(message, flag == 'k'), "c\x00\x00\x00\x00\x19\x00\x00\x00\x00"...)
	}
	return message
}

// tuple encodes a row. The values "null" and "unchanged" stand for those kinds.
func tuple(marker string, values ...string) string {
	data := append([]byte(marker), 0, byte(len(values)))
	for _, value := range values {
		if value == "null" || value == "unchanged" {
			data = append(data, value[0])
		} else {
			data = append(binary.BigEndian.AppendUint32(append(data, 't'), uint32(len(value))), value...)
		}
	}
	return string(data)
}

func TestRowsAreToldApartByTheirKeys(t *testing.T) {
	rows := func(relation []byte, kind, tuples string) [2]Digest {
		key, err := ParseTableKey(relation)
		if err != nil {
			t.Fatal(err)
		}
		found, left := key.Rows([]byte(kind + "\x00\x00\x00\x01" + tuples))
		return [2]Digest{found, left}
	}
	keyed, inserted := keyedRelation(1, 'd', "k-k"), tuple("N", "a", "x", "b")
	ab, ac := rows(keyed, "I", inserted)[0], rows(keyed, "I", tuple("N", "a", "x", "c"))[0]
	for name, other := range map[string]Digest{
		"none": 0, "another value": ac, "another table": rows(keyedRelation(2, 'd', "k-k"), "I", inserted)[0],
		"the values swapped":   rows(keyed, "I", tuple("N", "b", "x", "a"))[0],
		"the values cut apart": rows(keyed, "I", tuple("N", "ab", "x", ""))[0],
	} {
		if other == ab {
			t.Errorf("a row has the digest of %s", name)
		}
	}
	oldKey := tuple("K", "a", "null", "b")
	for name, c := range map[string]struct{ got, want [2]Digest }{
		"an update":             {rows(keyed, "U", tuple("N", "a", "unchanged", "b")), [2]Digest{ab, ab}},
		"a delete":              {rows(keyed, "D", oldKey), [2]Digest{ab, ab}},
		"a changed key":         {rows(keyed, "U", oldKey+tuple("N", "a", "y", "c")), [2]Digest{ab, ac}},
		"a partition's old row": {rows(keyed, "U", tuple("O", "a", "x", "b")+tuple("N", "a", "y", "c")), [2]Digest{ab, ac}},
		"a key out of line":     {got: rows(keyed, "U", oldKey+tuple("N", "unchanged", "y", "b"))},
		"a missing key":         {got: rows(keyed, "D", tuple("K", "a", "x", "null"))},
		"a cut within the key":  {got: rows(keyed, "I", inserted[:len(inserted)-1])},
		"no key":                {got: rows(keyedRelation(1, 'n', "---"), "I", inserted)},
		"a full identity":       {got: rows(keyedRelation(1, 'f', "kkk"), "I", inserted)},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %v, want %v", name, c.got, c.want)
		}
	}
	if got := rows(keyedRelation(1, 'd', "k--"), "I", inserted[:len(inserted)-1]); got[0] == 0 {
		t.Error("a cut after the key hides the row")
	}
}

func FuzzTableKey(f *testing.F) {
	f.Add(keyedRelation(1, 'd', "k-k"), []byte("U\x00\x00\x00\x01"+tuple("K", "a", "null", "b")+tuple("N", "a", "", "c")))
	f.Fuzz(func(t *testing.T, relation, change []byte) {
		key, _ := ParseTableKey(relation)
		if found, left := key.Rows(change); (found == 0) != (left == 0) {
			t.Error("only one of two rows is known")
		}
	})
}
