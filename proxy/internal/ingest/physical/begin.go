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
		if left := r.leftovers(ctx); len(left) > 0 {
			return cluster.NameTaken(left[0])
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

// leftovers returns the upstream's slots with the relay's names, as far as SQL shows them. A lost relay's feeds can
// outlast its slot for WAL, and a client that then finds no slot may make a new one, and skip changes.
func (r *Receiver) leftovers(ctx context.Context) []protocol.SlotName {
	if r.Begin != nil { // A mirror has no feeds' slots of its own.
		return nil
	}
	conn, err := r.Dialer.To(upstream.Target{Mode: upstream.Ordinary}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return nil
	}
	defer conn.Close()
	names, _ := conn.OwnSlots()
	return names
}

// describe fetches what the spool must know of the upstream's WAL.
func (r *Receiver) describe(conn *upstream.Conn, identity upstream.Identity) (wal.Source, error) {
	text, _ := r.Cluster.Setting("wal_segment_size")
	return Describe(conn, identity, text)
}

// Describe fetches what a spool must know of a server's WAL, given the text of its wal_segment_size.
func Describe(conn *upstream.Conn, identity upstream.Identity, text string) (wal.Source, error) {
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
