package slots

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Client is a connection that may use slots. It is immutable.
type Client struct {
	// ID is what the client takes for its server's process ID.
	ID              uint32
	Role            string
	ApplicationName string
	Address         string
	// Peer is set if the client has identified itself as a relay.
	Peer upstream.Peer
	// Terminate ends the connection with that error. It must not block.
	Terminate func(error)
}

func (c *Client) String() string { return fmt.Sprintf("%s (%s)", c.ApplicationName, c.Address) }

func (c *Client) actor() audit.Actor {
	return audit.Actor{Who: fmt.Sprintf("role %s, from %s", c.Role, c)}
}

// Lease is one stream's use of a slot, or its claim without one.
type Lease struct {
	registry *Registry
	client   *Client
	timeline protocol.TimelineID
	since    time.Time
	sent     atomic.Uint64
	// tunnelled names the upstream's slot for a stream that bypasses the spool.
	tunnelled protocol.SlotName
	logical   bool
	// key, gate and rerouted are set for a stream from feeds.
	gate     *gates.Gate
	key      *spool.FeedKey
	rerouted notify.Signal

	// The rest is under the registry's mu.
	slot *slot
	// claim has what this stream reported. It counts only without a slot.
	claim           feedback.Claim
	status          protocol.StandbyStatus
	lastReply       time.Time
	horizonReported bool
	// ended says that the relay has told the stream to end. Then it claims nothing.
	ended bool
	// probation is set when a logical stream begins, which it did at begun.
	probation feedback.Probation
	begun     time.Time
	// reading is the feed whose log the stream has.
	reading feedback.FeedID
}

