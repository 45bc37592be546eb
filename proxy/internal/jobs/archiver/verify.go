package archiver

import (
	"cmp"
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/bucket"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/archive"
)

// Inspect returns the archive that a stopped relay's directory names. It takes no lease, so only Size, Verify and Close
// may be called.
func Inspect(ctx context.Context, stopped *spool.Spool) (*Archiver, error) {
	a := &Archiver{Options: Options{Spool: stopped}}
	record, _ := stopped.Catalog().Archive() // A catalog that cannot be read is a fault of the spool's.
	if !record.Written {
		return a, nil
	}
	url, err := config.ParseArchiveURL(record.URL)
	if err != nil {
		return nil, err
	}
	if a.store, err = bucket.Open(config.Archive{URL: url, Endpoint: record.Endpoint, Region: record.Region}); err != nil {
		return nil, err
	}
	a.reader = archive.NewReader(a.store, feedback.MemoryBudget(feedback.DefaultMemory).ArchiveCache())
	a.reader.Follow = true
	m, _, err := archive.ReadManifest(ctx, a.store)
	if m != nil {
		a.reader.Use(m)
	} else {
		a.failure = cmp.Or(err, archive.ErrNotFound)
	}
	return a, nil
}

// Size returns the bytes that Verify is going to read.
func (a *Archiver) Size() uint64 {
	if !a.Enabled() || a.reader.Manifest() == nil {
		return 0
	}
	return a.reader.Manifest().Size()
}

// Verify reads the whole archive, and returns its damage and its other faults. What the spool still has of that is
// then uploaded again.
func (a *Archiver) Verify(ctx context.Context, progress func(done uint64)) ([]admin.Damage, []string, error) {
	if !a.Enabled() {
		return nil, nil, nil
	}
	if a.reader.Manifest() == nil {
		return nil, []string{"the archive cannot be read: " + cmp.Or(a.Failure(), archive.ErrSilent).Error()}, nil
	}
	faults, err := a.reader.Verify(ctx, progress)
	if err != nil && ctx.Err() == nil {
		faults, err = append(faults, "the archive cannot be read: "+err.Error()), nil
	}
	a.mu.Lock()
	a.rewrite = a.rewrite || len(faults) > 0
	a.mu.Unlock()
	return a.damage(), faults, err
}
