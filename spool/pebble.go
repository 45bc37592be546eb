package spool

import (
	"math"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"go.uber.org/zap"
)

const (
	// pebbleFormat is pinned: a newer Pebble must not raise it unasked, or the
	// previous release could no longer open the directory.
	pebbleFormat = pebble.FormatValueSeparation

	walMemTableSize     = 8 << 20
	catalogMemTableSize = 256 << 10
	// There can be many feeds, so each gets a smaller memtable than the WAL.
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
	fs    *volume
	dir   string
	cache *pebble.Cache
	log   *zap.Logger
	// fresh allows databases to be created. Otherwise a missing database means that data was lost.
	fresh    bool
	readOnly bool
	// alarm is raised when the health of the WAL log or of a feed's log changes.
	alarm chan<- struct{}
}

func (e environment) path(name string) string { return e.fs.PathJoin(e.dir, name) }

// options returns the settings that every database has. Each database needs a value of its own.
func (e environment) options(memTableSize uint64) *pebble.Options {
	log := e.log.Named("pebble")
	o := &pebble.Options{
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
				log.Debug("damaged table", zap.String("path", info.Path), zap.Error(info.Details))
			},
		},
	}
	o.Experimental.CompactionScheduler = new(serialScheduler)
	return o
}

// logOptions tune a database whose keys only grow. Its tables hardly overlap, so a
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
