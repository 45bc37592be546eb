package spool

import (
	"bytes"
	"errors"
	"io/fs"
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// keyRange is a table's first and last key.
type keyRange struct{ first, last []byte }

// tables returns the key ranges of the database's tables, ordered by their last keys. It reads no table, so it also
// lists those whose files are damaged or missing. A closed database has no tables.
func (db *database) tables() (all []keyRange) {
	_ = db.whileOpen(func() error {
		levels, err := db.SSTables()
		if errors.Is(err, fs.ErrNotExist) {
			all, err = tablesInManifest(db.DB)
			return err
		}
		for _, level := range levels {
			for _, table := range level {
				all = append(all, keyRange{table.Smallest.UserKey, table.Largest.UserKey})
			}
		}
		return err
	})
	slices.SortFunc(all, func(a, b keyRange) int { return bytes.Compare(a.last, b.last) })
	return all
}

// tableStart returns the first key of the last table that begins before key, or nil.
func (db *database) tableStart(key []byte) (start []byte) {
	for _, table := range db.tables() {
		if bytes.Compare(table.first, key) < 0 && bytes.Compare(table.first, start) > 0 {
			start = table.first
		}
	}
	return start
}

// successor returns the smallest key that is greater than key.
func successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

// copyKeys copies the keys in [lower, upper) into a table. It stops at the key for which isLast is true, because a
// step past that key may lead into a damaged table.
func (db *database) copyKeys(to *table, lower, upper []byte, isLast func(*pebble.Iterator) bool) error {
	return db.scan(lower, upper, func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid; valid = iter.Next() {
			if err := to.writer.Set(iter.Key(), iter.Value()); err != nil || isLast(iter) {
				return err
			}
		}
		return nil
	})
}

// wholeTablesFrom returns where a removal of all keys from key on must begin so that it splits no table. A damaged
// table can only be removed whole.
func (db *database) wholeTablesFrom(key []byte) []byte {
	first := key
	for _, table := range db.tables() {
		if bytes.Compare(table.last, key) >= 0 && bytes.Compare(table.first, first) < 0 {
			first = table.first
		}
	}
	return first
}
