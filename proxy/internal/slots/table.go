// Package slots is the table of the relay's slots and of the streams that use them. It is the only writer
// of slots in the catalog. It has no network and starts no goroutine, and it is given its clock.
//
// A slot changes in two ways. A consumer's progress counts at once and is stored within a second. The spool
// is trimmed by what is stored, so a crash only brings back a claim to more. Every other change is a
// transaction: Table.Update works it out on drafts, stores those, and only then lets them count.
//
// Whatever takes several steps, or the upstream, is a job. A job locks its own slot with Table.Lock.
// The other types here each offer one view of the table, so that a component gets only what it uses.
package slots

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// maxSlots is how many slots there can be, and how many dropped ones are remembered.
const maxSlots = 4096

// Names knows the names of the relay's own slots on the upstream.
type Names interface {
	Owns(name protocol.SlotName) bool
	FeedSlot(id feedback.FeedID) protocol.SlotName
}

// Follower is told how far the physical slots' consumers have come. It is called under the table's lock, so
// that no position from before a fork arrives after the cut, and it must not block.
type Follower interface {
	// Flushed takes in a slot's position on the history of a timeline. byRelay says that its consumer is a relay.
	Flushed(slot protocol.SlotName, byRelay bool, timeline protocol.TimelineID, pos protocol.LSN)
	// CutBack moves the positions past a fork back to it.
	CutBack(fork protocol.LSN)
}

// Options are a Table's settings and collaborators.
type Options struct {
	Config   *config.Config
	Catalog  *catalog.Catalog
	WAL      *wal.Log
	Feeds    *feeds.Set
	Commits  commit.Path
	Names    Names
	Follower Follower
	// DeadEnd returns why the spool's WAL will get no further, or nil.
	DeadEnd func() *protocol.Error
	Now     func() time.Time
	Log     *zap.Logger
}

// Table is safe for concurrent use.
type Table struct {
	options Options
	// config has the settings after the last reload. Those under upstream are as at the start.
	config atomic.Pointer[config.Config]
	gates  *gates.Set
	locks  notify.Locks[protocol.SlotName]
	// walClaimsChanged leads to the WAL stream's reporter, and edited to the jobs.
	walClaimsChanged notify.Signal
	promisesDue      notify.Signal
	edited           notify.Broadcast
	stopping         atomic.Bool
	// logicalAwaited says that commits may be waiting for a logical consumer, here or behind a lower relay.
	logicalAwaited atomic.Bool

	// commitMu lets one transaction run at a time. It is taken before mu.
	commitMu sync.Mutex

	// mu guards the rest. It is never held during I/O, and that includes logging.
	mu     sync.Mutex
	slots  map[protocol.SlotName]*entry
	leases map[*Lease]struct{}
	// dropped has the slots that can be restored. Its values are immutable.
	dropped map[catalog.DropID]*catalog.DroppedSlot
	// pending has the drafts that are being stored. Their claims count for trimming already.
	pending map[protocol.SlotName]*Draft
	// reserved has the claims of jobs that have yet to make their slots.
	reserved map[*catalog.Slot]struct{}
	// trimming has, for each log that is being trimmed, where it is going to start. The WAL log's number is zero.
	trimming map[feedback.FeedID]protocol.LSN
	// copies are the table copies of late, oldest first.
	copies []*TableCopy
	// copiesBegun counts those too that are no longer remembered.
	copiesBegun uint64
	// copyChanged fires when one of those has its snapshot, or ends.
	copyChanged notify.Broadcast
	// bystanders are the tunnelled streams of slots whose consumers may make table copies too.
	bystanders map[*bystander]struct{}
	// missing has the recent requests for slots that do not exist.
	missing map[protocol.SlotName]MissingSlot
	// promised has the promises that are in force, by feed.
	promised map[feedback.FeedID]*promisedFeed
}

// entry is a slot in the table.
type entry struct {
	// Slot is the record that is in force.
	catalog.Slot
	// stored is what the catalog has. It stays zero for a temporary slot.
	stored catalog.Slot
	// owner is set for a temporary slot.
	owner *Client
	lease *Lease
	// idle fires when the lease ends, or the slot is dropped or released.
	idle notify.Broadcast
	// unconfirmed is the slot's last change of key, until the mirror has confirmed that.
	unconfirmed *Tx

	// consumer is the application_name of the slot's last stream, if that was since the relay started.
	consumer string
	// host is where the slot's last logical stream came from.
	host string
	// republished is when the slot took its present publications, if that was since the relay started.
	republished time.Time
	// note tells an operator why a takeover or a release is not over.
	note string
}

// user returns the client that keeps asker from using the slot, if any.
func (e *entry) user(asker *Client) *Client {
	switch {
	case e.lease != nil:
		return e.lease.client
	case e.owner != asker:
		return e.owner
	}
	return nil
}

