// Package repair finds damage to the spool, and fetches it again where the upstream still has it.
// Nothing is removed from the spool before its replacement is at hand, or is sure to be.
package repair

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Passes are spaced out: a consumer that retries raises a suspicion each time.
const minPause, maxPause = 100 * time.Millisecond, 30 * time.Second

// Repairer is safe for concurrent use.
type Repairer struct {
	Spool  *spool.Spool
	Dialer *upstream.Dialer
	// Feeds is nil on a mirror.
	Feeds *feeds.Set
	Log   *zap.Logger

	mu sync.Mutex
	// notes say why the last attempt at each damage failed.
	notes map[place]string
}

type place struct {
	feed feedback.FeedID
	to   protocol.LSN
}

// Run mends until ctx ends.
func (m *Repairer) Run(ctx context.Context) {
	for pause := minPause; notify.Pause(ctx, pause, nil); pause = min(2*pause, maxPause) {
		if len(m.Spool.Damage()) == 0 {
			select {
			case <-m.Spool.Suspicious():
				pause = minPause
			case <-ctx.Done():
				return
			}
		}
		if err := m.Spool.Inspect(ctx); err != nil && ctx.Err() == nil {
			m.Log.Error("could not look for damage to the spool", zap.Error(err))
		}
		m.pass(ctx)
	}
}

func (m *Repairer) pass(ctx context.Context) {
	notes := map[place]string{}
	for _, d := range m.Spool.Damage() {
		at, described := place{d.Feed, d.To}, describe(m.Spool.Catalog(), d)
		log := m.Log.With(zap.String("part", described.Part()), zap.Stringer("from", d.From), zap.Stringer("to", d.To), zap.String("cause", d.Cause))
		err := m.mend(ctx, d)
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			log.Warn("a part of the spool was damaged, and is replaced from the upstream; check the disk")
			continue
		case m.note(at) == "":
			log.Error("a part of the spool is damaged, and cannot be fetched again", zap.Error(err))
		}
		notes[at] = err.Error()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.notes = notes
}

func (m *Repairer) note(at place) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.notes[at]
}

func (m *Repairer) mend(ctx context.Context, d spool.Damage) error {
	switch {
	case m.Spool.Cramped():
		return errors.New("the volume has no room for it")
	case d.Feed == 0:
		return m.refill(ctx, d)
	case m.Feeds == nil:
		return errors.New("a mirror does not fetch a feed again; start it anew on an empty data directory")
	}
	return m.Feeds.Mend(ctx, d)
}

func (m *Repairer) refill(ctx context.Context, d spool.Damage) error {
	if m.Feeds != nil { // A restored server has the spool's timelines, and other WAL.
		if err := m.Feeds.Receiver.Diverged(); err != nil {
			return err
		}
	}
	conn, err := m.Dialer.Dial(ctx, upstream.ForBackfill)
	if err != nil {
		return err
	}
	defer conn.Close()
	var buf []byte
	view := m.Spool.WAL().View()
	err = m.Spool.WAL().Refill(ctx, d, func(pos protocol.LSN) (_ []byte, err error) {
		buf, err = conn.FetchWAL(buf, view, pos, d.To)
		return buf, err
	})
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return errors.New("the upstream no longer has this WAL")
	}
	return err
}

// Damage describes what is known.
func (m *Repairer) Damage() (all []admin.Damage) {
	for _, d := range m.Spool.Damage() {
		described := describe(m.Spool.Catalog(), d)
		described.Note = m.note(place{d.Feed, d.To})
		all = append(all, described)
	}
	return all
}

func describe(catalog *spool.Catalog, d spool.Damage) admin.Damage {
	described := admin.Damage{StartLSN: d.From, EndLSN: d.To, Cause: d.Cause}
	if d.Feed != 0 {
		// A catalog that cannot be read only costs the name its first part.
		record, _ := catalog.Upstream()
		if role, _ := catalog.Role(); role.Copy != nil {
			record.Slot = role.Copy.Of
		}
		described.Feed = record.Slot + protocol.SlotName(upstream.ForFeed(d.Feed))
	}
	return described
}
