package protocol

import "testing"

func asItIs(name []byte) []byte { return name }

func TestAShapeHasAllButTheReplicaIdentity(t *testing.T) {
	message := func(schema, table string, columns ...Attribute) []byte {
		return RelationMessage(1, []byte(schema), []byte(table), columns)
	}
	column := func(name string, oid uint32, modifier int32) Attribute {
		return Attribute{Name: []byte(name), Type: oid, Modifier: modifier}
	}
	a, b := column("a", 23, -1), column("b", 1043, 9)
	seen := map[Shape]bool{}
	for _, relation := range [][]byte{
		message("s", "t", a, b), message("s", "t", b, a), message("s", "t", a), message("s", "t"), message("s", "u", a, b),
		message("", "st", a, b), message("s", "t", a, column("c", 1043, 9)), message("s", "t", a, column("b", 25, 9)),
		message("s", "t", a, column("b", 1043, 10)),
	} {
		shape := ShapeOf(relation, asItIs)
		if _, err := ParseColumns(relation); err != nil || seen[shape] {
			t.Errorf("%q is malformed (%v), or has another's shape", relation, err)
		}
		seen[shape] = true
	}
	keyed := message("s", "t", a, b)
	keyed[9], keyed[12] = 'd', 1
	if columns, _ := ParseColumns(keyed); !columns[0].Key || !seen[ShapeOf(keyed, asItIs)] {
		t.Errorf("a replica identity changes the shape of %v", columns)
	}
}

func FuzzShapeOf(f *testing.F) {
	f.Add(RelationMessage(1, []byte("s"), []byte("t"), []Attribute{{Name: []byte("a"), Type: 23}}))
	f.Add([]byte("R"))
	f.Fuzz(func(t *testing.T, relation []byte) {
		if ShapeOf(relation, asItIs) == 0 {
			t.Error("a shape is zero")
		}
	})
}
