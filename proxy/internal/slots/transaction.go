package slots

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Tx is a change to the table in the making. Its function runs under the table's lock, so it must not
// block, log, or call the table. Nothing that it does counts until it has succeeded and is stored.
type Tx struct {
	table  *Table
	drafts map[protocol.SlotName]*Draft
	// dropped has each dropped slot that has changed, and nil for one that is forgotten.
	dropped map[catalog.DropID]*catalog.DroppedSlot
	audit   []catalog.AuditEntry
	// effects change what is not stored, such as streams. They run under the lock, once the drafts count.
	effects []func()
	// lines go to the log after that, outside all locks.
	lines []logLine
}

type logLine struct {
	level   zapcore.Level
	message string
	fields  []zap.Field
}

// Update makes one change to the table durably, or none of it. The write also has all consumers' progress.
func (t *Table) Update(ctx context.Context, wait commit.Wait, edit func(*Tx) error) error {
	tx := &Tx{table: t, drafts: map[protocol.SlotName]*Draft{}, dropped: map[catalog.DropID]*catalog.DroppedSlot{}}
	err := t.options.Commits.Do(ctx, wait, func() error {
		if err := tx.commit(edit, wait); err != nil {
			return err
		}
		audit.Log(t.options.Log, tx.audit...)
		for _, line := range tx.lines {
			t.options.Log.Log(line.level, line.message, line.fields...)
		}
		return nil
	})
	if err == nil && wait >= commit.Confirmed {
		t.mu.Lock()
		defer t.mu.Unlock()
		for _, d := range tx.drafts {
			if d.entry.unconfirmed == tx {
				d.entry.unconfirmed = nil
			}
		}
	}
	return err
}

// update is Update for a change that does not wait for the mirror.
func (t *Table) update(edit func(*Tx) error) error {
	return t.Update(context.Background(), commit.Local, edit)
}

// Store makes every permanent slot durable as it stands.
func (t *Table) Store() error { return t.update(NoChange) }

// NoChange is the edit of an Update that only stores progress, and waits.
func NoChange(*Tx) error { return nil }