// Open loads the slots.
func Open(options Options) (*Table, error) {
	stored, err := options.Catalog.Slots()
	if err != nil {
		return nil, err
	}
	t := &Table{
		options: options, walClaimsChanged: notify.NewSignal(),
		slots: map[protocol.SlotName]*entry{}, leases: map[*Lease]struct{}{},
		dropped: map[catalog.DropID]*catalog.DroppedSlot{}, reserved: map[*catalog.Slot]struct{}{},
		bystanders: map[*bystander]struct{}{}, missing: map[protocol.SlotName]MissingSlot{},
		promisesDue: notify.NewSignal(), promised: map[feedback.FeedID]*promisedFeed{},
	}
	if err := t.loadPromises(); err != nil {
		return nil, err
	}
	t.config.Store(options.Config)
	for _, record := range stored {
		if err := checkRoutes(options.Feeds, record); err != nil {
			return nil, err
		}
		e := &entry{Slot: record, stored: record}
		// The relay's own downtime does not count against a consumer that was streaming.
		if e.InactiveSince.IsZero() {
			e.InactiveSince = options.Now()
		}
		t.slots[e.Name] = e
	}
	dropped, err := options.Catalog.DroppedSlots()
	if err != nil {
		return nil, err
	}
	for _, s := range dropped {
		t.dropped[s.ID()] = &s
	}
	options.Feeds.Observe(t.feedChanged)
	t.gates, err = gates.Open(options.Config, options.Catalog, options.Commits, options.Log, t.gateNamesLocked())
	return t, err
}

// checkRoutes makes sure that all feeds of a slot have their logs, and tells each log what is expected of it.
func checkRoutes(set *feeds.Set, s catalog.Slot) error {
	if !s.Fed() {
		return nil
	}
	for _, route := range s.Logical.Routes() {
		for pos := s.Flushed; pos != protocol.MaxLSN; pos = route.At(pos).Until {
			id := route.At(pos).Feed
			feed := set.Get(id)
			if feed == nil || feed.Log() == nil {
				return fmt.Errorf("the catalog is damaged: slot %q needs feed %d, which is missing", s.Name, id)
			}
			feed.Log().Expect(pos)
		}
	}
	return nil
}

// Apply puts reloaded settings in force.
func (t *Table) Apply(settings *config.Config) error {
	t.config.Store(settings)
	return t.gates.Apply(settings)
}

// Rules returns the rules in force, which can be stricter than those in the settings.
func (t *Table) Rules() feedback.Rulebook { return t.gates.Rules() }

// BeginShutdown says that streams end from now on because the relay stops, and not because their consumers left.
func (t *Table) BeginShutdown() { t.stopping.Store(true) }

// Lock keeps other jobs from a slot, which need not exist, until unlock is called.
func (t *Table) Lock(ctx context.Context, name protocol.SlotName) (unlock func(), err error) {
	return t.locks.Lock(ctx, name)
}

// TryLock is Lock without the wait. It returns nil if a job has the slot.
func (t *Table) TryLock(name protocol.SlotName) (unlock func()) { return t.locks.TryLock(name) }

// Edited is closed after the next transaction that changes a slot, and when a slot that is moving makes progress.
func (t *Table) Edited() <-chan struct{} { return t.edited.Next() }

// PinFeeds pins all feeds of a slot, and returns its record as it is with those pinned.
// The caller has the slot locked, so the record's routes stay as they are.
func (t *Table) PinFeeds(ctx context.Context, pins *feeds.Pins, name protocol.SlotName) (catalog.Slot, error) {
	return PinFeedsOf(ctx, t.options.Feeds, pins, func() catalog.Slot { return t.Record(name) })
}

// PinFeedsOf pins the feeds of the record that read returns. A merge can change that meanwhile, so it is
// read again until all of its feeds are pinned.
func PinFeedsOf(ctx context.Context, set *feeds.Set, pins *feeds.Pins, read func() catalog.Slot) (catalog.Slot, error) {
	for {
		record := read()
		var ids []feedback.FeedID
		if record.Fed() {
			ids = record.Feeds()
		}
		added, err := set.PinAll(ctx, pins, ids)
		if err != nil {
			return record, err
		}
		// A feed that was missing has been merged away if the record has changed.
		if !added && read().Logical == record.Logical {
			return record, nil
		}
	}
}

// tellFeeds has a slot's feeds, if it has any, look at their claims again.
func (t *Table) tellFeeds(s catalog.Slot) {
	for _, id := range s.Feeds() {
		if feed := t.options.Feeds.Get(id); feed != nil {
			feed.ClaimsChanged.Raise()
		}
	}
}

// feedChanged has a feed's streams look at their source again.
func (t *Table) feedChanged(id feedback.FeedID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for l := range t.leases {
		if l.reading == id || l.slot != nil && l.slot.Fed() && l.slot.Logical.Feed == id {
			l.rerouted.Raise()
		}
	}
}

// Field names a slot in the log.
func Field(name protocol.SlotName) zap.Field { return zap.String("slot", string(name)) }
