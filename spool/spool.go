package spool

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Options configure Open.
type Options struct {
	// Log gets Pebble's errors. A failed sync, or a failed write to Pebble's own log, goes to
	// Log.Fatal, which must end the process: Pebble would report the commit as done.
	Log *zap.Logger
	// ReadOnly opens a directory as it is, for Verify. It does not migrate it.
	ReadOnly bool
	// Stopping, once closed, has a write that waits for space end the process soon. Open and Close would wait with it.
	Stopping <-chan struct{}
	// DescribeFormat1 makes up the headers that a feed's blocks of format 1 lack, from the plugin's messages. If it is
	// nil, reading such a block fails.
	DescribeFormat1 protocol.ItemDescriber
}

// Spool is an open data directory.
type Spool struct {
	fs      *volume
	dir     string
	options Options
	lock    io.Closer
	catalog *Catalog
	wal     *WAL
	alarm   chan struct{}

	feedsMu sync.Mutex
	// feeds are the logs that are open.
	feeds map[feedback.FeedID]*FeedLog
}

// Open locks a data directory and opens it, setting it up first if it is new, and migrating it if it has an earlier format.
func Open(dir string, options Options) (*Spool, error) {
	s, err := openOnDisk(dir, options)
	if err != nil {
		return nil, fmt.Errorf("open data directory %q: %w", dir, err)
	}
	return s, nil
}

func openOnDisk(dir string, options Options) (*Spool, error) {
	if options.ReadOnly {
		if fresh, err := inspectDirectory(vfs.Default, dir); err != nil || fresh {
			return nil, cmp.Or(err, errors.New("no relay has used it"))
		}
		return open(vfs.Default, dir, options)
	}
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
	s := &Spool{
		fs: &volume{FS: fs, dir: dir, log: options.Log, stopping: options.Stopping}, dir: dir, options: options,
		alarm: make(chan struct{}, 1), feeds: map[feedback.FeedID]*FeedLog{},
	}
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
	env := s.environment(cache, fresh)
	if s.catalog, err = openCatalog(env); err != nil {
		return nil, fmt.Errorf("catalog: %w", err)
	}
	if s.wal, err = openWAL(env, s.catalog); err != nil {
		return nil, fmt.Errorf("WAL log: %w", err)
	}
	if options.ReadOnly {
		return s, nil
	}
	if err := env.emptyIncoming(); err != nil {
		return nil, err
	}
	if !fresh {
		if err := s.migrate(); err != nil {
			return nil, err
		}
		return s, s.removeStrayFeeds()
	}
	if s.wal.View().Started() {
		return nil, fmt.Errorf("it holds WAL, but its %s file is missing", formatFile)
	}
	if err := syncAncestors(fs, dir); err != nil {
		return nil, err
	}
	return s, writeFormat(s.fs, dir)
}

// CheckDirectory refuses what Open would for its format or for other files in it. It changes nothing.
func CheckDirectory(dir string) error {
	_, err := inspectDirectory(vfs.Default, dir)
	return err
}

func (s *Spool) environment(cache *pebble.Cache, fresh bool) environment {
	return environment{fs: s.fs, dir: s.dir, cache: cache, log: s.options.Log, fresh: fresh, readOnly: s.options.ReadOnly, alarm: s.alarm}
}

// Catalog returns the store of slots and other small records.
func (s *Spool) Catalog() *Catalog { return s.catalog }

// WAL returns the log of physical WAL.
func (s *Spool) WAL() *WAL { return s.wal }

// Close releases the directory. Nothing else may be using the spool, and feeds' logs must be closed.
func (s *Spool) Close() error {
	var errs []error
	if s.wal != nil {
		errs = append(errs, s.wal.db.close())
	}
	if s.catalog != nil {
		errs = append(errs, s.catalog.db.close())
	}
	return errors.Join(append(errs, s.lock.Close())...)
}
