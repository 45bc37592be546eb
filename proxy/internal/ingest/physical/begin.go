package physical

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// maxHistoryFiles is how many of the newest timelines' history files are kept.
const maxHistoryFiles = 1000

// beginLog makes first contact: it creates the upstream slot and starts the WAL log
// in the upstream's present segment.
func (r *Receiver) beginLog(ctx context.Context, conn *upstream.Conn) error {
	if err := checkVersion(conn); err != nil {
		return err
	}
	if err := r.claimSlot(ctx, conn); err != nil {
		return err
	}
	// Only now, so that the slot already holds the position.
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	if err := r.Cluster.ReadSettings(conn); err != nil {
		return err
	}
	source, err := r.describe(conn, identity)
	if err != nil {
		return err
	}
	if r.Begin != nil {
		identity.Flushed = r.Begin()
	}
	return r.WAL.Begin(source, identity.Flushed)
}

// claimSlot creates the upstream slot. It records the name first, so that after a
// crash the slot is known as ours, and looks before that, so that another's never is.
func (r *Receiver) claimSlot(ctx context.Context, conn *upstream.Conn) error {
	name, resumed := r.Dialer.Name(), r.Cluster.Record().Slot != ""
	if !resumed {
		info, err := conn.InspectSlot(ctx, name)
		if err != nil {
			return err
		}
		if info.Exists {
			return cluster.NameTaken(name)
		}
		if err := r.Cluster.Store(func(u *catalog.Upstream) { *u = catalog.Upstream{Slot: name} }); err != nil {
			return err
		}
	}
	err := conn.CreateSlot(name)
	switch code := protocol.CodeOf(err); {
	case err == nil:
		r.Log.Info("created the upstream slot", zap.String("slot", string(name)))
		return nil
	case code == protocol.DuplicateObject && resumed:
		return nil
	case code == protocol.DuplicateObject:
		return errors.Join(cluster.NameTaken(name), r.Cluster.Store(func(u *catalog.Upstream) { *u = catalog.Upstream{} }))
	}
	return fmt.Errorf("create the upstream slot: %w", err)
}

// describe fetches what the spool must know of the upstream's WAL.
func (r *Receiver) describe(conn *upstream.Conn, identity upstream.Identity) (wal.Source, error) {
	text, _ := r.Cluster.Setting("wal_segment_size")
	size, err := units.ParseSize(text)
	if err != nil || size > 1<<30 || !protocol.SegmentSize(size).Valid() {
		return wal.Source{}, fmt.Errorf("the upstream has an invalid wal_segment_size %q", text)
	}
	source := wal.Source{
		SystemID: identity.SystemID, SegmentSize: protocol.SegmentSize(size),
		HistoryFiles: map[protocol.TimelineID][]byte{},
	}
	// Not only ancestors: a standby asks for every file up to the newest.
	for timeline := identity.Timeline; timeline > 1 && identity.Timeline-timeline < maxHistoryFiles; timeline-- {
		content, found, err := conn.HistoryFile(timeline)
		if err != nil {
			return wal.Source{}, err
		}
		if found {
			source.HistoryFiles[timeline] = content
		}
	}
	source.History, err = protocol.ParseHistory(identity.Timeline, source.HistoryFiles[identity.Timeline])
	return source, err
}

func checkVersion(conn *upstream.Conn) error {
	if major := conn.MajorVersion(); major < 14 {
		return fmt.Errorf("the upstream is PostgreSQL %d, and walrelay needs 14 or later", major)
	}
	return nil
}
