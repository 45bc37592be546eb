// Package place puts slots at points of the spool: it creates, rewinds and restores them.
// Each job pins the feeds that its slot is going to need, and checks within its transaction that nothing is trimmed away.
package place

import (
	"context"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// lookTimeout is how long a new slot waits for the upstream to say whether it has one of that name.
const lookTimeout = 3 * time.Second

// Placer is safe for concurrent use.
type Placer struct {
	// Physical is upstream.physical.
	Physical bool
	Dialer   *upstream.Dialer
	WAL      *spool.WAL
	Slots    *slots.Table
	Commands slots.Commands
	Feeds    *feeds.Set
}

// Create makes a client's physical slot.
func (p *Placer) Create(ctx context.Context, client *slots.Client, command protocol.CreateSlot) error {
	if err := command.Name.Validate(); err != nil {
		return err
	}
	if !p.Physical {
		return slots.ErrNotPhysical
	}
	// PostgreSQL's tools name their temporary slots after our process IDs, which mean nothing upstream.
	generated := command.Temporary && strings.HasPrefix(string(command.Name), "pg_")
	if err := p.checkName(ctx, command.Name, !generated); err != nil {
		return err
	}
	return p.Commands.Create(ctx, client, command)
}

// CheckName refuses a name that a new slot cannot have, in the relay or on the upstream.
func (p *Placer) CheckName(ctx context.Context, name protocol.SlotName) error {
	if err := name.Validate(); err != nil {
		return err
	}
	return p.checkName(ctx, name, true)
}

func (p *Placer) checkName(ctx context.Context, name protocol.SlotName, askUpstream bool) error {
	if err := p.Commands.CheckNewName(name); err != nil {
		return err
	}
	if askUpstream && p.existsUpstream(ctx, name) {
		return slots.Duplicate(name).WithDetail("It is on the upstream. A consumer can stream from it through the relay.")
	}
	return context.Cause(ctx)
}

// existsUpstream reports whether the upstream has a slot. It is false if the upstream cannot tell in time.
func (p *Placer) existsUpstream(ctx context.Context, name protocol.SlotName) bool {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	conn, err := p.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return false
	}
	defer conn.Close()
	info, err := conn.InspectSlot(ctx, name)
	return err == nil && info.Exists
}

// CreateAt makes an operator's slot at a point of the spool, or with the zero point at its
// end. With a database it is a logical one, on a feed of those publications.
func (p *Placer) CreateAt(ctx context.Context, actor audit.Actor, name protocol.SlotName, wanted admin.NewSlot) error {
	var pins feeds.Pins
	defer pins.Release()
	record := spool.Slot{Name: name}
	var err error
	switch {
	case wanted.Database != "" || wanted.Feed != "":
		record.Logical, record.Flushed, err = p.placeOnFeed(ctx, &pins, wanted)
	case !p.Physical:
		err = slots.ErrNotPhysical
	default:
		record.Flushed, err = p.walPosition(wanted.At)
	}
	if err == nil {
		err = p.CheckName(ctx, name)
	}
	if err != nil {
		return err
	}
	return p.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) error {
		if wanted.At == (admin.Point{}) && record.Logical == nil {
			record.Flushed = p.WAL.View().End()
		}
		tx.Audit(actor.Entry(name, audit.Create, "created the slot at %s", record.Flushed))
		return addSpooled(tx, record)
	})
}

// addSpooled creates a slot, if the spool has all that it needs.
func addSpooled(tx *slots.Tx, record spool.Slot) error {
	if err := tx.CheckSpooled(record); err != nil {
		return err
	}
	_, err := tx.Add(record, feedback.SlotCreate)
	return err
}