func (tx *Tx) commit(edit func(*Tx) error, wait commit.Wait) error {
	t := tx.table
	t.commitMu.Lock()
	defer t.commitMu.Unlock()
	changes, err := tx.prepare(edit)
	if err != nil {
		return err
	}
	if !changes.Empty() {
		err = t.options.Catalog.ChangeSlots(changes)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pending = nil
	if err == nil {
		tx.publishLocked(changes, wait)
	}
	return err
}

// prepare runs the edit, and returns what the catalog must get.
func (tx *Tx) prepare(edit func(*Tx) error) (catalog.SlotChanges, error) {
	t := tx.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := edit(tx); err != nil {
		return catalog.SlotChanges{}, err
	}
	changes := catalog.SlotChanges{Dropped: tx.dropped, Audit: tx.audit}
	for name, e := range t.slots {
		if tx.drafts[name] == nil && e.owner == nil && e.Slot != e.stored {
			changes.Put = append(changes.Put, e.Slot)
		}
	}
	for name, d := range tx.drafts {
		permanent := d.Phase != feedback.SlotAbsent && d.owner == nil
		switch {
		case permanent && d.Slot != d.entry.stored:
			changes.Put = append(changes.Put, d.Slot)
		case !permanent && d.entry.stored.Phase != feedback.SlotAbsent:
			changes.Delete = append(changes.Delete, name)
		}
	}
	t.pending = tx.drafts
	return changes, nil
}

// publishLocked lets a change count that the catalog has.
func (tx *Tx) publishLocked(changes catalog.SlotChanges, wait commit.Wait) {
	t := tx.table
	for _, name := range changes.Delete {
		t.slots[name].stored = catalog.Slot{}
	}
	for _, d := range tx.drafts {
		d.publishLocked(t)
		if wait >= commit.Confirmed && d.Fed() && d.before.Fed() && d.Logical.Last() != d.before.Logical.Last() {
			d.entry.unconfirmed = tx
		}
	}
	for _, record := range changes.Put {
		t.slots[record.Name].stored = record // Only a transaction removes a permanent slot.
	}
	for id, s := range tx.dropped {
		t.dropped[id] = s
		if s == nil {
			delete(t.dropped, id)
		}
	}
	for _, effect := range tx.effects {
		effect()
	}
	if len(tx.drafts)+len(tx.dropped)+len(tx.effects) > 0 {
		t.walClaimsChanged.Raise()
		t.edited.Fire()
	}
}

// Slot returns the draft of the slot with that name. Its phase is SlotAbsent if there is none.
func (tx *Tx) Slot(name protocol.SlotName) *Draft {
	d := tx.drafts[name]
	if d != nil {
		return d
	}
	e := tx.table.slots[name]
	if e == nil {
		e = &entry{Slot: catalog.Slot{Name: name}}
	}
	d = &Draft{Slot: e.Slot, before: e.Slot, entry: e, owner: e.owner, tx: tx}
	tx.drafts[name] = d
	return d
}

// Where returns the drafts of the slots that a function picks by their records.
func (tx *Tx) Where(picks func(catalog.Slot) bool) (drafts []*Draft) {
	for name, e := range tx.table.slots {
		if picks(e.Slot) {
			drafts = append(drafts, tx.Slot(name))
		}
	}
	return drafts
}

// Add makes a slot of a record, by an event that a slot can begin with. The record's phase is ignored.
func (tx *Tx) Add(record catalog.Slot, event feedback.SlotEvent) (*Draft, error) {
	d := tx.Slot(record.Name)
	if !d.Phase.Allows(event) && d.Phase.Allows(feedback.SlotForget) {
		_ = d.Step(feedback.SlotForget) // A tombstone gives way to a new slot of its name.
	}
	switch {
	case !d.Phase.Allows(event):
		return nil, Duplicate(record.Name)
	case d.before.Phase == feedback.SlotAbsent && len(tx.table.slots) >= maxSlots:
		return nil, protocol.Errorf(protocol.ConfigurationLimitExceeded, "all replication slots are in use").
			WithHint("A relay holds at most %d. Drop one, or add a relay.", maxSlots)
	}
	if d.Phase == feedback.SlotUpstream { // An operator may have set it before the slot first streamed.
		record.Quota = d.Quota
	}
	record.Phase, record.InactiveSince, record.CopyFree = d.Phase, tx.now(), feedback.CopyFree{}
	d.Slot = record
	return d, d.Step(event)
}

// Dropped returns the dropped slots that are remembered, as they were before this transaction.
func (tx *Tx) Dropped() []catalog.DroppedSlot { return tx.table.droppedLocked() }

// PutDropped adds or replaces a dropped slot.
func (tx *Tx) PutDropped(s catalog.DroppedSlot) { tx.dropped[s.ID()] = &s }

// ForgetDropped gives up a dropped slot.
func (tx *Tx) ForgetDropped(s catalog.DroppedSlot) { tx.dropped[s.ID()] = nil }

// Audit has an entry of the audit log stored along with the change that it is about.
func (tx *Tx) Audit(entry catalog.AuditEntry) { tx.audit = append(tx.audit, entry) }

// Log has a line logged once the change counts.
func (tx *Tx) Log(level zapcore.Level, message string, fields ...zap.Field) {
	tx.lines = append(tx.lines, logLine{level: level, message: message, fields: fields})
}

// Start returns the first position of a feed, or with zero of the WAL log, that a new claim can count on.
func (tx *Tx) Start(id feedback.FeedID) protocol.LSN { return tx.table.startLocked(id) }

// StartOf is Start for a share of a feed.
func (tx *Tx) StartOf(share feedback.ShareRef) protocol.LSN {
	return max(tx.Start(share.Feed), tx.table.options.Feeds.Share(share).Entry().From)
}

// then has an effect run once the change counts.
func (tx *Tx) then(effect func()) { tx.effects = append(tx.effects, effect) }

func (tx *Tx) now() time.Time { return tx.table.options.Now() }

// streams returns every stream.
func (tx *Tx) streams() []*Lease { return slices.Collect(maps.Keys(tx.table.leases)) }
