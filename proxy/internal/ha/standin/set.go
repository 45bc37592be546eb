// Package standin lets the upstream wait for consumers that it cannot see.
//
// A consumer that synchronous_standby_names names, or whose slot synchronized_standby_slots names, gets a stand-in: a
// physical replication connection with the consumer's name. The stand-in discards the WAL that it receives, and
// reports the consumer's own positions. It lives while the consumer streams. feedback.Synchrony chooses the consumers.
package standin

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

const (
	// planInterval is how often the streams are looked at while the upstream waits for anybody.
	planInterval = 100 * time.Millisecond
	// paceInterval is how far a consumer may lag behind the fastest before another is preferred for *.
	paceInterval = time.Second
	// maxPause is the longest pause between two attempts to connect. Commits may be waiting meanwhile.
	maxPause = time.Second
)

var (
	errStarved = protocol.Errorf(protocol.CannotConnectNow, "the relay is not receiving what this consumer streams").
			WithHint("See why the WAL stream or the slot's feed has stopped.")
	errOverLimit = protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"the relay has its limit of %d stand-ins", feedback.MaxStandIns).
		WithHint("Name fewer consumers, or connect some of them to the primary.")
)

// Options are a Set's collaborators.
type Options struct {
	Cluster *cluster.Cluster
	Dialer  *upstream.Dialer
	Voters  slots.Voters
	// CompareWAL fails unless a server's WAL continues the spool's. The connection is then fit only for closing.
	CompareWAL func(conn *upstream.Conn) error
	// Follow prepares the upstream's slot of a name for a stand-in.
	Follow func(ctx context.Context, conn *upstream.Conn, slot protocol.SlotName) error
	Log    *zap.Logger
}

// Set runs the stand-ins. It is safe for concurrent use.
type Set struct {
	options   Options
	leftovers leftovers
	// unwatched says why the upstream's settings cannot be read.
	unwatched atomic.Pointer[protocol.Error]

	// Only Run uses these. stopping has the stand-ins that were told to stop, and may not have yet.
	stopping []*standIn
	// pace is the fastest consumers' positions of one or two paceIntervals ago, and nextPace those at pacedAt.
	pace, nextPace protocol.StandbyStatus
	pacedAt        time.Time

	mu      sync.Mutex
	running map[*slots.Lease]*standIn
	// refused says why a consumer that the upstream names has no stand-in, by the ID of its connection.
	refused map[uint32]*protocol.Error
}

// New returns a set that is not running yet.
func New(options Options) *Set {
	s := &Set{options: options}
	s.leftovers.Options, s.leftovers.ours = options, s.hasProcess
	return s
}

// Run follows the upstream's settings and the consumers' streams, until ctx ends.
func (s *Set) Run(ctx context.Context) {
	s.leftovers.suspect()
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(func() { s.watch(ctx) })
	for ctx.Err() == nil {
		changed, waitsFor := s.options.Cluster.SynchronyChanged(), s.options.Cluster.WaitsFor()
		s.reconcile(ctx, &workers, waitsFor)
		pause := planInterval
		if waitsFor.Standbys.Count == 0 && waitsFor.Slots.Count == 0 {
			pause = time.Hour
		}
		notify.Pause(ctx, pause, changed)
	}
}

// watch keeps the cluster's knowledge of the settings up to date.
func (s *Set) watch(ctx context.Context) {
	attempt := func(ctx context.Context) (read bool, err error) {
		err = s.options.Cluster.WatchSynchrony(ctx, func() {
			read = true
			s.unwatched.Store(nil)
		})
		if read { // A connection that has worked is opened again before its loss is told.
			return true, nil
		}
		return false, err
	}
	failed := func(cause error) error {
		if cause == nil || !s.options.Cluster.Reached() { // An outage is told as such.
			s.unwatched.Store(nil)
		} else if s.unwatched.Swap(protocol.Describe(cause)) == nil {
			s.options.Log.Warn("cannot watch the upstream's synchronous_standby_names", zap.Error(cause))
		}
		return nil
	}
	_ = ingest.Loop{Attempt: attempt, Failed: failed, MaxPause: func() time.Duration { return maxPause }}.Run(ctx)
}

