package control

import (
	"hash/maphash"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// keyDigester reduces rows to their keys. Digests from different digesters cannot be compared.
type keyDigester struct{ hash maphash.Hash }

// describe fills in a change's keys. format stands for the options that the row's values were written under.
func (k *keyDigester) describe(c *feedback.QueuedChange, row admin.Row, format string) {
	old, updated := keyColumns(row.Old), keyColumns(row.New)
	c.WholeKey = len(updated) == len(row.New) && row.New != nil || row.OldIsWhole && len(old) == len(row.Old)
	for _, column := range row.New {
		c.KeepsValues = c.KeepsValues || column.Unchanged
	}
	// An update has the old key only if that has changed, is the whole row, or is stored out of line.
	if row.Op == protocol.OpUpdate && row.Old == nil {
		old = updated
	}
	for i := range min(len(old), len(updated)) {
		if updated[i].Unchanged {
			updated[i] = old[i]
		}
	}
	c.Old, c.New = k.key(old), k.key(updated)
	if row.Op == protocol.OpUpdate && c.New == 0 {
		c.Old = 0 // A row that cannot be followed is not known.
	}

	shape := updated
	if row.Op == protocol.OpDelete {
		shape = old
	}
	k.hash.Reset()
	k.add(format)
	for _, column := range shape {
		k.add(column.Name)
		k.add(column.Type.Name)
	}
	c.KeyShape = k.hash.Sum64()
}

func keyColumns(columns []admin.Column) (key []admin.Column) {
	for _, column := range columns {
		if column.Key {
			key = append(key, column)
		}
	}
	return key
}

// key returns the digest of a row's key columns. It is zero if there are none, or if the value of one was not sent.
func (k *keyDigester) key(columns []admin.Column) feedback.RowKey {
	if len(columns) == 0 {
		return 0
	}
	k.hash.Reset()
	for _, column := range columns {
		switch {
		case column.Unchanged:
			return 0
		case column.Value == nil:
			maphash.WriteComparable(&k.hash, -1)
		default:
			k.add(*column.Value)
		}
	}
	return feedback.RowKey(max(k.hash.Sum64(), 1))
}

// add adds a text to the digest. It puts the length first, so that no two lists of texts give the same bytes.
func (k *keyDigester) add(text string) {
	maphash.WriteComparable(&k.hash, len(text))
	_, _ = k.hash.WriteString(text) // It cannot fail.
}
