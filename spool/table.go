package spool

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

// tableMaker builds tables outside a database and hands them over. That writes each
// byte once, compressed, where a batch writes it to Pebble's log first.
type tableMaker struct {
	fs      vfs.FS
	prefix  string
	db      *database
	options sstable.WriterOptions
	serial  atomic.Uint64
}

func newTableMaker(env environment, db *database, options *pebble.Options, name string) *tableMaker {
	return &tableMaker{
		fs:      env.fs,
		prefix:  env.fs.PathJoin(env.path(incomingDir), name),
		db:      db,
		options: options.MakeWriterOptions(0, db.TableFormat()),
	}
}

// emptyIncoming removes the tables that a crash left.
func (e environment) emptyIncoming() error {
	if err := e.fs.RemoveAll(e.path(incomingDir)); err != nil {
		return err
	}
	return e.fs.MkdirAll(e.path(incomingDir), 0o700)
}

// table is a table under construction. It must be ingested or abandoned.
type table struct {
	maker *tableMaker
	path  string
	// writer is nil once the table is finished.
	writer *sstable.Writer
}

func (m *tableMaker) create() (*table, error) {
	path := fmt.Sprintf("%s-%d.sst", m.prefix, m.serial.Add(1))
	f, err := m.fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	writer := sstable.NewWriter(objstorageprovider.NewFileWritable(f), m.options)
	return &table{maker: m, path: path, writer: writer}, nil
}

// finish syncs the table. It may be called again.
func (t *table) finish() error {
	writer := t.writer
	t.writer = nil
	if writer == nil {
		return nil
	}
	return writer.Close()
}

// replace puts tables in the place of all keys in a range, in one durable step.
func (m *tableMaker) replace(keys pebble.KeyRange, tables ...*table) error {
	var paths []string
	for _, t := range tables {
		if err := t.finish(); err != nil {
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

// ingest syncs the table and makes it a durable part of the database. An ingest
// overtakes unsynced batches, so there must be none.
func (t *table) ingest() error {
	err := t.finish()
	if err == nil {
		err = t.maker.db.Ingest(context.Background(), []string{t.path})
	}
	if err != nil {
		return errors.Join(err, t.maker.fs.Remove(t.path))
	}
	return nil
}

// abandon removes the table, unless it was ingested. The next start removes whatever this leaves.
func (t *table) abandon() {
	_ = t.finish()
	_ = t.maker.fs.Remove(t.path)
}