// Unwatched says why a change of the upstream's settings would go unnoticed, or is nil.
func (s *Set) Unwatched() *protocol.Error { return s.unwatched.Load() }

// reconcile ends the stand-ins that are no longer wanted, and starts those that are missing.
func (s *Set) reconcile(ctx context.Context, workers *sync.WaitGroup, waitsFor feedback.Synchrony) {
	stream := s.options.Cluster.Status()
	leases, voters := s.options.Voters.List(stream.State == feedback.StreamRunning)
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, lease := range leases {
		in := s.running[lease]
		voters[i].Seated = in != nil
		voters[i].Draining = voters[i].Draining && in != nil && (in.asked() || time.Since(stream.Since) < askPatience)
	}
	if time.Since(s.pacedAt) >= paceInterval {
		s.pace, s.nextPace, s.pacedAt = s.nextPace, feedback.Pace(voters), time.Now()
	}
	seating := waitsFor.Seat(voters, s.options.Dialer.Name(), s.pace)
	s.options.Voters.NoteLogicalAwaited(seating.AwaitsFeeds(voters))

	next := map[*slots.Lease]*standIn{}
	for _, plan := range seating.Chosen {
		if in := s.running[leases[plan.Voter]]; in != nil && in.slot == plan.Slot && in.mute == plan.Mute {
			next[in.lease] = in
		}
	}
	s.stopping = slices.DeleteFunc(s.stopping, func(in *standIn) bool { return notify.Fired(in.done) })
	for lease, in := range s.running {
		if next[lease] == nil {
			in.stop()
			s.stopping = append(s.stopping, in)
		}
	}
	for _, plan := range seating.Chosen {
		if lease := leases[plan.Voter]; next[lease] == nil {
			next[lease] = s.start(ctx, workers, lease, plan)
		}
	}
	s.running, s.refused = next, map[uint32]*protocol.Error{}
	for _, i := range seating.Starved {
		s.refused[leases[i].Client().ID] = errStarved
	}
	for _, i := range seating.OverLimit {
		s.refused[leases[i].Client().ID] = errOverLimit
	}
}

// start runs a new stand-in. It waits for any that is stopping and may be the same consumer's.
func (s *Set) start(ctx context.Context, workers *sync.WaitGroup, lease *slots.Lease, plan feedback.StandIn) *standIn {
	in := &standIn{
		Options: s.options, leftovers: &s.leftovers, lease: lease, slot: plan.Slot, mute: plan.Mute,
		done: make(chan struct{}),
	}
	replaced := slices.DeleteFunc(slices.Clone(s.stopping), func(other *standIn) bool {
		return !strings.EqualFold(other.name(), in.name()) && (in.slot == "" || other.slot != in.slot)
	})
	ctx, in.stop = context.WithCancel(ctx)
	workers.Go(func() { in.run(ctx, replaced) })
	return in
}

func (s *Set) hasProcess(pid uint32) bool {
	for _, status := range s.Statuses() {
		if status.PID == pid {
			return true
		}
	}
	return false
}

// Status describes the stand-in of a consumer that the upstream waits for.
type Status struct {
	// PID is the stand-in's process on the upstream, or zero while it has none.
	PID uint32
	// Slot is the upstream slot that it is to move, if any.
	Slot protocol.SlotName
	// CatchingUp says that the consumer does not count yet.
	CatchingUp bool
	// Problem says why it has no process, or why that cannot move the slot. It is nil during the first attempt.
	Problem *protocol.Error
}

// Statuses describes the stand-ins, by the IDs of their consumers' connections.
func (s *Set) Statuses() map[uint32]Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[uint32]Status{}
	for lease, in := range s.running {
		all[lease.Client().ID] = in.status()
	}
	for id, problem := range s.refused {
		all[id] = Status{Problem: problem}
	}
	return all
}
