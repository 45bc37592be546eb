package slots

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Commands is the view of the table that runs the clients' commands which take one step, and no upstream.
// Each change to a permanent slot waits for the mirror.
type Commands struct{ table *Table }

// NewCommands returns that view of a table.
func NewCommands(t *Table) Commands { return Commands{table: t} }

// CheckNewName says whether a new slot may have that name, as far as the relay's own slots go.
func (c Commands) CheckNewName(name protocol.SlotName) error {
	if c.table.options.Names.Owns(name) {
		return Duplicate(name).WithDetail(ownSlotDetail)
	}
	if phase := c.table.Record(name).Phase; phase != feedback.SlotAbsent && !phase.Allows(feedback.SlotForget) {
		return Duplicate(name)
	}
	return nil
}

// Create makes a client's physical slot. The caller has checked its name.
func (c Commands) Create(ctx context.Context, client *Client, command protocol.CreateSlot) error {
	wait := commit.Mirrored
	if command.Temporary {
		wait = commit.Local
	}
	return c.table.Update(ctx, wait, func(tx *Tx) error {
		record := catalog.Slot{Name: command.Name}
		if command.ReserveWAL {
			view := c.table.options.WAL.View()
			if !view.Started() {
				return ErrNoWAL
			}
			record.Flushed = view.End()
		}
		d, err := tx.Add(record, feedback.SlotCreate)
		switch {
		case err != nil:
			return err
		case command.Temporary:
			d.owner = client
		default:
			tx.Log(zap.InfoLevel, "created a slot", Field(d.Name))
		}
		return nil
	})
}

// NoteCreated records that a permanent logical slot was created on the upstream, so that
// it is listed until it is taken over.
func (c Commands) NoteCreated(name protocol.SlotName, database string) error {
	if name.TableSync() {
		return nil
	}
	return c.table.update(func(tx *Tx) error {
		record := catalog.Slot{Name: name, Logical: &catalog.Subscription{Database: database, Gate: catalog.NewGateID()}}
		_, _ = tx.Add(record, feedback.SlotCreateUpstream) // At the limit it goes unlisted.
		return nil
	})
}

// DropTemporary removes a client's temporary slots. None may be streaming.
func (c Commands) DropTemporary(client *Client) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, e := range t.slots {
		if e.owner == client {
			delete(t.slots, name)
			e.idle.Fire()
			t.tellFeeds(e.Slot)
			t.walClaimsChanged.Raise()
		}
	}
}

// editIdle changes a slot that no other client is using, or returns ErrNotHere.
func (c Commands) editIdle(ctx context.Context, client *Client, name protocol.SlotName, edit func(*Draft) error) error {
	return c.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		d := tx.Slot(name)
		if err := d.CheckIdle(client); err != nil {
			return err
		}
		return edit(d)
	})
}

