package spool

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

// inspectable is the WAL log or a feed's.
type inspectable interface {
	extent() span
	Size() uint64
	inspect(ctx context.Context, s span, progress func(protocol.LSN)) error
}

// openLog is a log with what the spool keeps of it.
type openLog struct {
	inspectable
	db     *database
	health *health
}

// logs returns the WAL log and the open feeds' logs, any of which may be closed at any time.
func (s *Spool) logs() []openLog {
	all := []openLog{{s.wal, s.wal.db, s.wal.health}}
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(s.feeds)) {
		all = append(all, openLog{s.feeds[id], s.feeds[id].db, s.feeds[id].health})
	}
	return all
}

// Suspicious has a value once there is a reason to Inspect.
func (s *Spool) Suspicious() <-chan struct{} { return s.alarm }

// Damage returns what has been found, and is still within its log.
func (s *Spool) Damage() (all []Damage) {
	for _, log := range s.logs() {
		all = append(all, log.health.within(log.extent())...)
	}
	return all
}

// Inspect reads whatever reads have failed on, and the known damage, and brings Damage up to date.
func (s *Spool) Inspect(ctx context.Context) (err error) {
	for _, log := range s.logs() {
		for _, doubt := range log.health.doubts() {
			if inspectErr := log.inspect(ctx, doubt, nil); inspectErr != nil && !errors.Is(inspectErr, errClosed) {
				log.health.suspect(doubt)
				err = cmp.Or(err, inspectErr)
			}
		}
	}
	return err
}

// Verify reads everything. It brings Damage up to date, and returns the faults that lie outside
// the logs' tables. It tells progress how many of the bytes on disk it has read.
func (s *Spool) Verify(ctx context.Context, progress func(done, total uint64)) (faults []string, err error) {
	logs := s.logs()
	var sizes []uint64
	var done, total uint64
	for _, log := range logs {
		sizes = append(sizes, log.Size())
		total += sizes[len(sizes)-1]
	}
	if faults, err = s.catalog.verify(); err != nil {
		return nil, err
	}
	for i, log := range logs {
		extent := log.extent()
		more, err := log.db.sealFaults()
		if err == nil {
			err = log.inspect(ctx, extent, func(pos protocol.LSN) {
				progress(done+uint64(float64(sizes[i])*min(1, float64(pos.Since(extent.from))/float64(extent.to-extent.from))), total)
			})
		}
		if err != nil && !errors.Is(err, errClosed) {
			return nil, err
		}
		if feed, isFeed := log.inspectable.(*FeedLog); isFeed {
			more = append(more, feed.definitions.faults()...)
		}
		faults, done = append(faults, more...), done+sizes[i]
		progress(done, total)
	}
	if len(s.Damage()) > 0 {
		raise(s.alarm) // For whoever mends it.
	}
	return faults, nil
}

func (db *database) sealFaults() (faults []string, err error) {
	broken, err := db.seal.broken()
	for _, st := range broken {
		remedy := "the next start drops what follows the damage, unless it is in a table by then"
		if twin, _ := readFile(db.seal.FS, db.seal.path(twinPrefix+st.name)); st.fits(twin) {
			remedy = "the next start mends it from its twin"
		} else if db.seal.hasTwin(st.name) {
			remedy = "so is its twin, and the relay will not start again"
		}
		faults = append(faults, fmt.Sprintf("%s is missing, or has changed since it was written; %s", db.seal.path(st.name), remedy))
	}
	return faults, err
}

func (c *Catalog) verify() (faults []string, err error) {
	if faults, err = c.db.sealFaults(); err != nil {
		return nil, err
	}
	err = c.db.scan(nil, nil, func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid(); iter.Next() {
			if key := string(iter.Key()); !json.Valid(iter.Value()) && !holdsOpaqueBytes(key) {
				faults = append(faults, fmt.Sprintf("the catalog's record %q is malformed", key))
			}
		}
		return nil
	})
	if unreadable(err) {
		return append(faults, "the catalog cannot be read, so the relay will not start again: "+err.Error()), nil
	}
	return faults, err
}
