package store

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/objstorage/objstorageprovider"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// TableMaker builds tables outside a database and hands them over. That writes each
// byte once, compressed, where a batch writes it to Pebble's log first.
type TableMaker struct {
	fs      vfs.FS
	prefix  string
	db      *Database
	options sstable.WriterOptions
	serial  atomic.Uint64
}

// NewTableMaker returns a maker of tables for db, which was opened with options. The tables' file names begin with
// name.
func NewTableMaker(env Environment, db *Database, options *pebble.Options, name string) *TableMaker {
	return &TableMaker{
		fs:      env.Volume,
		prefix:  env.Volume.PathJoin(env.Path(IncomingDir), name),
		db:      db,
		options: options.MakeWriterOptions(0, db.TableFormat()),
	}
}

// EmptyIncoming removes what a crash left in the directory of tables under construction.
func (e Environment) EmptyIncoming() error {
	if err := e.Volume.RemoveAll(e.Path(IncomingDir)); err != nil {
		return err
	}
	return e.Volume.MkdirAll(e.Path(IncomingDir), 0o700)
}

// Table is a table under construction. It must be ingested or abandoned.
type Table struct {
	maker *TableMaker
	path  string
	// Writer is nil once the table is finished.
	Writer *sstable.Writer
}

// Create begins an empty table. Its keys must be added in order.
func (m *TableMaker) Create() (*Table, error) {
	path := fmt.Sprintf("%s-%d.sst", m.prefix, m.serial.Add(1))
	f, err := m.fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	writer := sstable.NewWriter(objstorageprovider.NewFileWritable(f), m.options)
	return &Table{maker: m, path: path, Writer: writer}, nil
}

// Finish closes and syncs the table's file. A second call does nothing.
func (t *Table) Finish() error {
	writer := t.Writer
	t.Writer = nil
	if writer == nil {
		return nil
	}
	return writer.Close()
}

// Replace puts tables in the place of all keys in a range, in one durable step.
func (m *TableMaker) Replace(keys pebble.KeyRange, tables ...*Table) error {
	var paths []string
	for _, t := range tables {
		if err := t.Finish(); err != nil {
			return err
		}
		paths = append(paths, t.path)
	}
	if _, err := m.db.IngestAndExcise(context.Background(), paths, nil, nil, keys); err != nil {
		return err
	}
	// If a memtable has keys in the range, reads go on opening the old tables until it is flushed.
	return m.db.Flush()
}

// Ingest syncs the table and makes it a durable part of the database. An ingest
// overtakes unsynced batches, so there must be none.
func (t *Table) Ingest() error {
	err := t.Finish()
	if err == nil {
		err = t.maker.db.Ingest(context.Background(), []string{t.path})
	}
	if err != nil {
		return errors.Join(err, t.maker.fs.Remove(t.path))
	}
	return nil
}

// Abandon removes the table's file, unless it was ingested. If that fails, the next start removes the file.
func (t *Table) Abandon() {
	_ = t.Finish()
	_ = t.maker.fs.Remove(t.path)
}