// Alter runs ALTER_REPLICATION_SLOT, or returns ErrNotHere.
func (c Commands) Alter(ctx context.Context, client *Client, command protocol.AlterSlot) error {
	return c.editIdle(ctx, client, command.Name, func(d *Draft) error {
		if d.Logical == nil {
			return protocol.Errorf(protocol.FeatureNotSupported,
				"cannot use ALTER_REPLICATION_SLOT with a physical replication slot")
		}
		for _, option := range command.Options {
			on, err := option.Boolean()
			switch {
			case err != nil:
				return err
			case option.Name == "failover":
				d.Reroute(func(next *catalog.Subscription) { next.Failover = on })
			case option.Name != "two_phase":
				return protocol.Errorf(protocol.InternalError, "unrecognized option: %s", option.Name)
			default:
				if err := alterTwoPhase(d, on); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// alterTwoPhase takes effect with the slot's next stream, which changes its key.
func alterTwoPhase(d *Draft, on bool) error {
	switch was := d.Logical.TwoPhaseAt != 0; {
	case on == was:
	case on && d.Logical.Plugin.Opaque():
		return protocol.Errorf(protocol.FeatureNotSupported,
			"a slot of %s in the relay cannot be two-phase", d.Logical.Plugin).
			WithHint("Put it back on the upstream with walrelay slot release.")
	case on:
		d.Reroute(func(next *catalog.Subscription) { next.TwoPhaseAt = feedback.TwoPhaseAsked })
	// A skip of a prepared transaction goes by the position of its PREPARE, and would miss the commit.
	case d.Fed() && d.tx.table.infoLocked(d.entry).SkipsAhead():
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot turn two_phase off while replication slot %q has skips ahead of it", d.Name).
			WithHint("Let the consumer pass them, or unskip them and skip them again afterwards.")
	default:
		d.Reroute(func(next *catalog.Subscription) { next.TwoPhaseAt = 0 })
	}
	return nil
}

// Advance moves a slot forward, or returns ErrNotHere.
func (c Commands) Advance(ctx context.Context, client *Client, name protocol.SlotName, to protocol.LSN) error {
	return c.editIdle(ctx, client, name, func(d *Draft) error {
		switch {
		case d.Flushed == 0:
			return CannotAdvance(name)
		case to < d.Flushed:
			return AdvanceBackwards(to, d.Flushed, 0)
		case d.Logical != nil:
			if err := checkNotWithheld(client, d, to); err != nil {
				return err
			}
			if err := admitAdvance(client, d, to); err != nil {
				return err
			}
		}
		d.Flushed, d.Replayed = to, 0
		return nil
	})
}

// admitAdvance refuses to advance a logical slot, or else audits an advance that passes its gate.
func admitAdvance(client *Client, d *Draft, to protocol.LSN) error {
	gate := d.Gate().State()
	passesGate := to > d.Flushed && d.tx.table.infoLocked(d.entry).Gated()
	closed := gate.Paused || gate.Hold.Position != 0 && gate.Hold.Position < to ||
		gate.Stop.Set() && gate.Stop.Position < to
	switch {
	case passesGate && closed:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot advance replication slot %q past its pause, hold or stop point", d.Name).
			WithHint("Run walrelay slot resume first.")
	// The release may have read the position that it gives to the upstream's slot.
	case d.Phase == feedback.SlotReleasing && d.Namesake.Position != 0 && d.Move().ConsumerHasPassed():
		return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is being handed over to the upstream", d.Name).
			WithHint("Advance it once walrelay slot release has returned.")
	case passesGate:
		d.tx.Audit(client.Actor().Entry(d.Name, audit.Advance,
			"advanced the slot from %s to %s, past all that lay between", d.Flushed, to))
	}
	return nil
}

// Copy is what the SQL functions that copy a slot are asked.
type Copy struct {
	From, To protocol.SlotName
	Logical  bool
	// Temporary is nil to go by the source, and Plugin empty.
	Temporary *bool
	Plugin    string
}

// Copy makes a slot at another's position, or returns ErrNotHere.
func (c Commands) Copy(ctx context.Context, client *Client, asked Copy) error {
	if err := asked.To.Validate(); err != nil {
		return err
	}
	if err := c.CheckNewName(asked.To); err != nil {
		return err
	}
	return c.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		source := tx.Slot(asked.From)
		if err := checkCopy(source, asked); err != nil {
			return err
		}
		record := catalog.Slot{Name: asked.To, Logical: source.Logical, Flushed: source.Flushed, Horizon: source.Horizon}
		record.Recovery = source.Recovery // The copy has the same gap, if there is one.
		d, err := tx.Add(record, feedback.SlotCreate)
		if err != nil {
			return err
		}
		if asked.Temporary == nil && source.owner != nil || asked.Temporary != nil && *asked.Temporary {
			d.owner = client
		}
		if asked.Logical {
			d.Reroute(func(next *catalog.Subscription) {
				next.Copied = nil // Its consumer may be another.
				next.TwoPhaseAt = 0
				next.Failover, next.Gate, next.Restored, next.Rewound = false, catalog.NewGateID(), 0, 0
			})
		}
		return nil
	})
}

// checkCopy refuses what PostgreSQL would. It also refuses a physical slot whose WAL or xmin only its original
// on the upstream holds, since the copy would have no such original. A logical slot's feeds have all that it needs.
func checkCopy(source *Draft, asked Copy) error {
	const hint = "Let its consumer stream through the relay until walrelay slot list shows the slot as owned, " +
		"or copy the slot on the upstream."
	switch start := source.tx.Start(0); {
	case source.Phase == feedback.SlotAbsent || source.Phase.Tombstone():
		return ErrNotHere
	case asked.Logical != (source.Logical != nil):
		return CopyAsOtherType(source.Name, source.Logical != nil)
	case source.Flushed == 0:
		return ErrCopyUnreserved
	case asked.Plugin != "" && asked.Logical && asked.Plugin != source.Logical.Plugin.String():
		return ErrCopyOtherPlugin
	case source.Logical != nil:
	case source.Flushed < start && source.Parking.Set():
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot copy replication slot %q while it is parked", source.Name).WithHint("Let its consumer catch up first.")
	case source.Flushed < start:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot copy replication slot %q: its WAL is not in the spool", source.Name).
			WithDetail("The slot is at %s, and the spool starts at %s.", source.Flushed, start).WithHint(hint)
	case source.Phase == feedback.SlotTakingOver && !source.tx.table.protectedLocked(source.entry):
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot copy replication slot %q while it is being taken over", source.Name).
			WithDetail("Its consumer has not told the relay its xmin.").WithHint(hint)
	}
	return nil
}

// Retains reports whether a slot of that name exists, and has not lost its WAL.
func (c Commands) Retains(name protocol.SlotName) bool {
	record := c.table.Record(name)
	return record.Phase != feedback.SlotAbsent && !record.Invalidated
}

// PlaceMirror puts a new mirror's slot at the start of the WAL, and returns that.
func (c Commands) PlaceMirror(name protocol.SlotName) (start protocol.LSN, err error) {
	err = c.table.update(func(tx *Tx) error {
		start = max(tx.Start(0), c.table.options.WAL.View().Cached()) // A mirror does not copy the archive.
		switch d := tx.Slot(name); {
		case d.Phase == feedback.SlotAbsent:
		case !d.Mirror:
			return Duplicate(name).WithHint("Give the mirror another name, or drop that slot.")
		case d.entry.lease != nil:
			return active(name, d.entry.lease.client)
		default:
			if err := d.Step(feedback.SlotDrop); err != nil {
				return err
			}
		}
		_, err := tx.Add(catalog.Slot{Name: name, Mirror: true, Flushed: start}, feedback.SlotCreate)
		return err
	})
	return start, err
}
