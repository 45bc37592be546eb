package gates

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/spool/catalog"
)

// The limits of one gate, which is held in memory.
const (
	MaxSkips       = 100_000
	maxSkippedRows = 1_000_000
)

// Draft is a change to a gate in the making.
type Draft struct {
	feedback.Gate
	Delivery feedback.Delivery
	// DryRun has the change checked, and not made.
	DryRun bool

	gate    *Gate
	actor   audit.Actor
	skips   map[protocol.LSN]feedback.Skip
	entries []catalog.AuditEntry
}

func (g *Gate) draft(actor audit.Actor) *Draft {
	return &Draft{
		Gate: g.State(), Delivery: g.delivery, gate: g, actor: actor, skips: map[protocol.LSN]feedback.Skip{},
	}
}

// Edit makes a change durably, or none of it. The slot's stream begins no item meanwhile.
// Then it waits for the mirror, while the stream goes on.
func (g *Gate) Edit(ctx context.Context, actor audit.Actor, edit func(*Draft) error) error {
	return g.set.commits.Do(ctx, commit.Mirrored, func() error { return g.EditLocally(actor, edit) })
}

// EditLocally is Edit without the wait. It is for a change that a promoted mirror would make again, or that is
// followed by one that waits.
func (g *Gate) EditLocally(actor audit.Actor, edit func(*Draft) error) error {
	g.turn.Lock()
	defer g.turn.Unlock()
	d := g.draft(actor)
	if err := edit(d); err != nil {
		return err
	}
	if err := d.checkLimits(); err != nil || d.DryRun {
		return err
	}
	defer g.Wake()
	return g.commit(d)
}

// Skip returns an item's skip, which may be empty.
func (d *Draft) Skip(pos protocol.LSN) feedback.Skip {
	if skip, changed := d.skips[pos]; changed {
		return skip
	}
	return d.gate.skips[pos]
}

// SetSkip replaces an item's skip.
func (d *Draft) SetSkip(skip feedback.Skip) { d.skips[skip.Position] = skip }

// ForgetSkips removes the skips before a position, and the memory of earlier ones and of a gap, since a resync has
// undone them.
func (d *Draft) ForgetSkips(before protocol.LSN) {
	d.Skipped = false
	if d.Accepted.Until <= before {
		d.Accepted = feedback.Stretch{}
	}
	for pos := range d.gate.skips {
		if pos < before {
			d.SetSkip(feedback.Skip{Position: pos})
		}
	}
}

// Record adds an entry to the audit log.
func (d *Draft) Record(action audit.Action, format string, args ...any) {
	d.entries = append(d.entries, d.actor.Entry(d.gate.Slot, action, format, args...))
}

func (d *Draft) checkLimits() error {
	if len(d.skips) == 0 {
		return nil
	}
	var skips, rows int
	count := func(skip feedback.Skip) {
		rows += len(skip.Rows) + len(skip.Tables)
		if !skip.Empty() {
			skips++
		}
	}
	for pos, skip := range d.gate.skips {
		if _, changed := d.skips[pos]; !changed {
			count(skip)
		}
	}
	for _, skip := range d.skips {
		count(skip)
	}
	if skips > MaxSkips || rows > maxSkippedRows {
		return TooManySkips()
	}
	return nil
}

// TooManySkips returns the error for a change that would exceed a gate's limits.
func TooManySkips() error {
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"a slot can have skips for at most %d transactions, and %d rows and tables within them",
		MaxSkips, maxSkippedRows).
		WithHint("A skip counts until its transaction has left the spool. " +
			"To pass over a whole stretch, use pg_replication_slot_advance.")
}
