package move

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// While any slot stays on the upstream, the upstream's slots are read every lookoutInterval. A slot that is new among
	// those has them read within lookoutTick.
	lookoutInterval, lookoutTick = 10 * time.Second, time.Second
	// lookoutTimeout is how long reading them may take, in all of the databases that are tried.
	lookoutTimeout = 20 * time.Second
	// maxDatabases is how many databases the relay tries for a login that lets it read the upstream's slots.
	maxDatabases = 4
)

// UpstreamSlots are the upstream's slots, and the end of its WAL, at one moment. They are immutable.
type UpstreamSlots struct {
	Slots upstream.ServerSlots
	End   protocol.LSN
	// Direct has the slots that were streaming although the relay had no tunnel to them.
	Direct map[protocol.SlotName]bool
}

// UpstreamSlots returns the upstream's slots as they were last read. They are read only while a slot stays there.
func (m *Mover) UpstreamSlots() UpstreamSlots {
	if seen := m.seen.Load(); seen != nil {
		return *seen
	}
	return UpstreamSlots{}
}

// keepLookout watches the slots that stay on the upstream, until ctx ends.
func (m *Mover) keepLookout(ctx context.Context) {
	var (
		watched  map[protocol.SlotName]catalog.Slot
		lookedAt time.Time
		retries  = retries{}
	)
	for notify.Pause(ctx, lookoutTick, nil) {
		records := m.worthALook()
		if len(records) == 0 {
			m.seen.Store(nil)
			watched = nil
			continue
		}
		if time.Since(lookedAt) < lookoutInterval && !hasNewName(records, watched) {
			continue
		}
		m.lookOut(ctx, records)
		m.retryAll(ctx, retries)
		watched, lookedAt = records, time.Now()
	}
}

// worthALook returns the records of the slots that hold WAL on the upstream. It leaves out takeovers and table copies
// that have only just begun, since most of those are over before a look could be of use.
func (m *Mover) worthALook() map[protocol.SlotName]catalog.Slot {
	records := m.Moves.OnUpstream()
	if len(records) == 0 {
		return nil
	}
	streamingSince := map[protocol.SlotName]time.Time{}
	for _, stream := range m.Slots.Streams() {
		streamingSince[stream.Slot] = stream.Since
	}
	maps.DeleteFunc(records, func(name protocol.SlotName, record catalog.Slot) bool {
		brief := record.Phase == feedback.SlotTakingOver || name.TableSync()
		return brief && time.Since(cmp.Or(streamingSince[name], record.InactiveSince)) < lookoutInterval
	})
	return records
}

func hasNewName(now, before map[protocol.SlotName]catalog.Slot) bool {
	for name := range now {
		if _, known := before[name]; !known {
			return true
		}
	}
	return false
}

// lookOut reads the upstream's slots, and removes the tombstones of those that are gone. The records must be older than
// the call, or a slot that was created meanwhile would count as gone.
func (m *Mover) lookOut(ctx context.Context, records map[protocol.SlotName]catalog.Slot) {
	ctx, cancel := context.WithTimeout(ctx, lookoutTimeout)
	defer cancel()
	tunnelledBefore := m.tunnelled()
	seen, err := m.readUpstreamSlots(ctx)
	if err != nil {
		m.Log.Debug("could not read the upstream's slots", zap.Error(err))
		return
	}
	tunnelledAfter := m.tunnelled()
	for name := range records {
		seen.Direct[name] = seen.Slots[name].Active && !tunnelledBefore[name] && !tunnelledAfter[name]
	}
	m.seen.Store(&seen)
	for name, record := range records {
		if _, exists := seen.Slots[name]; !exists && record.Phase == feedback.SlotUpstream {
			m.logFailure(m.Moves.NoteGone(record))
		}
	}
}

// tunnelled returns the names of the slots that have a tunnelled stream.
func (m *Mover) tunnelled() map[protocol.SlotName]bool {
	names := map[protocol.SlotName]bool{}
	for _, stream := range m.Slots.Streams() {
		names[stream.Slot] = stream.Tunnelled
	}
	return names
}

func (m *Mover) readUpstreamSlots(ctx context.Context) (UpstreamSlots, error) {
	conn, err := m.dialForSQL(ctx)
	if err != nil {
		return UpstreamSlots{}, err
	}
	defer conn.Close()
	all, err := conn.Slots()
	if err != nil {
		return UpstreamSlots{}, err
	}
	identity, err := conn.Identify()
	return UpstreamSlots{Slots: all, End: identity.Flushed, Direct: map[protocol.SlotName]bool{}}, err
}

// dialForSQL logs in to any database that admits the relay's role, since each shows all of the cluster's slots. It
// tries the feeds' databases, then that of the connection string, and then those of the slots that stay on the
// upstream.
func (m *Mover) dialForSQL(ctx context.Context) (conn *cluster.Conn, err error) {
	var databases []string
	add := func(name string) {
		if len(databases) < maxDatabases && !slices.Contains(databases, name) {
			databases = append(databases, name)
		}
	}
	for _, feed := range m.Feeds.Receiving() {
		if feed.Healthy() && len(databases) == 0 {
			add(feed.Key().Database)
		}
	}
	add("")
	for _, record := range m.Moves.OnUpstream() {
		if record.Logical != nil {
			add(record.Logical.Database)
		}
	}
	for _, database := range databases {
		conn, err = m.Control.Logical(ctx, catalog.FeedKey{Database: database})
		if err == nil || !upstream.Denied(err) && protocol.CodeOf(err) != protocol.InvalidCatalogName {
			break
		}
	}
	return conn, err
}

// logFailure logs the failure to store what is known of a slot that stays on the upstream. Its stream can do without.
func (m *Mover) logFailure(err error) {
	if err != nil {
		m.Log.Error("could not store the state of a slot that stays on the upstream", zap.Error(err))
	}
}
