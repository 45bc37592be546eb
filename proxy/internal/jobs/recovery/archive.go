package recovery

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/bucket"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/archive"
)

// archivePatience is how long the archive's store gets to answer.
const archivePatience = 30 * time.Second

// CheckNoArchive refuses a recovery where a restore would lose less, or where the new relay could not use its archive.
// store is nil in a dry run.
func CheckNoArchive(ctx context.Context, settings config.Archive, store *spool.Spool) error {
	if !settings.Set() {
		return nil
	}
	objects, err := bucket.Open(settings)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, archivePatience, archive.ErrSilent)
	defer cancel()
	const giveUp = "give an archive.url where there is none yet, or take the setting out."
	m, _, err := archive.ReadManifest(ctx, objects)
	switch {
	case err != nil:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"could not open the archive at %s: %v", settings.URL, err).
			WithHint("Once it is back, run walrelay restore. If it is lost for good, " + giveUp)
	case m == nil:
		return nil
	case m.Point != nil && m.Point.Upstream.Slot != "":
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "there is an archive at %s", settings.URL).
			WithHint("Run walrelay restore, which loses nothing. To recover without the archive, " + giveUp)
	case store == nil:
		return nil
	}
	// A start on this directory that was refused has begun an archive, which the relay can go on with.
	record, err := store.Catalog().Archive()
	if err != nil || record.Holder == m.Holder {
		return err
	}
	return protocol.Errorf(protocol.ObjectInUse, "another data directory has begun an archive at %s", settings.URL).
		WithHint("It has nothing to restore. Empty it, " + giveUp)
}
