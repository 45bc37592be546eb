package place

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// maxListed is how many dropped slots of one name an error lists.
const maxListed = 10

// reached returns the position by which an operator knows a dropped slot.
func reached(s catalog.DroppedSlot) protocol.LSN { return max(s.Flushed, s.Replayed) }

// Restore brings a dropped slot back where it stood, with its gate. If several slots of that name were dropped, at must
// be the position of the one to restore.
func (p *Placer) Restore(ctx context.Context, actor audit.Actor, name protocol.SlotName, at protocol.LSN) error {
	err := p.restore(ctx, actor, name, at)
	if protocol.CodeOf(err) != protocol.UndefinedObject {
		return err
	}
	entry, givenUp, auditErr := p.Slots.GivenUp(name)
	if !givenUp {
		return errors.Join(err, auditErr)
	}
	return protocol.Errorf(protocol.UndefinedObject, "the dropped slot %q can no longer be restored", name).
		WithDetail("On %s the relay %s.", admin.Point{Time: entry.Time}, entry.What).
		WithHint("For a subscriber, walrelay resync makes a new slot, and mends its tables.")
}

func (p *Placer) restore(ctx context.Context, actor audit.Actor, name protocol.SlotName, at protocol.LSN) error {
	id, err := chooseDropped(p.Slots.Dropped(), name, at)
	if err == nil {
		err = p.CheckName(ctx, name)
	}
	if err != nil {
		return err
	}
	var pins feeds.Pins
	defer pins.Release()
	current := func() catalog.Slot { return withID(p.Slots.Dropped(), id).Slot }
	if _, err := slots.PinFeedsOf(ctx, p.Feeds, &pins, current); err != nil {
		return err
	}
	return p.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) error {
		dropped := withID(tx.Dropped(), id)
		if dropped.Name == "" {
			return neverDropped(name)
		}
		record := dropped.Slot
		if record.Logical != nil {
			next := *record.Logical
			next.Route, next.Restored = next.From(record.Flushed), max(next.Restored, record.Replayed)
			record.Logical = &next
		}
		tx.ForgetDropped(dropped)
		tx.Audit(actor.Entry(name, audit.Restore, "restored the slot at %s", reached(dropped)))
		return addSpooled(tx, record)
	})
}

// withID returns the dropped slot that has the ID, or the zero value if there is none.
func withID(all []catalog.DroppedSlot, id catalog.DropID) catalog.DroppedSlot {
	if i := slices.IndexFunc(all, func(s catalog.DroppedSlot) bool { return s.ID() == id }); i >= 0 {
		return all[i]
	}
	return catalog.DroppedSlot{}
}

// chooseDropped picks the dropped slot that an operator means by a name and a position. Of several slots at that
// position, it takes the last.
func chooseDropped(all []catalog.DroppedSlot, name protocol.SlotName, at protocol.LSN) (catalog.DropID, error) {
	all = slices.DeleteFunc(all, func(s catalog.DroppedSlot) bool { return s.Name != name || at != 0 && at != reached(s) })
	if len(all) == 0 {
		return "", neverDropped(name)
	}
	if len(all) == 1 || at != 0 {
		return all[len(all)-1].ID(), nil
	}
	var positions []string
	for _, s := range all[max(0, len(all)-maxListed):] {
		positions = append(positions, fmt.Sprintf("%s, on %s", reached(s), admin.Point{Time: s.DroppedAt}))
	}
	return "", protocol.Errorf(protocol.InvalidParameterValue, "%d slots named %q were dropped", len(all), name).
		WithDetail("They stood at %s.", strings.Join(positions, "; and at ")).WithHint("Choose one with --at LSN.")
}

func neverDropped(name protocol.SlotName) error {
	return protocol.Errorf(protocol.UndefinedObject, "the relay remembers no dropped slot %q", name).
		WithDetail("It remembers a slot of its own for spool.retain after the drop, unless its feed ends first.").
		WithHint("Run walrelay slot list --dropped. " +
			"If the spool still has the changes, walrelay slot create --at makes a slot in the past.")
}

// Purge forgets the dropped slots of a name, so that they cannot be restored. If there are none, it fails with
// slots.ErrNotHere.
func (p *Placer) Purge(ctx context.Context, actor audit.Actor, name protocol.SlotName) error {
	return p.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) error {
		named := slices.DeleteFunc(tx.Dropped(), func(s catalog.DroppedSlot) bool { return s.Name != name })
		if len(named) == 0 {
			return slots.ErrNotHere
		}
		for _, s := range named {
			tx.ForgetDropped(s)
			tx.Audit(actor.Entry(name, audit.Drop, "gave up for good the slot that was dropped at %s", reached(s)))
		}
		return nil
	})
}
