package move

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Forwarding is a stream that is to be tunnelled to a slot on the upstream.
type Forwarding struct {
	Client *slots.Client
	Slot   protocol.SlotName
	// Database is empty for a physical stream.
	Database string
	Stay     catalog.Stay
	// Dialer has the client's rights, and leads to Database. The relay's own role may be unable to log in there.
	Dialer *upstream.Dialer
	// Run tunnels the stream until it ends. It calls began once the upstream has accepted the command. If the upstream
	// refuses the command, Run returns that refusal and the error to pass on. Otherwise the refusal is nil.
	Run func(began func()) (refusal *protocol.Error, err error)
}

// Forward tunnels a stream, unless its slot is meant to be held back. The slot stays listed afterwards.
func (m *Mover) Forward(ctx context.Context, f Forwarding) error {
	name, logical := f.Slot, f.Database != ""
	if m.Names.Owns(name) {
		return slots.OwnSlot(name)
	}
	lease, err := m.leaseTunnel(ctx, f)
	if err != nil {
		return err
	}
	defer lease.Close()
	var (
		streamed bool
		refusal  *protocol.Error
	)
	forward := func() (err error) {
		refusal, err = f.Run(func() {
			streamed = true
			if !name.TableSync() {
				m.logFailure(m.Moves.NoteTunnelled(name, f.Database, f.Stay))
			}
		})
		return err
	}
	before := m.Slots.Record(name)
	if logical {
		err = m.forwardLogical(ctx, name, f.Database, forward)
	} else {
		err = forward()
	}
	switch {
	case streamed:
		m.noteLeft(ctx, f)
	case refusal != nil && refusal.Code == protocol.UndefinedObject, protocol.CodeOf(err) == protocol.UndefinedObject:
		m.logFailure(m.Moves.NoteGone(before))
		m.Slots.NoteMissing(name, f.Client)
	}
	return err
}

// leaseTunnel lists a stream as tunnelled. It takes the slot's lock for that, so that a job which has the lock and
// finds no tunnel can take the slot over in its consumer's absence.
func (m *Mover) leaseTunnel(ctx context.Context, f Forwarding) (*slots.Lease, error) {
	unlock, err := m.Slots.Lock(ctx, f.Slot)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if _, here := m.Slots.Find(f.Slot); here {
		return nil, protocol.Errorf(protocol.ObjectInUse, "replication slot %q has just moved into the relay", f.Slot).
			WithHint("Start the stream again.")
	}
	return m.Slots.LeaseTunnel(f.Client, f.Slot, f.Database != "", f.Stay.Stay), nil
}

// noteLeft records where a tunnelled stream has left a slot that may yet be taken over in its consumer's absence.
func (m *Mover) noteLeft(ctx context.Context, f Forwarding) {
	tombstone := m.Slots.Record(f.Slot)
	if !retriable(tombstone) {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookTimeout)
	defer cancel()
	conn, err := f.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return
	}
	defer conn.Close()
	if namesake := settled(ctx, conn, f.Slot); !namesake.Active {
		m.logFailure(m.Moves.NoteLeft(tombstone, namesake.Confirmed))
	}
}

// forwardLogical calls forward for a logical slot that is not meant to be held back. A released slot moves while it is
// tunnelled, which must not pass for its consumer having left.
func (m *Mover) forwardLogical(
	ctx context.Context, name protocol.SlotName, database string, forward func() error,
) error {
	if m.Moves.HeldBack(name) && !name.TableSync() {
		return m.refuseForward(ctx, name, database)
	}
	tombstone := m.Slots.Record(name)
	if tombstone.Logical == nil || !tombstone.Phase.Allows(feedback.SlotForward) {
		return forward()
	}
	// Each of the two steps fails if the tombstone is gone, and then has nothing left to do.
	_ = m.step(ctx, name, feedback.SlotForward, feedback.Namesake{})
	err := forward()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookTimeout)
	defer cancel()
	if position := m.settledPosition(ctx, tombstone); position != 0 {
		_ = m.step(ctx, name, feedback.SlotSettle, feedback.Namesake{Position: position})
	}
	return err
}

// refuseForward returns the error for a slot that is meant to be held back, and that no feed can serve.
func (m *Mover) refuseForward(ctx context.Context, name protocol.SlotName, database string) error {
	conn, err := m.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return slots.Unchecked(name, err)
	}
	defer conn.Close()
	slot, err := conn.InspectLogicalSlot(name)
	switch {
	case err != nil:
		return slots.Unchecked(name, err)
	case !slot.Exists:
		return slots.Missing(name)
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q has a delay, a pause, a stop point or a hold rule, but the relay cannot serve it from a feed",
		name).
		WithDetail("That takes a permanent slot, a plugin and options that the relay knows, publications that exist, " +
			"a free slot on the upstream, and upstream.take_over. Before PostgreSQL 18, a two-phase slot must also have " +
			"been created through the relay, or have no backlog and no prepared transaction.").
		WithHint("Remove the cause. Or lift all of those, and the stream is forwarded as it comes.")
}

// settledPosition returns where a namesake stands once its walsender is gone, or zero.
func (m *Mover) settledPosition(ctx context.Context, tombstone catalog.Slot) protocol.LSN {
	conn, err := m.namesakesOf(tombstone).dial(ctx, tombstone)
	if err != nil {
		return 0
	}
	defer conn.Close()
	return settled(ctx, conn.Conn, tombstone.Name).Confirmed
}

// settled describes a logical slot once its walsender is gone. If the slot stays active, the consumer has gone there
// directly. After an error the description is zero.
func settled(ctx context.Context, conn *upstream.Conn, name protocol.SlotName) upstream.LogicalSlot {
	deadline := time.Now().Add(lookTimeout / 4)
	for {
		namesake, err := conn.InspectLogicalSlot(name)
		if err != nil || !namesake.Active || time.Now().After(deadline) {
			return namesake
		}
		notify.Pause(ctx, 10*time.Millisecond, nil)
	}
}
