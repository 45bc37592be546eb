package repair

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/spool"
)

// Verify reads the whole spool, and reports the damage that it has.
func (r *Repairer) Verify(ctx context.Context, progress func(admin.VerifyProgress)) (v admin.Verification, err error) {
	faults, err := r.Spool.Verify(ctx, func(done, total uint64) {
		v.CheckedBytes = done
		progress(admin.VerifyProgress{DoneBytes: done, TotalBytes: total})
	})
	v.Damage, v.Faults = append([]admin.Damage{}, r.Damage()...), append([]string{}, faults...)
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
	v, err = (&Repairer{Spool: store}).Verify(ctx, progress)
	v.Faults, v.OK = append(v.Faults, unopened...), v.OK && len(unopened) == 0
	return v, err
}
