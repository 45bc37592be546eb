package archiver

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// survey finds the archive's slots that an earlier run has left on the upstream. It drops them if the relay has no
// archive any more. After a restore it drops the slots that the lost relay made after its last upload.
func (a *Archiver) survey(ctx context.Context) error {
	cat := a.Spool.Catalog()
	record, err := cat.Archive()
	// An archive that was never reached has had its slots all the same.
	if err != nil || record.Holder == (feedback.ArchiveHolder{}) {
		return err
	}
	next, err := cat.NextFeedID()
	if err == nil && (next > 1 || record.Strays) {
		err = a.surveyBySQL(ctx, record.Strays)
	}
	switch {
	case err != nil:
		return err
	case !a.Enabled():
		return a.leave(ctx)
	case record.Strays:
		_, err = cat.EditArchive(func(r *catalog.Archive) { r.Strays = false })
	}
	return err
}

func (a *Archiver) surveyBySQL(ctx context.Context, strays bool) error {
	conn, err := a.Control.Logical(ctx, catalog.FeedKey{})
	if err != nil {
		return err
	}
	defer conn.Close()
	names, err := conn.OwnSlots()
	if err != nil {
		return err
	}
	// A slot is recorded before it is made, so the records are read second.
	parking, err := a.Spool.Catalog().ParkingSlots()
	if err != nil {
		return err
	}
	ledger, err := a.Spool.Catalog().Ledger() // Recovered slots may still need its leftovers.
	if err != nil {
		return err
	}
	for _, name := range names {
		kind, number := a.Dialer.ParseOwn(name)
		parks := func(p catalog.ParkingSlot) bool { return p.ID == feedback.ParkingID(number) }
		switch id := feedback.FeedID(number); {
		case kind == upstream.OwnArchive && id != 0 && a.Enabled():
			a.editSlot(id, func(*slotState) {})
		case kind == upstream.OwnArchive && id != 0,
			kind == upstream.OwnFeed && strays && a.Feeds.Get(id) == nil && !slices.Contains(ledger.Leftovers, id),
			kind == upstream.OwnParking && strays && !slices.ContainsFunc(parking, parks):
			err = errors.Join(err, conn.DropSlot(name))
		}
	}
	return err
}

// leave drops the WAL's slot of an archive that the relay no longer has, and then forgets that archive.
func (a *Archiver) leave(ctx context.Context) error {
	if a.Cluster.Physical() {
		conn, err := a.Control.Physical(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := conn.DropSlot(a.Dialer.ArchiveSlot(0)); err != nil {
			return fmt.Errorf("drop the archive's upstream slot: %w", err)
		}
	}
	// The holder stays, so that the relay can take the same archive up again.
	_, err := a.Spool.Catalog().EditArchive(func(r *catalog.Archive) {
		*r = catalog.Archive{Holder: r.Holder, Inherited: r.Inherited}
	})
	return err
}
