package spool

import (
	"cmp"
	"context"

	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// checkers returns a checker for the WAL log, and then one for each open log of a feed.
func (s *Spool) checkers() []store.Checker {
	return append([]store.Checker{s.wal.Checker()}, s.feedLogs.Checkers()...)
}

// Suspicious returns a channel that gets a value when a log may have new damage. The receiver should call Inspect.
func (s *Spool) Suspicious() <-chan struct{} { return s.alarm }

// Damage returns the damage that has been found in the open logs, and has not been repaired or trimmed since.
func (s *Spool) Damage() (all []damage.Range) {
	for _, log := range s.checkers() {
		all = append(all, log.Damage()...)
	}
	return all
}

// Inspect reads the positions at which reads have failed, and the known damage, and brings Damage up to date.
func (s *Spool) Inspect(ctx context.Context) (err error) {
	for _, log := range s.checkers() {
		failure := log.InspectDoubts(ctx)
		err = cmp.Or(err, failure)
	}
	return err
}

// Verify reads the catalog and every open log. It brings Damage up to date, and describes the faults that lie outside
// the logs' tables. It tells progress how many of the bytes on disk it has read.
func (s *Spool) Verify(ctx context.Context, progress func(done, total uint64)) (faults []string, err error) {
	logs := s.checkers()
	var sizes []uint64
	var done, total uint64
	for _, log := range logs {
		sizes = append(sizes, log.Size())
		total += sizes[len(sizes)-1]
	}
	if faults, err = s.catalog.Verify(); err != nil {
		return nil, err
	}
	for i, log := range logs {
		more, err := log.Verify(ctx, func(fraction float64) {
			progress(done+uint64(float64(sizes[i])*fraction), total)
		})
		if err != nil {
			return nil, err
		}
		faults, done = append(faults, more...), done+sizes[i]
		progress(done, total)
	}
	if len(s.Damage()) > 0 {
		store.Raise(s.alarm) // This wakes the job that repairs damage.
	}
	return faults, nil
}
