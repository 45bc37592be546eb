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
	dir     string
	db      *pebble.DB
	options sstable.WriterOptions
	serial  atomic.Uint64
}

func newTableMaker(env environment, db *pebble.DB, options *pebble.Options) (*tableMaker, error) {
	m := &tableMaker{
		fs: env.fs, dir: env.path(incomingDir), db: db,
		options: options.MakeWriterOptions(0, db.TableFormat()),
	}
	if err := env.fs.RemoveAll(m.dir); err != nil {
		return nil, err
	}
	return m, env.fs.MkdirAll(m.dir, 0o700)
}

// table is a table under construction. It must be ingested or abandoned.
type table struct {
	maker  *tableMaker
	path   string
	writer *sstable.Writer
}

func (m *tableMaker) create() (*table, error) {
	path := m.fs.PathJoin(m.dir, fmt.Sprintf("%d.sst", m.serial.Add(1)))
	f, err := m.fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	return &table{maker: m, path: path, writer: sstable.NewWriter(objstorageprovider.NewFileWritable(f), m.options)}, nil
}

// ingest syncs the table and makes it a durable part of the database. An ingest
// overtakes unsynced batches, so there must be none.
func (t *table) ingest() error {
	err := t.writer.Close()
	if err == nil {
		err = t.maker.db.Ingest(context.Background(), []string{t.path})
	}
	if err != nil {
		return errors.Join(err, t.maker.fs.Remove(t.path))
	}
	return nil
}

// abandon cleans up after a failure. Its own errors add nothing to that one, and the
// next start removes whatever is left.
func (t *table) abandon() {
	_ = t.writer.Close()
	_ = t.maker.fs.Remove(t.path)
}
