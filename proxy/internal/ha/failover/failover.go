// Package failover prepares standbys for a promotion. It copies the primary's slots to them, and says whether
// promoting one would lose anything. For the failover guard, it reads the positions of the standbys that stream
// directly from the primary.
//
// A logical slot that is created on a standby begins at the present position, and cannot go back. So a copy
// begins as a temporary slot, the seed, and gets the name of its source only once the source has passed the
// seed. A slot under that name is therefore always safe to use after a promotion.
package failover

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// Options are a Failover's settings and collaborators.
type Options struct {
	Config  *config.Config
	Dialer  *upstream.Dialer
	Cluster *cluster.Cluster
	Catalog *catalog.Catalog
	WAL     *wal.Log
	Slots   *slots.Table
	Claims  slots.Claims
	Feeds   *feeds.Set
	Guard   *guard.Guard
	// Leftovers returns the upstream slots that a recovery still keeps.
	Leftovers func() []protocol.SlotName
	Log       *zap.Logger
}

// uses reports whether an upstream slot is that of a feed, is about to be, or is kept for a recovery.
func (o Options) uses(name protocol.SlotName) bool {
	return slices.Contains(o.Leftovers(), name) || slices.ContainsFunc(o.Feeds.List(), func(f *feeds.Feed) bool {
		phase := f.Record().Phase
		return f.Slot == name && phase != feedback.FeedRetired && phase != feedback.FeedSetAside
	})
}

// Failover keeps the slots on all standbys, and feeds the failover guard. It is safe for concurrent use.
type Failover struct {
	relay   Options
	primary *primary
	// standbys are the [[standby]] tables, and then the upstream's other hosts.
	standbys []*standby

	mu sync.Mutex
	// guardProblem says why the guard cannot move, if that is known.
	guardProblem  string
	troubledSince time.Time
	warned        bool
}

// Dialers returns a dialer for each [[standby]] table, and refuses a connection string that cannot be used.
func Dialers(settings *config.Config) (all []*upstream.Dialer, err error) {
	for i, table := range settings.Standbys {
		dialer, err := upstream.NewDialer(table.Conninfo, settings.Name)
		switch {
		case err != nil:
			return nil, fmt.Errorf("[[standby]] number %d: %w", i+1, err)
		case len(dialer.Hosts()) > 1:
			return nil, fmt.Errorf("[[standby]] number %d has several hosts; write a table for each", i+1)
		case dialer.Database() == "":
			return nil, fmt.Errorf(
				"[[standby]] %s has no dbname in its conninfo; name a database that its role may connect to",
				dialer.Address())
		case slices.ContainsFunc(all, func(other *upstream.Dialer) bool { return other.Address() == dialer.Address() }):
			return nil, fmt.Errorf("there are two [[standby]] tables for %s", dialer.Address())
		}
		all = append(all, dialer.Hosts()[0])
	}
	return all, nil
}

// New returns a Failover that connects to nothing before Run or Ready. standbys must come from Dialers.
func New(options Options, standbys []*upstream.Dialer) (*Failover, error) {
	f := &Failover{relay: options, primary: &primary{dialer: options.Dialer, cluster: options.Cluster, log: options.Log}}
	var all []*upstream.Dialer
	for _, dialer := range standbys {
		all = append(all, dialer.Named(options.Dialer.Name()))
	}
	if options.Dialer.Follows() {
		all = append(all, options.Dialer.Hosts()...)
	}
	for i, dialer := range all {
		if slices.ContainsFunc(f.standbys, func(s *standby) bool { return s.dialer.Address() == dialer.Address() }) {
			continue
		}
		record, err := options.Catalog.Standby(dialer.Address())
		if err != nil {
			return nil, err
		}
		var table *config.Standby
		if i < len(options.Config.Standbys) {
			table = &options.Config.Standbys[i]
		}
		f.standbys = append(f.standbys, newStandby(options, f.primary, dialer, table, record))
	}
	return f, f.forgetUnlisted()
}

// forgetUnlisted warns, once, of the copies on each server that the settings no longer name. The relay sends its
// password to no such server.
func (f *Failover) forgetUnlisted() error {
	records, err := f.relay.Catalog.Standbys()
	if err != nil {
		return err
	}
	for _, record := range records {
		listed := func(s *standby) bool { return s.dialer.Address() == record.Address }
		if slices.ContainsFunc(f.standbys, listed) {
			continue
		}
		var left []string
		for name, tenure := range record.Slots {
			if tenure == feedback.Created {
				left = append(left, string(name))
			}
		}
		if len(left) > 0 && f.relay.Dialer.Address() != record.Address {
			slices.Sort(left)
			f.relay.Log.Warn("a server that is no longer listed has copies of slots, which hold its WAL; drop them there",
				zap.String("standby", record.Address), zap.Strings("slots", left))
		}
		if err := f.relay.Catalog.DeleteStandby(record.Address); err != nil {
			return err
		}
	}
	return nil
}

// Run keeps the standbys' slots and the guard's positions up to date until ctx ends.
func (f *Failover) Run(ctx context.Context) {
	var workers sync.WaitGroup
	defer f.primary.close()
	defer workers.Wait()
	workers.Go(func() { f.watchGuard(ctx) })
	for _, s := range f.standbys {
		workers.Go(func() { s.run(ctx) })
	}
}

// Guard returns the status of the failover guard, or nil if failover.wait_for names no slot.
func (f *Failover) Guard() *admin.Guard {
	state := f.relay.Guard.State()
	waitFor := state.WaitFor
	if len(waitFor.Slots) == 0 {
		return nil
	}
	status := &admin.Guard{WaitFor: waitFor.Slots, Any: waitFor.Any, Exempt: state.Exempt, Holder: state.Holder}
	if state.Position != protocol.MaxLSN {
		status.SafeLSN = state.Position
	}
	for _, feed := range f.relay.Feeds.Receiving() {
		_, end := feed.Range()
		status.HeldBytes = max(status.HeldBytes, end.Since(max(state.Position, feed.Cover().Start)))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	status.Problem = f.guardProblem
	return status
}

// Standbys returns the status of each standby as of its last cycle.
func (f *Failover) Standbys() []admin.Standby {
	list := []admin.Standby{}
	for _, s := range f.standbys {
		list = append(list, *s.status.Load())
	}
	return list
}
