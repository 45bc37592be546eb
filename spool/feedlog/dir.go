package feedlog

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Dir is the directory of the feeds' logs. It creates, opens and removes them, and knows which are open. It is safe
// for concurrent use.
type Dir struct {
	// env has no cache, because each log gets its own.
	env      store.Environment
	catalog  *catalog.Catalog
	describe protocol.ItemDescriber
	memory   feedback.MemoryBudget

	mu sync.Mutex
	// logs has the logs that are open.
	logs map[feedback.FeedID]*Log
	// archive is nil unless the logs read through one. cold is what each of them reads from there.
	archive *archive.Reader
	cold    map[feedback.FeedID]feedback.Spans
}

// SetCold has each log read some spans from an archive. The reader may change only while no log is open. Only package
// spool calls it.
func (d *Dir) SetCold(reader *archive.Reader, cold map[feedback.FeedID]feedback.Spans) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.archive, d.cold = reader, cold
	for id, l := range d.logs {
		if !slices.Equal(l.View().cold, cold[id]) {
			l.setCold(cold[id])
		}
	}
}

// NewDir returns the feeds' directory within a data directory. Only package spool calls it. describe makes up the
// headers of blocks of format 1; if it is nil, reading such a block fails.
func NewDir(
	env store.Environment, cat *catalog.Catalog, describe protocol.ItemDescriber, memory feedback.MemoryBudget,
) *Dir {
	env.Cache = nil
	return &Dir{env: env, catalog: cat, describe: describe, memory: memory, logs: map[feedback.FeedID]*Log{}}
}

func (d *Dir) path(id feedback.FeedID) string {
	return d.env.Volume.PathJoin(d.env.Dir, store.FeedsDir, fmt.Sprint(id))
}

// Create makes an empty log that begins at feed.Begin.
func (d *Dir) Create(feed catalog.Feed) (*Log, error) { return d.open(feed, true) }

// Open opens a log, and discards any item that was half written.
func (d *Dir) Open(feed catalog.Feed) (*Log, error) { return d.open(feed, false) }

func (d *Dir) open(feed catalog.Feed, fresh bool) (*Log, error) {
	d.mu.Lock()
	memTableSize := d.memory.MemTable(len(d.logs) + 1)
	d.mu.Unlock()
	// Each log has its own cache, because a shared one could not grow to make room for more memtables. Pebble charges
	// two of those to it.
	cache := pebble.NewCache(int64(2*memTableSize + memTableSize/4))
	defer cache.Unref()
	env := d.env
	env.Cache, env.Fresh = cache, fresh
	options := env.LogOptions(memTableSize)
	options.MemTableStopWritesThreshold = 2
	db, err := env.OpenDatabase(d.path(feed.ID), options, true)
	if err != nil {
		return nil, fmt.Errorf("open the log of feed %d: %w", feed.ID, err)
	}
	l := &Log{
		dir: d, id: feed.ID, db: db, bufferSize: int(memTableSize / 4),
		tables: store.NewTableMaker(env, db, options, fmt.Sprint(feed.ID)), health: store.NewHealth(env.Alarm),
	}
	l.definitions, err = openDefinitions(env, d.path(feed.ID))
	if err == nil {
		err = l.recover(feed.Begin)
	}
	if err == nil {
		err = l.recallDamage()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read the log of feed %d: %w", feed.ID, err), db.Abandon())
	}
	l.recallLongItems()
	d.mu.Lock()
	d.logs[feed.ID], l.archive = l, d.archive
	l.setCold(d.cold[feed.ID])
	d.mu.Unlock()
	if db.Suspect {
		l.health.Suspect(store.Everything)
	}
	return l, nil
}

// Remove removes a feed's log if it exists, and leaves the feed's record. The log must be closed.
func (d *Dir) Remove(id feedback.FeedID) error {
	// The log must go in one step, or a crash would leave the record with a log that cannot be opened.
	path, gone := d.path(id), d.env.Volume.PathJoin(d.env.Dir, store.IncomingDir, fmt.Sprint("removed-", id))
	if err := d.env.Volume.Rename(path, gone); err != nil { // There is no log, or it lies on another volume.
		return d.env.Volume.RemoveAll(path)
	}
	if err := store.SyncDir(d.env.Volume, d.env.Volume.PathDir(path)); err != nil {
		return err
	}
	return d.env.Volume.RemoveAll(gone)
}

// RemoveStrays removes the logs whose records are gone, which a crash before Remove leaves. Only package spool
// calls it, at the start.
func (d *Dir) RemoveStrays() error {
	names, err := d.env.Volume.List(d.env.Path(store.FeedsDir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	feeds, feedsErr := d.catalog.Feeds()
	next, nextErr := d.catalog.NextFeedID()
	if err := errors.Join(err, feedsErr, nextErr); err != nil {
		return err
	}
	// A log with a number that the catalog never gave out is kept: the catalog must have lost its record.
	for id := feedback.FeedID(1); id < next; id++ {
		recorded := slices.ContainsFunc(feeds, func(f catalog.Feed) bool { return f.ID == id })
		if slices.Contains(names, fmt.Sprint(id)) && !recorded {
			err = errors.Join(err, d.env.Volume.RemoveAll(d.path(id)))
		}
	}
	return err
}

// Checkers returns a checker for each open log, in the order of the feeds' numbers.
func (d *Dir) Checkers() (all []store.Checker) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(d.logs)) {
		all = append(all, d.logs[id].Checker())
	}
	return all
}

// forget takes a log that is being closed off the list of open ones.
func (d *Dir) forget(id feedback.FeedID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.logs, id)
}
