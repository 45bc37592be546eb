package catalog

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"
)

// These limits apply to a relay's own writes too, so that it never stores what its mirror would refuse.
const (
	maxRecordName  = 64 << 10
	maxRecordValue = 256 << 20
)

// changeOp says what a change does. The numbers are sent to mirrors.
type changeOp uint8

const (
	opPut          changeOp = 1
	opDelete       changeOp = 2
	opDeletePrefix changeOp = 3
)

// change is one step of a write to the catalog. Both Pebble's batch and the journal's entry are made from changes.
type change struct {
	op  changeOp
	key recordKey
	// value is empty unless op is opPut.
	value []byte
}

// checkShape fails unless the catalog could have such a change. It does not decode the value.
func (c change) checkShape() error {
	spec, known := kindSpecs[c.key.kind]
	switch {
	case !known:
		return fmt.Errorf("unknown kind of record %d", c.key.kind)
	case c.op != opPut && c.op != opDelete && c.op != opDeletePrefix:
		return fmt.Errorf("unknown operation %d", c.op)
	case len(c.key.name) > maxRecordName || len(c.value) > maxRecordValue:
		return fmt.Errorf("record %.100q is too large", c.key)
	case spec.single() && c.key.name != "":
		return fmt.Errorf("record %q cannot have a name", spec.prefix)
	case c.op != opPut && len(c.value) > 0:
		return fmt.Errorf("deletion of %.100q has a value", c.key)
	}
	return nil
}

func (c change) addTo(batch *pebble.Batch) error {
	switch c.op {
	case opPut:
		return batch.Set(c.key.bytes(), c.value, nil)
	case opDelete:
		return batch.Delete(c.key.bytes(), nil)
	case opDeletePrefix:
		return batch.DeleteRange(c.key.bytes(), c.key.prefixEnd(), nil)
	}
	panic("spool: a change was not checked")
}

// changeList collects the changes of one write, which take effect in order. The zero value is an empty list.
type changeList struct {
	changes []change
	// err is set once a record could not be encoded. Catalog.commit then stores nothing.
	err error
}

// addRecord adds a change that creates or replaces a JSON record.
func addRecord[T record](list *changeList, key recordKey, r T) {
	value, err := json.Marshal(r)
	list.err = errors.Join(list.err, err)
	list.put(key, value)
}

func (l *changeList) put(key recordKey, value []byte) {
	l.changes = append(l.changes, change{op: opPut, key: key, value: value})
}

func (l *changeList) delete(key recordKey) {
	l.changes = append(l.changes, change{op: opDelete, key: key})
}

func (l *changeList) deletePrefix(prefix recordKey) {
	l.changes = append(l.changes, change{op: opDeletePrefix, key: prefix})
}
