package slots

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// copyFreeOf returns the stretches of a slot's stream that are known to be free of table copies.
func (t *Table) copyFreeOf(s catalog.Slot) feedback.CopyFree {
	return s.CopyFree.In(t.gates.Rules().Generation)
}

// CopyFree returns the stretches of the stream in which transactions may be grouped.
func (l *Lease) CopyFree() feedback.CopyFree {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	return l.table.copyFreeOf(l.slot.Slot)
}

// Announce must succeed before the copy's slot is created. The relay cannot be sure whose copy it is, so it counts for
// every slot of the database.
func (c *TableCopy) Announce() error {
	return c.slots.update(func(tx *Tx) error {
		c.interrupt(tx)
		return nil
	})
}

func (c *TableCopy) interrupt(tx *Tx) {
	for name, e := range c.slots.slots {
		if !e.Fed() || e.Logical.Database != c.database {
			continue
		}
		if next := e.CopyFree.Interrupt(c.Snapshot, e.Flushed); next != e.CopyFree {
			tx.Slot(name).CopyFree = next
		}
	}
}

// Doubt is a database without a running table copy, some of whose slots are not known to be free of those.
type Doubt struct {
	Database string
	slots    []protocol.SlotName
	// begun is how many copies had begun.
	begun uint64
}

// Doubts returns the databases to ask the upstream about.
func (v TableCopies) Doubts() (doubts []Doubt) {
	t := v.table
	t.mu.Lock()
	defer t.mu.Unlock()
	byDatabase := map[string][]protocol.SlotName{}
	for name, e := range t.slots {
		if e.Fed() && !e.Logical.Plugin.Opaque() && t.copyFreeOf(e.Slot).Since == 0 {
			byDatabase[e.Logical.Database] = append(byDatabase[e.Logical.Database], name)
		}
	}
	for database, names := range byDatabase {
		if !slices.ContainsFunc(t.copies, func(c *TableCopy) bool { return c.database == database && !c.ended }) {
			doubts = append(doubts, Doubt{Database: database, slots: names, begun: t.copiesBegun})
		}
	}
	return doubts
}

// Settle notes that the upstream had no copy's slot in a database, when its WAL ended no later than a position. That
// proves nothing if a copy has begun since the doubt arose.
func (v TableCopies) Settle(doubt Doubt, since protocol.LSN) error {
	t := v.table
	return t.update(func(tx *Tx) error {
		for _, name := range doubt.slots {
			if d := tx.Slot(name); d.Fed() && t.copiesBegun == doubt.begun {
				d.CopyFree = t.copyFreeOf(d.Slot)
				d.CopyFree.Since = since
			}
		}
		return nil
	})
}
