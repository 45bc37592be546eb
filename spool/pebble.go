package spool

import (
	"errors"
	"math"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// pebbleFormat is pinned: a newer Pebble must not raise it unasked, or the
	// previous release could no longer open the directory.
	pebbleFormat = pebble.FormatValueSeparation

	walMemTableSize     = 8 << 20
	catalogMemTableSize = 256 << 10
	// There can be many feeds, so each gets less.
	feedMemTableSize = 4 << 20
	feedCacheSize    = 2*feedMemTableSize + 1<<20
	feedOpenFiles    = 64

	// cacheSize leaves 4 MiB for blocks after the two memtables that Pebble charges
	// to the cache for each database. A log is read once, so more would not help.
	cacheSize = 2*(walMemTableSize+catalogMemTableSize) + 4<<20

	// backgroundErrorPause keeps Pebble from retrying a failed flush thousands of
	// times a second.
	backgroundErrorPause = 100 * time.Millisecond
)

// environment is what the databases of one directory share.
type environment struct {
	fs    vfs.FS
	dir   string
	cache *pebble.Cache
	log   *zap.Logger
	// fresh allows databases to be created. Otherwise a missing one is lost data.
	fresh bool
}

func (e environment) path(name string) string { return e.fs.PathJoin(e.dir, name) }

func (e environment) options(memTableSize uint64) *pebble.Options {
	log := e.log.Named("pebble")
	return &pebble.Options{
		FS:                 e.fs,
		Cache:              e.cache,
		Logger:             quietLogger{log.Sugar()},
		ErrorIfNotExists:   !e.fresh,
		FormatMajorVersion: pebbleFormat,
		MemTableSize:       memTableSize,
		EventListener: &pebble.EventListener{
			BackgroundError: func(err error) {
				log.Error("background work failed", zap.Error(err))
				time.Sleep(backgroundErrorPause)
			},
			// Without a handler a damaged table ends the process; with one, the read fails.
			DataCorruption: func(info pebble.DataCorruptionInfo) {
				log.Error("damaged table", zap.String("path", info.Path), zap.Error(info.Details))
			},
		},
	}
}

// logOptions tune a database whose keys only grow. Its tables never overlap, so a
// compaction could only rewrite what is about to be trimmed.
func (e environment) logOptions(memTableSize uint64) *pebble.Options {
	o := e.options(memTableSize)
	o.MemTableStopWritesThreshold = 4
	o.DisableAutomaticCompactions = true
	o.DisableTableStats = true
	o.L0StopWritesThreshold = math.MaxInt32
	o.MaxOpenFiles = 256
	o.TargetFileSizes[0] = 2 * int64(memTableSize)
	o.Levels[0] = pebble.LevelOptions{
		BlockSize:      64 << 10,
		IndexBlockSize: 256 << 10,
		Compression:    func() *sstable.CompressionProfile { return sstable.MinLZCompression },
	}
	o.EnsureDefaults()
	return o
}

// quietLogger lowers Pebble's routine messages to debug level.
type quietLogger struct{ *zap.SugaredLogger }

func (l quietLogger) Infof(format string, args ...any) { l.Debugf(format, args...) }

// closeDB flushes first. Pebble takes damage to its newest log for a torn write and
// drops the rest in silence, whereas damage to a table is reported.
func closeDB(db *pebble.DB) error { return errors.Join(db.Flush(), db.Close()) }

// diskSize leaves out files that are about to be deleted.
func diskSize(db *pebble.DB) uint64 {
	m := db.Metrics()
	return m.Table.Local.LiveSize + max(m.WAL.PhysicalSize, m.WAL.Size) + m.WAL.ObsoletePhysicalSize
}

// scan runs visit with an iterator over [lower, upper), and closes it: an open
// iterator pins trimmed files, so none may outlive a call.
func scan(db *pebble.DB, lower, upper []byte, visit func(*pebble.Iterator) error) error {
	iter, err := db.NewIter(&pebble.IterOptions{LowerBound: lower, UpperBound: upper})
	if err != nil {
		return err
	}
	err = visit(iter)
	// A failed read looks like the end of the keys to visit, so the iterator's error
	// comes first.
	if closeErr := iter.Close(); pebble.IsCorruptionError(closeErr) {
		cause, _, _ := strings.Cut(closeErr.Error(), "\n")
		return protocol.Errorf(protocol.DataCorrupted, "the spool is damaged: %s", cause).
			WithHint("A consumer that needs this part must get it from the upstream or an archive, or start anew.")
	} else if closeErr != nil {
		return closeErr
	}
	return err
}
