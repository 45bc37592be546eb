package store

import (
	"cmp"
	"context"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// Checker looks for damage in one open log, which is the WAL log or a feed's. It has what the two kinds share, and the
// functions in which they differ. The log may be closed at any time.
type Checker struct {
	DB     *Database
	Health *Health
	// Stretches returns the positions that the log has now, as at least one span, in order.
	Stretches func() []Span
	// Size returns the log's bytes on disk.
	Size func() uint64
	// Inspect reads at least the given span of the log, and records in Health what it finds. progress may be nil.
	Inspect func(ctx context.Context, s Span, progress func(protocol.LSN)) error
	// FileFaults describes the damaged files that reads have met outside the database. It is nil if the log has no such
	// files.
	FileFaults func() []string
}

// Damage returns the damage that has been found and is still within the log.
func (c Checker) Damage() []damage.Range { return c.Health.Within(c.Stretches()...) }

// InspectDoubts reads the positions at which reads have failed, and the known damage, and brings Damage up to date.
// A span that it fails to inspect stays suspected.
func (c Checker) InspectDoubts(ctx context.Context) (err error) {
	for _, doubt := range c.Health.doubts() {
		if inspectErr := c.Inspect(ctx, doubt, nil); inspectErr != nil && !errors.Is(inspectErr, errClosed) {
			c.Health.Suspect(doubt)
			err = cmp.Or(err, inspectErr)
		}
	}
	return err
}

// Verify reads the whole log, brings Damage up to date, and returns the faults that lie outside the log's tables.
// It tells progress which fraction of the log it has read.
func (c Checker) Verify(ctx context.Context, progress func(fraction float64)) (faults []string, err error) {
	stretches := c.Stretches()
	extent := Span{From: stretches[0].From, To: stretches[len(stretches)-1].To}
	faults, err = c.DB.SealFaults()
	if err == nil {
		err = c.Inspect(ctx, extent, func(pos protocol.LSN) {
			progress(min(1, float64(pos.Since(extent.From))/float64(extent.To-extent.From)))
		})
	}
	if err != nil && !errors.Is(err, errClosed) {
		return nil, err
	}
	if c.FileFaults != nil {
		faults = append(faults, c.FileFaults()...)
	}
	return faults, nil
}
