package store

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

	// WALMemTableSize is the size of a memtable of the WAL log.
	WALMemTableSize = 8 << 20
	// CatalogMemTableSize is the size of a memtable of the catalog, which shares a cache with the WAL log.
	CatalogMemTableSize = 256 << 10

	// CacheSize leaves 4 MiB for blocks after the two memtables that Pebble charges
	// to the cache for each database. A log is read once, so more would not help.
	CacheSize = 2*(WALMemTableSize+CatalogMemTableSize) + 4<<20

	// MaxBatchSize bounds the bytes of a group commit to a log.
	MaxBatchSize = 1 << 20

	// maxManifestSize is the size at which a MANIFEST is written anew. Every flush and every trim adds to it and to its
	// twin, and Pebble would let that go on to 128 MB. Pebble waits longer if the new MANIFEST would be large too.
	maxManifestSize = 32 << 10

	// backgroundErrorPause keeps Pebble from retrying a failed flush thousands of
	// times a second.
	backgroundErrorPause = 100 * time.Millisecond
)

// Environment is what the databases of one directory share.
type Environment struct {
	// Volume is the file system, and Dir is the data directory on it.
	Volume *Volume
	Dir    string
	// Cache is the block cache of the databases that are opened next.
	Cache *pebble.Cache
	// OpenTables is the cache of open tables, which bounds their file descriptors. If it is nil, each database has its
	// own.
	OpenTables *pebble.FileCache
	Log        *zap.Logger
	// Fresh allows databases to be created. Otherwise a missing database means that data was lost.
	Fresh    bool
	ReadOnly bool
	// Alarm is raised when the health of the WAL log or of a feed's log changes.
	Alarm chan<- struct{}
}

// Path returns the path of a file or a subdirectory of the data directory.
func (e Environment) Path(name string) string { return e.Volume.PathJoin(e.Dir, name) }

// Options returns the settings that every database has. Each database needs a value of its own.
func (e Environment) Options(memTableSize uint64) *pebble.Options {
	log := e.Log.Named("pebble")
	o := &pebble.Options{
		Cache:               e.Cache,
		FileCache:           e.OpenTables,
		Logger:              quietLogger{log.Sugar()},
		ErrorIfNotExists:    !e.Fresh,
		FormatMajorVersion:  pebbleFormat,
		MaxManifestFileSize: maxManifestSize,
		MemTableSize:        memTableSize,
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

// LogOptions returns the settings for a log, which is a database whose keys only grow. Its tables hardly overlap, so a
// compaction could only rewrite what is about to be trimmed.
func (e Environment) LogOptions(memTableSize uint64) *pebble.Options {
	o := e.Options(memTableSize)
	o.MemTableStopWritesThreshold = 4
	o.DisableAutomaticCompactions = true
	o.DisableTableStats = true
	o.L0StopWritesThreshold = math.MaxInt32
	o.TargetFileSizes[0] = e.Volume.tableSize(memTableSize)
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
