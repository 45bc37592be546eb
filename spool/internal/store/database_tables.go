package store

import (
	"bytes"
	"errors"
	"io/fs"
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// TableRange is a table's first and last key.
type TableRange struct{ First, Last []byte }

// Tables returns the key ranges of the database's tables, ordered by their last keys. It reads no table, so it also
// lists those whose files are damaged or missing. A closed database has no tables.
func (db *Database) Tables() (all []TableRange) {
	_ = db.WhileOpen(func() error {
		levels, err := db.SSTables()
		if errors.Is(err, fs.ErrNotExist) {
			all, err = tablesInManifest(db.DB)
			return err
		}
		for _, level := range levels {
			for _, table := range level {
				all = append(all, TableRange{table.Smallest.UserKey, table.Largest.UserKey})
			}
		}
		return err
	})
	slices.SortFunc(all, func(a, b TableRange) int { return bytes.Compare(a.Last, b.Last) })
	return all
}

// TableStart returns the first key of the last table that begins before key, or nil.
func (db *Database) TableStart(key []byte) (start []byte) {
	for _, table := range db.Tables() {
		if bytes.Compare(table.First, key) < 0 && bytes.Compare(table.First, start) > 0 {
			start = table.First
		}
	}
	return start
}

// Successor returns the smallest key that is greater than key.
func Successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

// CopyKeys copies the keys in [lower, upper) into a table. It stops at the key for which isLast is true, because a
// step past that key may lead into a damaged table.
func (db *Database) CopyKeys(to *Table, lower, upper []byte, isLast func(*pebble.Iterator) bool) error {
	return db.Scan(lower, upper, func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid; valid = iter.Next() {
			if err := to.Writer.Set(iter.Key(), iter.Value()); err != nil || isLast(iter) {
				return err
			}
		}
		return nil
	})
}

// WholeTablesFrom returns where a removal of all keys from key on must begin so that it splits no table. A damaged
// table can only be removed whole.
func (db *Database) WholeTablesFrom(key []byte) []byte {
	first := key
	for _, table := range db.Tables() {
		if bytes.Compare(table.Last, key) >= 0 && bytes.Compare(table.First, first) < 0 {
			first = table.First
		}
	}
	return first
}
