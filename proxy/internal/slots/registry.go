// Package slots keeps the relay's slots and the claims of its consumers. It is the
// only writer of slots in the catalog, and moves them from and to the upstream.
//
// A change that asks for more is stored at once. Progress is stored within a
// second, and the spool is trimmed by what is stored, so a crash only brings back a
// claim to more.
//
// A slot's twin is the upstream's slot of the same name: the original during a takeover, the
// new one during a release. Each step of such a move is stored before the next, and Move
// takes it up again after a crash. A slot that is served from feeds finds all feeds of its route.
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
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	maxSlots      = 4096
	storeInterval = time.Second
)

// Options are a Registry's settings and collaborators.
type Options struct {
	// Config is as at the start. What a reload can change is in Registry.reloaded.
	Config *config.Config
	Dialer *upstream.Dialer
	Spool  *spool.Spool
	Feeds  *feeds.Set
	Guard  *guard.Guard
	Pair   *pair.Pair
	Log    *zap.Logger
}

// Registry is safe for concurrent use. Its locks are taken in the order of their
// fields, and mu is never held during I/O.
type Registry struct {
	Options
	// Receiver must be set before the registry is used. Each needs the other.
	Receiver *physical.Receiver

	gates    *gates.Set
	changed  notify.Signal
	moveWake notify.Signal
	stopping atomic.Bool
	reloaded atomic.Pointer[config.Config]
	// unmirrored has the names of the slots whose change of key the mirror has not confirmed.
	unmirrored sync.Map

	// moving is held for each step that involves a slot's twin on the upstream.
	moving *semaphore.Weighted
	// trimMu keeps new claims out between the choice of a trim and its end.
	trimMu sync.RWMutex
	// storeMu orders writes to the catalog.
	storeMu sync.Mutex

	mu     sync.Mutex
	slots  map[protocol.SlotName]*slot
	leases map[*Lease]struct{}
	// dropped has immutable values.
	dropped map[spool.DropID]*spool.DroppedSlot
	// unstored is what the next store writes beside the slots.
	unstored spool.SlotChanges
	// copies are the table copies of late, oldest first.
	copies []*TableCopy
}

type slot struct {
	spool.Slot
	// stored is what the catalog has. It stays zero for a temporary slot.
	stored spool.Slot
	// owner is set for a temporary slot.
	owner *Client
	lease *Lease
	// idle fires when the lease ends, or the slot is dropped or released.
	idle notify.Broadcast

	// host is where its last logical stream came from, and copier is what tells that consumer's table copies from others.
	host   string
	copier feedback.Copier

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
		Options: options, changed: notify.NewSignal(), moveWake: notify.NewSignal(), moving: semaphore.NewWeighted(1),
		slots: map[protocol.SlotName]*slot{}, leases: map[*Lease]struct{}{}, dropped: map[spool.DropID]*spool.DroppedSlot{},
	}
	r.reloaded.Store(options.Config)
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
	dropped, err := options.Spool.Catalog().DroppedSlots()
	if err != nil {
		return nil, err
	}
	for _, s := range dropped {
		r.dropped[s.ID()] = &s
		if err := r.linger(s.Name); err != nil { // A crash may have come between the two.
			return nil, err
		}
	}
	r.gates, err = gates.Open(r.Config, r.Spool.Catalog(), r.Log, r.gateNamesLocked())
	return r, err
}

// checkRoute makes sure that all feeds of a slot have their logs.
func (r *Registry) checkRoute(s spool.Slot) error {
	for pos := s.Flushed; fed(s) && pos != protocol.MaxLSN; pos = s.Logical.At(pos).Until {
		id := s.Logical.At(pos).Feed
		feed := r.Feeds.Get(id)
		if feed == nil || feed.Log() == nil {
			return fmt.Errorf("the catalog is damaged: slot %q needs feed %d, which is missing", s.Name, id)
		}
		feed.Log().Expect(pos)
	}
	for i := 0; fed(s) && i < len(s.Logical.Spares); i++ {
		spare := s
		spare.Logical = &spool.Subscription{Route: s.Logical.Spares[i].Route}
		if err := r.checkRoute(spare); err != nil {
			return err
		}
	}
	return nil
}