// Attach begins a stream, whose timeline must be given. It takes over a slot that
// only the upstream has, or else fails with ErrNotHere if that is turned off.
func (r *Registry) Attach(ctx context.Context, client *Client, start protocol.StartPhysical) (*Lease, error) {
	if start.Slot != "" {
		if err := r.fetch(ctx, client, start); err != nil {
			return nil, err
		}
	}
	l := r.newLease(client)
	l.timeline = start.Timeline
	l.Sent(start.Start)
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	if err := r.change(func() error { return l.acquireLocked(start.Slot) }); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (r *Registry) newLease(client *Client) *Lease {
	return &Lease{registry: r, client: client, since: time.Now(), claim: feedback.Claim{Holder: client.String()}}
}

func (l *Lease) acquireLocked(name protocol.SlotName) error {
	r := l.registry
	switch s := r.slots[name]; {
	case name == "":
	case s == nil, s.Phase == spool.SlotDropping:
		return Missing(name)
	case s.Logical != nil && !l.logical:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot use a logical replication slot for physical replication")
	case s.Phase == spool.SlotReleased:
		r.Log.Warn("a released slot's consumer still streams from the relay; point it at the upstream, where the slot holds WAL",
			slotField(name))
	case s.user(l.client) != nil:
		return active(name, s.user(l.client))
	case s.Invalidated:
		return invalidated(name)
	default:
		l.slot, l.claim.Holder = s, string(name)
		s.lease, s.InactiveSince, s.retryAt, s.Promoted = l, time.Time{}, time.Time{}, false
	}
	r.leases[l] = struct{}{}
	return nil
}

// user returns the client that keeps asker from using the slot, if any.
func (s *slot) user(asker *Client) *Client {
	switch {
	case s.lease != nil:
		return s.lease.client
	case s.owner != asker:
		return s.owner
	}
	return nil
}

// Sent notes how far the stream has come. The spool keeps what follows.
func (l *Lease) Sent(pos protocol.LSN) { l.sent.Store(uint64(pos)) }

// needsLocked returns the oldest WAL that the stream needs, whatever its slot says.
func (l *Lease) needsLocked() protocol.LSN {
	sent := protocol.LSN(l.sent.Load())
	switch {
	case l.ended, l.logical:
		return 0
	case l.slot == nil && l.claim.Flushed != 0:
		return min(sent, l.claim.Flushed)
	}
	return sent
}

// Report takes in the consumer's positions.
func (l *Lease) Report(status protocol.StandbyStatus) error {
	if status.Write == 0 && status.Flush == 0 && status.Apply == 0 {
		return nil
	}
	return l.update(func(claim *feedback.Claim) {
		if l.lastReply = time.Now(); l.logical {
			if l.slot != nil && l.slot.Logical.Fork.Set() { // It may still name a position of the old timeline.
				fork, sent := l.slot.Logical.Fork, protocol.LSN(l.sent.Load())
				status.Flush, status.Apply = min(fork.Trust(status.Flush), sent), min(fork.Trust(status.Apply), sent)
			}
			l.status, claim.Replayed = status, status.Apply
			delivery, _ := l.gate.Progress()
			l.probation.First, l.probation.StreamingFor = delivery.First, time.Since(l.begun)
			if l.probation.Trusts(status.Flush) {
				claim.Flushed = max(claim.Flushed, status.Flush)
			}
			return
		}
		// Past its timeline's end a consumer has other WAL than the spool, at the same positions.
		history := l.registry.Spool.WAL().View().History()
		_, next, _ := history.Find(l.timeline)
		status.Flush, status.Apply = min(status.Flush, next.Begin), min(status.Apply, next.Begin)
		l.status, claim.Replayed = status, status.Apply
		if status.Flush != 0 {
			claim.Flushed = status.Flush
		}
		if s := l.slot; s != nil {
			if l.client.Peer.IsRelay() { // A standby could have a slot of the mirror's name.
				l.registry.Pair.ReportWAL(s.Name, status.Flush)
			}
			if l.registry.Guard.Report(s.Name, history.Tip(), status.Flush); status.Flush > s.PastFork {
				s.PastFork = 0
			}
		}
	})
}

// ReportHorizon takes in hot standby feedback. Unlike PostgreSQL's slots, these
// accept a lower xmin: it is what the standby needs.
func (l *Lease) ReportHorizon(horizon protocol.Horizon) error {
	if l.logical {
		return nil // A slot that is served from a feed pins nothing.
	}
	return l.update(func(claim *feedback.Claim) { l.horizonReported, claim.Horizon = true, horizon })
}

func (l *Lease) update(edit func(*feedback.Claim)) error {
	r := l.registry
	r.mu.Lock()
	urgent := l.updateLocked(edit)
	r.mu.Unlock()
	if !l.logical {
		r.changed.Raise()
	}
	if urgent {
		return r.Store()
	}
	return nil
}

func (l *Lease) updateLocked(edit func(*feedback.Claim)) (urgent bool) {
	s := l.slot
	switch {
	case l.ended, s != nil && s.Phase.Mark():
		return false
	case s == nil:
		edit(&l.claim)
		return false
	}
	claim := claimOf(&s.Slot)
	edit(&claim)
	s.Flushed, s.Replayed, s.Horizon = claim.Flushed, claim.Replayed, claim.Horizon
	l.registry.tellFeedsLocked(s)
	if s.Phase != spool.SlotOwned {
		l.registry.moveWake.Raise()
	}
	return s.owner == nil && claim.Exceeds(claimOf(&s.stored))
}

func (l *Lease) evictLocked() {
	l.registry.Log.Warn("ending the stream that is furthest behind, to keep the spool within its size limit",
		zap.Stringer("consumer", l.client))
	l.endLocked(protocol.Fatalf(protocol.AdminShutdown, "terminating connection because the spool has reached its size limit").
		WithDetail("This consumer is the furthest behind."))
}

// endLocked ends a stream, whose reports no longer count.
func (l *Lease) endLocked(cause error) {
	l.ended, l.claim = true, feedback.Claim{}
	l.client.Terminate(cause)
}

// Close ends the stream's use of its slot.
func (l *Lease) Close() {
	r := l.registry
	// A client that keeps no position of its own goes by the slot's, and would get duplicates.
	if l.gate != nil {
		if err := errors.Join(r.Store(), l.gate.End()); err != nil {
			r.Log.Error("could not store a slot's position", zap.Error(err))
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.leases, l)
	if s := l.slot; s != nil {
		s.lease, l.slot = nil, nil
		if !r.stopping.Load() {
			s.InactiveSince = time.Now()
		}
		s.idle.Fire()
	}
	r.changed.Raise()
}
