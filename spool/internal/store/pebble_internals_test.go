package store

import (
	"bytes"
	"errors"
	"io/fs"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"
)

// openBareLog opens a database with a log's options, but with no seal to repair it.
func openBareLog(t *testing.T, mem vfs.FS) *Database {
	t.Helper()
	options := Environment{Volume: new(Volume), Log: zap.NewNop(), Fresh: true}.LogOptions(WALMemTableSize)
	options.FS, options.DisableConsistencyCheck = mem, true
	db, err := pebble.Open("", options)
	must(t, err)
	return &Database{DB: db}
}

func newestFileWithSuffix(t *testing.T, mem vfs.FS, suffix string) string {
	t.Helper()
	names, err := mem.List("")
	must(t, err)
	return slices.Max(slices.DeleteFunc(names, func(name string) bool { return !strings.HasSuffix(name, suffix) }))
}

func TestTablesAreListedWhateverBecameOfTheirFiles(t *testing.T) {
	for name, c := range map[string]struct {
		harm func(mem vfs.FS, path string) error
		// listErr is the error of SSTables. If a missing file no longer causes one, tablesInManifest can go.
		listErr error
	}{
		"whole":   {harm: func(vfs.FS, string) error { return nil }},
		"damaged": {harm: func(mem vfs.FS, path string) error { return WriteFile(mem, path, []byte("junk")) }},
		"missing": {harm: vfs.FS.Remove, listErr: fs.ErrNotExist},
	} {
		t.Run(name, func(t *testing.T) {
			mem := vfs.NewMem()
			db := openBareLog(t, mem)
			want := []TableRange{{[]byte("a"), []byte("c")}, {[]byte("d"), []byte("f")}}
			for _, table := range want {
				must(t, errors.Join(db.Set(table.First, nil, nil), db.Set(table.Last, nil, nil), db.Flush()))
			}
			must(t, db.Close())
			must(t, c.harm(mem, newestFileWithSuffix(t, mem, ".sst")))

			db = openBareLog(t, mem)
			defer func() { must(t, db.Close()) }()
			if _, err := db.SSTables(); !errors.Is(err, c.listErr) {
				t.Errorf("SSTables returned %v, want %v", err, c.listErr)
			}
			if got := db.Tables(); !reflect.DeepEqual(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestPebbleReplaysALogThatWasCutAtItsDamage(t *testing.T) {
	mem := vfs.NewMem()
	db := openBareLog(t, mem)
	for _, key := range []string{"before", "damaged", "later"} {
		must(t, db.Set([]byte(key), make([]byte, 40<<10), pebble.Sync))
	}
	must(t, db.Close())
	name := newestFileWithSuffix(t, mem, logSuffix)
	content, err := ReadFile(mem, name)
	must(t, err)
	content[bytes.Index(content, []byte("damaged"))] ^= 1
	must(t, WriteFile(mem, name, wholeRecords(name, content)))

	db = openBareLog(t, mem)
	defer func() { must(t, db.Close()) }()
	var keys []string
	must(t, db.Scan(nil, nil, func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid; valid = iter.Next() {
			keys = append(keys, string(iter.Key()))
		}
		return nil
	}))
	if !slices.Equal(keys, []string{"before"}) {
		t.Errorf("the database has the keys %q", keys)
	}
}
