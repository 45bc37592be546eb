package slots

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

const (
	// maxMissing is how many names of missing slots are remembered. Further names are not, until one of those expires.
	maxMissing = 64
	// missingMemory is how long a request for a missing slot is remembered. Consumers retry much sooner.
	missingMemory = 2 * time.Minute
)

// MissingSlot is the last request for a stream from a slot that neither the relay nor the upstream has.
type MissingSlot struct {
	Name   protocol.SlotName
	Client *Client
	At     time.Time
}

// NoteMissing remembers that a client asked for a stream from a slot that does not exist.
func (t *Table) NoteMissing(name protocol.SlotName, client *Client) {
	if name.Validate() != nil || name.TableSync() {
		return
	}
	asker := *client
	asker.Terminate = nil // The session must not be kept in memory.
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expireMissingLocked()
	if _, known := t.missing[name]; known || len(t.missing) < maxMissing {
		t.missing[name] = MissingSlot{Name: name, Client: &asker, At: t.options.Now()}
	}
}

// MissingSlots returns the slots that clients have asked for of late and that still do not exist, by name.
func (t *Table) MissingSlots() []MissingSlot {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expireMissingLocked()
	return slices.SortedFunc(maps.Values(t.missing), func(a, b MissingSlot) int { return cmp.Compare(a.Name, b.Name) })
}

func (t *Table) expireMissingLocked() {
	maps.DeleteFunc(t.missing, func(name protocol.SlotName, request MissingSlot) bool {
		e := t.slots[name]
		exists := e != nil && (!e.Phase.Tombstone() || e.Phase == feedback.SlotUpstream)
		return exists || t.options.Now().Sub(request.At) > missingMemory
	})
}
