package slots

import (
	"cmp"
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
	"github.com/walrelay/walrelay/spool/catalog"
)

// Client is a connection that may use slots. It is immutable.
type Client struct {
	// ID is what a replication client takes for its server's process ID.
	// Backend is the process ID of an ordinary connection's upstream session, which is what that client is told in place
	// of ID. It is zero for a replication connection.
	ID, Backend     uint32
	Role            string
	ApplicationName string
	// Host is the client's Address without its port. It is empty for a relay, and for a client behind one:
	// a table copy by one of a relay's consumers does nothing for the others.
	Address, Host string
	// IsRelay says that the client has identified itself as a relay.
	IsRelay bool
	// Compressed says that such a relay gets its streams compressed. It is set while it has no stream.
	Compressed bool
	// IsStandIn says that the client is a relay's stand-in. Without a slot, the positions that it reports claim nothing.
	IsStandIn bool
	// Terminate ends the connection with that error. It must not block.
	Terminate func(error)
}

func (c *Client) String() string { return fmt.Sprintf("%s (%s)", c.ApplicationName, c.Address) }

// PID returns the process ID by which SQL knows the connection.
func (c *Client) PID() uint32 { return cmp.Or(c.Backend, c.ID) }

// Actor returns the client as the audit log names it.
func (c *Client) Actor() audit.Actor {
	return audit.Actor{Who: fmt.Sprintf("role %s, from %s", c.Role, c)}
}

