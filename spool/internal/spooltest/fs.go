// Package spooltest has the fixtures that the tests of the spool's packages share: made-up WAL and feed items, the
// checks that read them back, and a file system that can lose its power.
package spooltest

import (
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/store"
	"github.com/walrelay/walrelay/spool/wal"
)

// Seeds returns how many of a random test's runs to make. The race detector slows them tenfold.
func Seeds(n uint64) uint64 {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return n / 4
	}
	return n
}

// CrashableFS keeps clones out of Link and ReuseForWrite. MemFS takes a read lock twice
// in those, and deadlocks if a clone asks for the write lock in between.
type CrashableFS struct {
	*vfs.MemFS
	mu sync.Mutex
}

// ReuseForWrite is MemFS's method, but never runs during a Clone.
func (fs *CrashableFS) ReuseForWrite(oldname, newname string, category vfs.DiskWriteCategory) (vfs.File, error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.MemFS.ReuseForWrite(oldname, newname, category)
}

// Link is MemFS's method, but never runs during a Clone.
func (fs *CrashableFS) Link(oldname, newname string) error {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.MemFS.Link(oldname, newname)
}

// Clone returns the file system as a power cut would leave it now.
func (fs *CrashableFS) Clone(config vfs.CrashCloneCfg) *vfs.MemFS {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.CrashClone(config)
}

// FilesLike returns the sorted paths of the files in dir whose names contain part, without twins and Pebble's marker
// files.
func FilesLike(t *testing.T, fs vfs.FS, dir, part string) (paths []string) {
	t.Helper()
	names, err := fs.List(dir)
	must(t, err)
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.Contains(name, part) && !strings.HasPrefix(name, store.TwinPrefix) && !strings.HasPrefix(name, "marker") {
			paths = append(paths, fs.PathJoin(dir, name))
		}
	}
	return paths
}

// Parts are the catalog and the logs of a new data directory, without the checks and the lock of package spool.
type Parts struct {
	catalog  *catalog.Catalog
	wal      *wal.Log
	feedLogs *feedlog.Dir
}

// NewParts sets up the parts on an empty file system. They are closed when the test ends.
func NewParts(t *testing.T, fs vfs.FS) *Parts {
	t.Helper()
	cache, log := pebble.NewCache(store.CacheSize), zap.NewNop()
	defer cache.Unref()
	env := store.Environment{Volume: store.NewVolume(fs, "", log, nil), Cache: cache, Log: log, Fresh: true}
	cat, err := catalog.Open(env)
	must(t, err)
	t.Cleanup(func() { must(t, cat.Close()) })
	walLog, err := wal.Open(env, cat)
	must(t, err)
	t.Cleanup(func() { must(t, walLog.Close()) })
	must(t, env.EmptyIncoming())
	return &Parts{catalog: cat, wal: walLog, feedLogs: feedlog.NewDir(env, cat, nil, feedback.DefaultMemory)}
}

// Catalog returns the catalog.
func (p *Parts) Catalog() *catalog.Catalog { return p.catalog }

// WAL returns the WAL log, which has not begun.
func (p *Parts) WAL() *wal.Log { return p.wal }

// FeedLogs returns the directory of the feeds' logs.
func (p *Parts) FeedLogs() *feedlog.Dir { return p.feedLogs }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
