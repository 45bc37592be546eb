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
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/store"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	defaultOpenTables = 64
	// openTablesShards is fixed, because each shard of the cache of open tables needs a useful part of its size.
	openTablesShards = 4
)

// Options configure Open.
type Options struct {
	// Log gets Pebble's errors. A failed sync, or a failed write to Pebble's own log, goes to
	// Log.Fatal, which must end the process: Pebble would report the commit as done.
	Log *zap.Logger
	// ReadOnly opens a directory as it is, for Verify. It does not migrate it.
	ReadOnly bool
	// Stopping is closed when the relay is to stop. A write that waits for space on a full volume then ends the process
	// soon, because Open and Close would wait for that write.
	Stopping <-chan struct{}
	// MaxSize is spool.max_size, or zero. The ballast and the logs' tables are kept small beside it.
	MaxSize uint64
	// Memory is max_memory, which sizes the feeds' memtables. Zero stands for the default.
	Memory feedback.MemoryBudget
	// OpenTables is how many tables the databases keep open together. If it is zero, they keep defaultOpenTables.
	OpenTables int
	// DescribeFormat1 makes up the headers that a feed's blocks of format 1 lack, from the plugin's messages. If it is
	// nil, reading such a block fails.
	DescribeFormat1 protocol.ItemDescriber
}

// Spool is an open data directory.
type Spool struct {
	fs      *store.Volume
	dir     string
	options Options
	lock    io.Closer
	// openTables outlives Open, since a feed's log can be opened at any time.
	openTables *pebble.FileCache
	catalog    *catalog.Catalog
	wal        *wal.Log
	feedLogs   *feedlog.Dir
	// alarm gets a value when a log may have new damage.
	alarm chan struct{}

	coldMu sync.Mutex
	// archive is nil unless the logs read through one. cold is what they read from there.
	archive *archive.Reader
	cold    map[feedback.FeedID]feedback.Spans
}

// Open locks a data directory and opens it. It sets up a new directory first, and migrates one of an earlier format.
func Open(dir string, options Options) (*Spool, error) {
	s, err := openOnDisk(dir, options)
	if err != nil {
		return nil, fmt.Errorf("open data directory %q: %w", dir, err)
	}
	return s, nil
}

// openOnDisk creates the directory if need be, makes it private, and opens it on the real file system.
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

// open opens a directory on any file system, so that tests can use one that crashes.
func open(fs vfs.FS, dir string, options Options) (_ *Spool, err error) {
	s := &Spool{
		fs: store.NewVolume(fs, dir, options.Log, options.Stopping), dir: dir, options: options,
		alarm: make(chan struct{}, 1),
	}
	s.SetMaxSize(options.MaxSize)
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

	cache := pebble.NewCache(store.CacheSize)
	defer cache.Unref()
	s.openTables = pebble.NewFileCache(openTablesShards, cmp.Or(options.OpenTables, defaultOpenTables))
	env := store.Environment{
		Volume: s.fs, Dir: dir, Cache: cache, Log: options.Log, Fresh: fresh, ReadOnly: options.ReadOnly, Alarm: s.alarm,
		OpenTables: s.openTables,
	}
	if s.catalog, err = catalog.Open(env); err != nil {
		return nil, fmt.Errorf("catalog: %w", err)
	}
	if s.wal, err = wal.Open(env, s.catalog); err != nil {
		return nil, fmt.Errorf("WAL log: %w", err)
	}
	s.feedLogs = feedlog.NewDir(env, s.catalog, options.DescribeFormat1, cmp.Or(options.Memory, feedback.DefaultMemory))
	if options.ReadOnly {
		return s, nil
	}
	if err := env.EmptyIncoming(); err != nil {
		return nil, err
	}
	if !fresh {
		if err := s.migrate(); err != nil {
			return nil, err
		}
		return s, s.feedLogs.RemoveStrays()
	}
	if s.wal.View().Started() {
		return nil, fmt.Errorf("it holds WAL, but its %s file is missing", formatFile)
	}
	if err := store.SyncAncestors(fs, dir); err != nil {
		return nil, err
	}
	return s, writeFormat(s.fs, dir)
}

// CheckDirectory fails if Open would refuse the directory, for its format or for foreign files in it. It changes
// nothing.
func CheckDirectory(dir string) error {
	_, err := inspectDirectory(vfs.Default, dir)
	return err
}

// Catalog returns the store of slots and other small records.
func (s *Spool) Catalog() *catalog.Catalog { return s.catalog }

// WAL returns the log of physical WAL.
func (s *Spool) WAL() *wal.Log { return s.wal }

// FeedLogs returns the directory of the feeds' logs.
func (s *Spool) FeedLogs() *feedlog.Dir { return s.feedLogs }

// FreeSpace returns how many more bytes the spool may take from its volume.
func (s *Spool) FreeSpace() (uint64, error) { return s.fs.FreeSpace() }

// Cramped reports whether the volume is so full that nothing new may be received. It goes by the last measurement,
// which writes and FreeSpace take.
func (s *Spool) Cramped() bool { return s.fs.Cramped() }

// Close releases the directory. Nothing else may be using the spool, and feeds' logs must be closed.
func (s *Spool) Close() error {
	var errs []error
	if s.wal != nil {
		errs = append(errs, s.wal.Close())
	}
	if s.catalog != nil {
		errs = append(errs, s.catalog.Close())
	}
	if s.openTables != nil {
		s.openTables.Unref()
	}
	return errors.Join(append(errs, s.lock.Close())...)
}
