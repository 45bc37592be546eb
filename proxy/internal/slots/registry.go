// Package slots keeps the relay's slots and the claims of its consumers. It is the
// only writer of slots in the catalog, and moves them from and to the upstream.
//
// A change that asks for more is stored at once. Progress is stored within a
// second, and the spool is trimmed by what is stored, so a crash only brings back a
// claim to more.
package slots

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/feeds"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	maxSlots      = 4096
	storeInterval = time.Second
)

// Options are a Registry's settings and collaborators.
type Options struct {
	Config *config.Config
	Dialer *upstream.Dialer
	Spool  *spool.Spool
	Feeds  *feeds.Set
	Log    *zap.Logger
}

// Registry is safe for concurrent use. Its locks are taken in the order of their
// fields, and mu is never held during I/O.
type Registry struct {
	Options
	// Receiver must be set before the registry is used. Each needs the other.
	Receiver *receiver.Receiver

	changed  chan struct{}
	moveWake chan struct{}
	stopping atomic.Bool

	// moving is held for each step that involves a slot's twin on the upstream.
	moving *semaphore.Weighted
	// trimMu keeps new claims out between the choice of a trim and its end.
	trimMu sync.RWMutex
	// storeMu orders writes to the catalog.
	storeMu sync.Mutex

	mu     sync.Mutex
	slots  map[protocol.SlotName]*slot
	leases map[*Lease]struct{}
}

type slot struct {
	spool.Slot
	// stored is what the catalog has. It stays zero for a temporary slot.
	stored spool.Slot
	// owner is set for a temporary slot.
	owner *Client
	lease *Lease
	// idle is closed when the lease ends or the slot is dropped. It is nil unless somebody waits.
	idle chan struct{}

	// note tells an operator why a move is not over, and retryAt is its next attempt.
	note    string
	retryAt time.Time
}

// Open loads the slots.
func Open(options Options) (*Registry, error) {
	stored, err := options.Spool.Catalog().Slots()
	if err != nil {
		return nil, err
	}
	r := &Registry{
		Options: options, changed: make(chan struct{}, 1), moveWake: make(chan struct{}, 1), moving: semaphore.NewWeighted(1),
		slots: map[protocol.SlotName]*slot{}, leases: map[*Lease]struct{}{},
	}
	for _, record := range stored {
		s := &slot{Slot: record, stored: record}
		if err := r.checkRoute(record); err != nil {
			return nil, err
		}
		// The relay's own downtime does not count against a consumer that was streaming.
		if s.InactiveSince.IsZero() {
			s.InactiveSince = time.Now()
		}
		r.slots[s.Name] = s
	}
	return r, nil
}

// checkRoute makes sure that all feeds of a slot have their logs.
func (r *Registry) checkRoute(s spool.Slot) error {
	for pos := s.Flushed; fed(s) && pos != protocol.MaxLSN; pos = s.Logical.At(pos).Until {
		id := s.Logical.At(pos).Feed
		if feed := r.Feeds.Get(id); feed == nil || feed.Log() == nil {
			return fmt.Errorf("the catalog is damaged: slot %q needs feed %d, which is missing", s.Name, id)
		}
	}
	return nil
}

// Maintain stores progress and expires xmins until ctx ends.
func (r *Registry) Maintain(ctx context.Context) error {
	ticker := time.NewTicker(storeInterval)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			r.expireXmins(now)
			if err := r.Store(); err != nil {
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// BeginShutdown says that streams end from now on because the relay stops, and not
// because their consumers left.
func (r *Registry) BeginShutdown() { r.stopping.Store(true) }

// Store makes every permanent slot durable as it stands.
func (r *Registry) Store() error {
	r.storeMu.Lock()
	defer r.storeMu.Unlock()
	var dirty []spool.Slot
	r.mu.Lock()
	for _, s := range r.slots {
		if s.owner == nil && s.Slot != s.stored {
			dirty = append(dirty, s.Slot)
		}
	}
	r.mu.Unlock()
	if len(dirty) == 0 {
		return nil
	}
	if err := r.Spool.Catalog().PutSlots(dirty...); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, record := range dirty {
		r.slots[record.Name].stored = record // Removing a permanent slot takes storeMu.
	}
	return nil
}

// change runs edit under the lock. Unless that fails, it stores the result.
func (r *Registry) change(edit func() error) error {
	r.mu.Lock()
	err := edit()
	r.mu.Unlock()
	if err != nil {
		return err
	}
	signal(r.changed)
	return r.Store()
}

func (r *Registry) expireXmins(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.slots {
		if s.lease != nil {
			continue
		}
		if kept := feedback.ExpireXmin(s.Horizon, now.Sub(s.InactiveSince), r.Config.Feedback.XminTimeout); kept != s.Horizon {
			r.Log.Warn("letting go of a disconnected slot's xmin after feedback.xmin_timeout",
				slotField(s.Name), zap.Uint32("xmin", s.Horizon.Xmin.XID()))
			s.Horizon = kept
			signal(r.changed)
		}
	}
}

func (s *slot) idleChannel() <-chan struct{} {
	if s.idle == nil {
		s.idle = make(chan struct{})
	}
	return s.idle
}

// wakeWaiters tells those who wait to drop the slot that they should look again.
func (s *slot) wakeWaiters() {
	if s.idle != nil {
		close(s.idle)
		s.idle = nil
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func slotField(name protocol.SlotName) zap.Field { return zap.String("slot", string(name)) }
