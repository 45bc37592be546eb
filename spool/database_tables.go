package spool

import (
	"bytes"
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// keyRange is a table's first and last key.
type keyRange struct{ first, last []byte }

// tables reads no table. They come by last key. A closed database has none.
func (db *database) tables() (all []keyRange) {
	// SSTables would fail if a file is missing. A version stays valid only while an iterator has it.
	_ = db.whileOpen(func() error {
		for {
			version := db.DebugCurrentVersion()
			pin, err := db.NewIter(nil)
			if err != nil {
				return err
			}
			if db.DebugCurrentVersion() != version {
				_ = pin.Close() // It has read nothing.
				continue
			}
			for _, level := range version.Levels {
				for table := range level.All() {
					all = append(all, keyRange{table.Smallest().UserKey, table.Largest().UserKey})
				}
			}
			return pin.Close()
		}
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

func successor(key []byte) []byte { return append(bytes.Clone(key), 0) }

// copyKeys copies [lower, upper) into a table. isLast saves it the step past the last key, which may lead into damage.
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

// wholeTablesFrom returns the first key of the tables that hold any from key on. A damaged table can only be removed whole.
func (db *database) wholeTablesFrom(key []byte) []byte {
	first := key
	for _, table := range db.tables() {
		if bytes.Compare(table.last, key) >= 0 && bytes.Compare(table.first, first) < 0 {
			first = table.first
		}
	}
	return first
}