// Maintain stores progress, and expires xmins, dropped slots and skips, until ctx ends.
func (r *Registry) Maintain(ctx context.Context) error {
	ticker := time.NewTicker(storeInterval)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			r.expireXmins(time.Now())
			r.forgetDropped(func(s spool.DroppedSlot) bool {
				return now.After(r.ForgetAt(s)) || s.Logical != nil && r.Feeds.Get(s.Logical.Feed) == nil
			})
			for _, step := range []func() error{r.Store, r.sweepGates, r.Guard.Store} {
				if err := step(); err != nil {
					return err
				}
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// Apply puts reloaded settings in force.
func (r *Registry) Apply(settings *config.Config) error {
	r.reloaded.Store(settings)
	return r.gates.Apply(settings)
}

// BeginShutdown says that streams end from now on because the relay stops, and not
// because their consumers left.
func (r *Registry) BeginShutdown() { r.stopping.Store(true) }

// Store makes every permanent slot durable as it stands.
func (r *Registry) Store() error {
	r.storeMu.Lock()
	defer r.storeMu.Unlock()
	return r.storeWith()
}

// storeWith is Store, and deletes slots in the same write. The caller holds storeMu.
func (r *Registry) storeWith(deleted ...protocol.SlotName) error {
	r.mu.Lock()
	changes := r.unstored
	r.unstored, changes.Delete = spool.SlotChanges{}, deleted
	for _, s := range r.slots {
		if s.owner == nil && s.Slot != s.stored {
			changes.Put = append(changes.Put, s.Slot)
		}
	}
	r.mu.Unlock()
	if changes.Empty() {
		return nil
	}
	if err := r.Spool.Catalog().ChangeSlots(changes); err != nil {
		return err
	}
	audit.Log(r.Log, changes.Audit...)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, record := range changes.Put {
		r.slots[record.Name].stored = record // Removing a permanent slot takes storeMu.
	}
	return nil
}

// recordLocked has an entry of the audit log stored along with the change that it is about.
func (r *Registry) recordLocked(entry spool.AuditEntry) {
	r.unstored.Audit = append(r.unstored.Audit, entry)
}

// change runs edit under the lock. Unless that fails, it stores the result.
func (r *Registry) change(edit func() error) error {
	r.mu.Lock()
	err := edit()
	r.mu.Unlock()
	if err != nil {
		return err
	}
	r.changed.Raise()
	return r.Store()
}

// edit changes a slot durably, if it still exists.
func (r *Registry) edit(name protocol.SlotName, change func(*slot)) error {
	return r.change(func() error {
		s := r.slots[name]
		if s == nil {
			return Missing(name)
		}
		change(s)
		return nil
	})
}

// record returns a slot in any phase.
func (r *Registry) record(name protocol.SlotName) (spool.Slot, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.slots[name]; s != nil {
		return s.Slot, true
	}
	return spool.Slot{}, false
}

func (r *Registry) expireXmins(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.slots {
		if s.lease != nil {
			continue
		}
		if kept := feedback.ExpireXmin(s.Horizon, now.Sub(clock.Past(s.InactiveSince)), r.reloaded.Load().Feedback.XminTimeout); kept != s.Horizon {
			r.Log.Warn("letting go of a disconnected slot's xmin after feedback.xmin_timeout",
				slotField(s.Name), zap.Uint32("xmin", s.Horizon.Xmin.XID()))
			s.Horizon = kept
			r.changed.Raise()
		}
	}
}

func slotField(name protocol.SlotName) zap.Field { return zap.String("slot", string(name)) }
