package store

// This file has all that the spool takes from Pebble beyond its supported interface. Both uses serve the recovery
// from damage, for which Pebble has no interface. pebble_internals_test.go fails if an upgrade changes either.

import (
	"bytes"
	"io"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2"
	pebblelog "github.com/cockroachdb/pebble/v2/record"
)

// tablesInManifest returns the key range of every table, whether its file exists or not.
//
// The supported call, SSTables, fails as a whole if one file was missing when the database was opened. The spool
// needs just that table's range, to fetch its contents again. Only DebugCurrentVersion tells it.
func tablesInManifest(db *pebble.DB) ([]TableRange, error) {
	for {
		// A version is valid only while something refers to it. An iterator refers to the version that is current
		// when it is made, which is this one if no other has been installed in between.
		version := db.DebugCurrentVersion()
		pin, err := db.NewIter(nil)
		if err != nil {
			return nil, err
		}
		if db.DebugCurrentVersion() != version {
			_ = pin.Close() // The iterator has read nothing, so it has no error.
			continue
		}
		var tables []TableRange
		for _, level := range version.Levels {
			for table := range level.All() {
				tables = append(tables, TableRange{table.Smallest().UserKey, table.Largest().UserKey})
			}
		}
		return tables, pin.Close()
	}
}

// wholeRecords rewrites the content of one of Pebble's log files, so that it ends cleanly before the first damaged
// record. Pebble would refuse to open a database whose log is damaged in the middle.
//
// It relies on a log file being named by its number, and on Pebble replaying what record.Writer writes.
func wholeRecords(name string, content []byte) []byte {
	number, _ := strconv.ParseUint(strings.TrimSuffix(name, logSuffix), 10, 64)
	var log bytes.Buffer
	in, out := newLogReader(pebblelog.NewReader, content, number), pebblelog.NewWriter(&log)
	for {
		next, err := in.Next()
		var batch []byte
		if err == nil {
			batch, err = io.ReadAll(next)
		}
		if err != nil {
			_ = out.Close() // Writes to memory do not fail.
			return log.Bytes()
		}
		_, _ = out.WriteRecord(batch)
	}
}

// newLogReader calls record.NewReader. It is generic because Pebble does not export the type of a log's number.
func newLogReader[Number ~uint64](
	open func(io.Reader, Number) *pebblelog.Reader, content []byte, number uint64,
) *pebblelog.Reader {
	return open(bytes.NewReader(content), Number(number))
}