// Lease is one stream's use of a slot, or its claim without one. A consumer's reports enter the relay here.
type Lease struct {
	table    *Table
	client   *Client
	timeline protocol.TimelineID
	since    time.Time
	sent     atomic.Uint64
	// reported wakes the stream's stand-in, and prompt is how that has the consumer asked for a report.
	reported   notify.Signal
	prompt     atomic.Pointer[func()]
	hasStandIn atomic.Bool
	// tunnelled names the upstream's slot for a stream that bypasses the spool, and stay says why it does.
	tunnelled protocol.SlotName
	stay      feedback.Stay
	logical   bool
	// key, gate and rerouted are set for a stream from feeds.
	gate     *gates.Gate
	key      catalog.FeedKey
	rerouted notify.Signal

	// The rest is under the table's mu.
	slot *entry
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

func (t *Table) newLease(client *Client) *Lease {
	return &Lease{
		table: t, client: client, since: t.options.Now(), claim: feedback.Claim{Holder: client.String()},
		reported: notify.NewSignal(),
	}
}

// LeasePhysical begins a physical stream, whose timeline must be given. Its slot, if it names one, must be in the
// table.
func (t *Table) LeasePhysical(client *Client, start protocol.StartPhysical) (*Lease, error) {
	l := t.newLease(client)
	l.timeline = start.Timeline
	l.Sent(start.Start)
	err := t.update(func(tx *Tx) error {
		tx.then(func() { t.leases[l] = struct{}{} })
		if start.Slot == "" {
			return nil
		}
		switch d := tx.Slot(start.Slot); {
		case d.Phase == feedback.SlotAbsent, d.Phase == feedback.SlotDropping:
			return Missing(d.Name)
		case d.Logical != nil && d.entry.user(client) == nil:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"cannot use a logical replication slot for physical replication")
		case d.Phase == feedback.SlotReleased:
			tx.Log(zap.WarnLevel, "a released slot's consumer still streams from the relay; "+
				"point it at the upstream, where the slot holds WAL", Field(d.Name))
			return nil
		default:
			if d.Recovery != nil && start.Start >= d.Recovery.Floor {
				endRecovery(d, start.Start)
			}
			return l.acquire(d)
		}
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// LeaseTunnel lists a stream that is forwarded to a slot on the upstream. It claims nothing.
func (t *Table) LeaseTunnel(client *Client, name protocol.SlotName, logical bool, why feedback.Stay) *Lease {
	l := t.newLease(client)
	l.tunnelled, l.logical, l.stay = name, logical, why
	t.mu.Lock()
	defer t.mu.Unlock()
	t.leases[l] = struct{}{}
	return l
}

// acquire gives a slot to the stream, unless another has it.
func (l *Lease) acquire(d *Draft) error {
	if err := d.CheckIdle(l.client); err != nil {
		return err
	}
	d.InactiveSince, d.Promoted = time.Time{}, false
	d.tx.then(func() {
		l.slot, l.claim.Holder, d.entry.lease = d.entry, string(d.Name), l
		if !l.client.Ordinary() {
			d.entry.consumer = l.client.ApplicationName
		}
	})
	return nil
}

// Sent notes how far the stream has come. The spool keeps what follows.
func (l *Lease) Sent(pos protocol.LSN) { l.sent.Store(uint64(pos)) }

func (l *Lease) position() protocol.LSN { return protocol.LSN(l.sent.Load()) }

// walNeededLocked returns the oldest WAL that the stream needs, whatever its slot says.
func (l *Lease) walNeededLocked() protocol.LSN {
	switch {
	case l.ended, l.logical:
		return 0
	case l.slot == nil && l.claim.Flushed != 0:
		return min(l.position(), l.claim.Flushed)
	}
	return l.position()
}

// walClaimLocked returns the record of the stream's slot, if it has one, at the oldest WAL that the stream needs.
func (l *Lease) walClaimLocked() (claim catalog.Slot) {
	if l.slot != nil && !l.logical {
		claim = l.slot.Slot
	}
	claim.Flushed = l.walNeededLocked()
	return claim
}

// Report takes in the consumer's positions.
func (l *Lease) Report(status protocol.StandbyStatus) error {
	if status.Write == 0 && status.Flush == 0 && status.Apply == 0 {
		return nil
	}
	return l.progress(func(claim *feedback.Claim) {
		l.lastReply = l.table.options.Now()
		if l.logical {
			l.reportLogicalLocked(claim, status)
		} else {
			l.reportPhysicalLocked(claim, status)
		}
	})
}

func (l *Lease) reportPhysicalLocked(claim *feedback.Claim, status protocol.StandbyStatus) {
	// Past its timeline's end a consumer has other WAL than the spool, at the same positions.
	history := l.table.options.WAL.View().History()
	_, next, _ := history.Find(l.timeline)
	status.Flush, status.Apply = min(status.Flush, next.Begin), min(status.Apply, next.Begin)
	l.status, claim.Replayed = status, status.Apply
	if status.Flush != 0 {
		claim.Flushed = status.Flush
	}
	if l.slot == nil {
		return
	}
	l.table.options.Follower.Flushed(l.slot.Name, l.client.IsRelay, history.Tip(), status.Flush)
	if status.Flush > l.slot.PastFork {
		l.slot.PastFork = 0
	}
}

// ReportHorizon takes in hot standby feedback. Unlike PostgreSQL's slots, these
// accept a lower xmin: it is what the standby needs.
func (l *Lease) ReportHorizon(horizon protocol.Horizon) error {
	if l.logical {
		return nil // A slot that is served from a feed keeps no rows on the upstream.
	}
	return l.progress(func(claim *feedback.Claim) { l.horizonReported, claim.Horizon = true, horizon })
}

// progress changes the stream's claim. One that asks for more than is stored is stored at once.
func (l *Lease) progress(edit func(*feedback.Claim)) error {
	t := l.table
	t.mu.Lock()
	asksForMore := l.progressLocked(edit)
	t.mu.Unlock()
	l.reported.Raise()
	if !l.logical {
		t.walClaimsChanged.Raise()
	}
	if asksForMore {
		return t.Store()
	}
	return nil
}

func (l *Lease) progressLocked(edit func(*feedback.Claim)) (asksForMore bool) {
	e := l.slot
	switch {
	case l.ended, e != nil && e.Phase.Tombstone():
		return false
	case e == nil && l.client.IsStandIn: // Its consumer may be a subscriber whose changes wait for the relay's slot.
		edit(&feedback.Claim{})
		return false
	case e == nil:
		edit(&l.claim)
		return false
	}
	claim := claimOf(e.Slot)
	edit(&claim)
	e.Flushed, e.Replayed, e.Horizon = claim.Flushed, claim.Replayed, claim.Horizon
	l.table.tellFeeds(e.Slot)
	if e.Phase != feedback.SlotOwned {
		l.table.edited.Fire()
	}
	return e.owner == nil && claim.Exceeds(claimOf(e.stored))
}

// end has a transaction end the stream, whose reports then no longer count.
func (l *Lease) end(tx *Tx, cause error) {
	tx.then(func() {
		l.ended, l.claim = true, feedback.Claim{}
		l.client.Terminate(cause)
	})
}

// Close ends the stream's use of its slot.
func (l *Lease) Close() {
	t := l.table
	if l.gate != nil {
		// A client that keeps no position of its own goes by the slot's, and would get duplicates. But the last of a get's
		// result is yet to be sent, and a crash before that must not lose it.
		var err error
		if !l.client.Ordinary() {
			err = t.Store()
		}
		if err := errors.Join(err, l.gate.End()); err != nil {
			t.options.Log.Error("could not store a slot's position", zap.Error(err))
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.leases, l)
	if e := t.slots[l.tunnelled]; e != nil && e.Phase == feedback.SlotUpstream {
		e.InactiveSince = t.options.Now()
	}
	l.reported.Raise()
	if e := l.slot; e != nil {
		e.lease, l.slot = nil, nil
		if !t.stopping.Load() {
			e.InactiveSince = t.options.Now()
		}
		e.idle.Fire()
	}
	t.walClaimsChanged.Raise()
}

// EndStream ends a slot's stream with that cause, if it has one, and waits until that is over.
func (t *Table) EndStream(ctx context.Context, name protocol.SlotName, cause error) error {
	t.mu.Lock()
	e := t.slots[name]
	if e == nil || e.lease == nil {
		t.mu.Unlock()
		return nil
	}
	e.lease.client.Terminate(cause)
	idle := e.idle.Next()
	t.mu.Unlock()
	select {
	case <-idle:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
