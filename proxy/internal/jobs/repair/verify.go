package repair

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/jobs/archiver"
	"github.com/walrelay/walrelay/spool"
)

// Verify reads the whole spool and the archive, and reports the damage that they have.
func (r *Repairer) Verify(ctx context.Context, progress func(admin.VerifyProgress)) (v admin.Verification, err error) {
	var archived uint64
	if r.Archive != nil {
		archived = r.Archive.Size()
	}
	faults, err := r.Spool.Verify(ctx, func(done, total uint64) {
		v.CheckedBytes = done
		progress(admin.VerifyProgress{DoneBytes: done, TotalBytes: total + archived})
	})
	v.Damage, v.Faults = append([]admin.Damage{}, r.Damage()...), append([]string{}, faults...)
	if spooled := v.CheckedBytes; r.Archive != nil && err == nil {
		var damage []admin.Damage
		damage, faults, err = r.Archive.Verify(ctx, func(done uint64) {
			v.CheckedBytes = spooled + done
			progress(admin.VerifyProgress{DoneBytes: v.CheckedBytes, TotalBytes: spooled + max(archived, done)})
		})
		v.Damage, v.Faults = append(v.Damage, damage...), append(v.Faults, faults...)
	}
	v.OK = len(v.Damage)+len(v.Faults) == 0
	return v, err
}

// VerifyStopped is Verify for a directory that no relay is using. It changes nothing there.
func VerifyStopped(
	ctx context.Context, dir string, progress func(admin.VerifyProgress),
) (v admin.Verification, err error) {
	store, err := spool.Open(dir, spool.Options{
		Log: zap.NewNop(), ReadOnly: true, DescribeFormat1: protocol.DescribePgoutputItem,
	})
	if err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	// An error in reading the catalog is ignored here, because Verify reports it as a fault.
	feeds, _ := store.Catalog().Feeds()
	role, _ := store.Catalog().Role()
	var unopened []string
	for _, feed := range feeds {
		if feed.Begin == 0 || role.Copy != nil && role.Copy.Histories[feed.ID] == nil {
			continue
		}
		if log, openErr := store.FeedLogs().Open(feed); openErr != nil {
			unopened = append(unopened, openErr.Error())
		} else {
			defer func() { err = errors.Join(err, log.Close()) }()
		}
	}
	archive, err := archiver.Inspect(ctx, store)
	if err != nil {
		return v, err
	}
	defer archive.Close()
	v, err = (&Repairer{Spool: store, Archive: archive}).Verify(ctx, progress)
	v.Faults, v.OK = append(v.Faults, unopened...), v.OK && len(unopened) == 0
	return v, err
}
