// Package place puts slots at points of the spool: it creates, rewinds and restores them.
// Each operation pins the feeds that its slot is going to need, and checks within its transaction on the slot table
// that the spool has not trimmed the slot's position away.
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
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// lookTimeout is how long the creation of a slot waits for the upstream to say whether it has a namesake.
const lookTimeout = 3 * time.Second

// Placer creates, rewinds and restores slots. It is safe for concurrent use.
type Placer struct {
	// Physical is the setting upstream.physical. Without it, physical slots are refused.
	Physical bool
	Dialer   *upstream.Dialer
	WAL      *wal.Log
	Slots    *slots.Table
	Commands slots.Commands
	Feeds    *feeds.Set
}

// Create makes a physical slot for a client's CREATE_REPLICATION_SLOT.
func (p *Placer) Create(ctx context.Context, client *slots.Client, command protocol.CreateSlot) error {
	if err := command.Name.Validate(); err != nil {
		return err
	}
	if !p.Physical {
		return slots.ErrNotPhysical
	}
	// PostgreSQL's tools name their temporary slots after the process ID that the relay gave them. A namesake on the
	// upstream would be a coincidence, so the upstream is not asked.
	generated := command.Temporary && strings.HasPrefix(string(command.Name), "pg_")
	if err := p.checkName(ctx, command.Name, !generated); err != nil {
		return err
	}
	return p.Commands.Create(ctx, client, command)
}

// CheckName refuses a name that is invalid, or that a slot in the relay or on the upstream has already.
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

// existsUpstream reports whether the upstream has a slot of that name. It returns false if the upstream does not answer
// within lookTimeout.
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

// CreateAt makes a slot for an operator at the point wanted.At, or at the spool's end if that is zero. The slot is
// logical if wanted names a database or a feed.
func (p *Placer) CreateAt(ctx context.Context, actor audit.Actor, name protocol.SlotName, wanted admin.NewSlot) error {
	var pins feeds.Pins
	defer pins.Release()
	record := catalog.Slot{Name: name}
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

// addSpooled adds a slot to the table, unless the spool lacks something that the slot needs.
func addSpooled(tx *slots.Tx, record catalog.Slot) error {
	if err := tx.CheckSpooled(record); err != nil {
		return err
	}
	_, err := tx.Add(record, feedback.SlotCreate)
	return err
}
