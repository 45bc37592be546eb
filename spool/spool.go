package spool

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"
)

// Options configure Open.
type Options struct {
	// Log gets Pebble's errors. A failed write or sync of Pebble's own log goes to
	// Log.Fatal, which must end the process: Pebble would report the commit as done.
	Log *zap.Logger
}

// Spool is an open data directory.
type Spool struct {
	fs      vfs.FS
	dir     string
	log     *zap.Logger
	lock    io.Closer
	catalog *Catalog
	wal     *WAL
}

// Open locks a data directory and opens it, setting it up first if it is new.
func Open(dir string, options Options) (*Spool, error) {
	s, err := openOnDisk(dir, options)
	if err != nil {
		return nil, fmt.Errorf("open data directory %q: %w", dir, err)
	}
	return s, nil
}

func openOnDisk(dir string, options Options) (*Spool, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	// Look first, so that somebody else's directory keeps its mode.
	if _, err := inspectDirectory(vfs.Default, dir); err != nil {
		return nil, err
	}
	if err := os.Chmod(dir, 0o700); err != nil {
		return nil, err
	}
	return open(vfs.Default, dir, options)
}

func open(fs vfs.FS, dir string, options Options) (_ *Spool, err error) {
	s := &Spool{fs: fs, dir: dir, log: options.Log}
	if s.lock, err = fs.Lock(fs.PathJoin(dir, lockFile)); err != nil {
		return nil, fmt.Errorf("cannot lock it; is another relay running there? (%w)", err)
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.Close())
		}
	}()
	fresh, err := inspectDirectory(fs, dir)
	if err != nil {
		return nil, err
	}

	cache := pebble.NewCache(cacheSize)
	defer cache.Unref()
	env := environment{fs: fs, dir: dir, cache: cache, log: options.Log, fresh: fresh}
	if s.catalog, err = openCatalog(env); err != nil {
		return nil, fmt.Errorf("catalog: %w", err)
	}
	if s.wal, err = openWAL(env, s.catalog); err != nil {
		return nil, fmt.Errorf("WAL log: %w", err)
	}
	if !fresh {
		return s, s.removeStrayFeeds()
	}
	if s.wal.View().Started() {
		return nil, fmt.Errorf("it holds WAL, but its %s file is missing", formatFile)
	}
	return s, writeFormat(fs, dir)
}

// Catalog returns the store of slots and other small records.
func (s *Spool) Catalog() *Catalog { return s.catalog }

// WAL returns the log of physical WAL.
func (s *Spool) WAL() *WAL { return s.wal }

// FreeSpace returns how many more bytes the volume can give.
func (s *Spool) FreeSpace() (uint64, error) {
	usage, err := s.fs.GetDiskUsage(s.dir)
	return usage.AvailBytes, err
}

// Close releases the directory. Nothing else may be using the spool, and feeds' logs must be closed.
func (s *Spool) Close() error {
	var errs []error
	if s.wal != nil {
		errs = append(errs, closeDB(s.wal.db))
	}
	if s.catalog != nil {
		errs = append(errs, closeDB(s.catalog.db))
	}
	return errors.Join(append(errs, s.lock.Close())...)
}
