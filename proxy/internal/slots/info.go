package slots

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Info describes a slot.
type Info struct {
	catalog.Slot
	Temporary bool
	// User is the client that streams from the slot, or that owns it if it is temporary.
	User *Client
	// Consumer is the application_name that its consumer is expected to have.
	Consumer string
	// Note says why a takeover or release is not over.
	Note string
	// Failure is that of its feed, or says why a physical slot will get no more WAL.
	Failure *protocol.Error
	// Restart is its restart_lsn.
	Restart protocol.LSN
	// Queue is set for a logical slot.
	Queue *Queue
}

// Gated reports whether a logical slot's gate does anything.
func (i Info) Gated() bool { return len(i.Queue.Policy().Hold) > 0 || i.Steered() }

// Steered reports whether a logical slot is delayed, paused or stopped, or has skips ahead of it.
func (i Info) Steered() bool { return i.Queue.HoldsBack() || i.SkipsAhead() }

// Failing reports whether a logical slot's consumer keeps coming back for a transaction that is not skipped.
func (i Info) Failing() bool {
	delivery, _ := i.Queue.Progress()
	return delivery.Suspect(max(i.Flushed, i.Replayed)) && !i.Queue.Skip(delivery.Resent.Position).Whole
}

// SkipsAhead reports whether a logical slot has skips that its consumer has not passed.
func (i Info) SkipsAhead() bool {
	delivery, _ := i.Queue.Progress()
	return i.Queue.SkipsFrom(delivery.Applied(max(i.Flushed, i.Replayed))) > 0
}

func (t *Table) infoLocked(e *entry) Info {
	info := Info{Slot: e.Slot, Temporary: e.owner != nil, User: e.user(nil), Note: e.note, Restart: e.Flushed}
	info.Consumer, info.CopyFree = e.consumerName(), t.copyFreeOf(e.Slot)
	if e.Logical != nil {
		info.Queue = queueOf(t, e.Slot)
	}
	switch set := t.options.Feeds; {
	case e.Fed():
		info.Failure = set.Share(e.Logical.Last()).Failure()
		feed := set.Get(e.Logical.At(e.Flushed).Feed).Record()
		info.Restart = feed.Restarts.At(e.Flushed, feed.Begin)
	case e.Parking.Lost():
		info.Failure = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"it is lost once its consumer has drained the spool: the upstream no longer keeps its WAL from %s on",
			e.Parking.Until)
	// A slot that is being taken over is not lost at a dead end, since its original still holds the WAL.
	case e.Flushed != 0 && e.Phase == feedback.SlotOwned:
		if cause := t.options.DeadEnd(); cause != nil {
			info.Failure = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"it is lost once its consumer has drained the spool: %s", cause.Message)
		}
	}
	if e.Shown() != e.Flushed {
		info.Restart = e.Shown()
	}
	return info
}

// Record returns a slot's record in any phase. That is SlotAbsent if there is none.
func (t *Table) Record(name protocol.SlotName) catalog.Slot {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.slots[name]; e != nil {
		return e.Slot
	}
	return catalog.Slot{}
}

// Describe describes a slot or a tombstone. The phase is SlotAbsent if there is neither.
func (t *Table) Describe(name protocol.SlotName) Info {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.slots[name]; e != nil {
		return t.infoLocked(e)
	}
	return Info{}
}

// Find describes a slot that the relay serves.
func (t *Table) Find(name protocol.SlotName) (info Info, found bool) {
	info = t.Describe(name)
	if info.Phase == feedback.SlotAbsent || info.Phase.Tombstone() {
		return Info{}, false
	}
	return info, true
}

// List describes the slots that the relay serves, and those that stay on the upstream, by name.
func (t *Table) List() (infos []Info) {
	t.mu.Lock()
	for _, e := range t.slots {
		if !e.Phase.Tombstone() || e.Phase == feedback.SlotUpstream {
			infos = append(infos, t.infoLocked(e))
		}
	}
	t.mu.Unlock()
	slices.SortFunc(infos, func(a, b Info) int { return cmp.Compare(a.Name, b.Name) })
	return infos
}

// Stream describes a consumer's stream.
type Stream struct {
	Client *Client
	Since  time.Time
	Slot   protocol.SlotName
	// Tunnelled says that the slot is the upstream's. Then the positions are not known, and Stay has the reason.
	Tunnelled bool
	Stay      feedback.Stay
	Logical   bool
	// Starting says that the stream is logical, and still waits for a feed with its key.
	Starting  bool
	Sent      protocol.LSN
	Status    protocol.StandbyStatus
	LastReply time.Time
	Horizon   protocol.Horizon
}

// Streams describes every stream, oldest first.
func (t *Table) Streams() (streams []Stream) {
	t.mu.Lock()
	for l := range t.leases {
		stream := Stream{
			Client: l.client, Since: l.since, Slot: l.tunnelled, Tunnelled: l.tunnelled != "", Logical: l.logical,
			Sent: l.position(), Status: l.status, LastReply: l.lastReply, Horizon: l.claim.Horizon, Stay: l.stay,
			Starting: l.logical && l.tunnelled == "" && l.begun.IsZero(),
		}
		if l.slot != nil {
			stream.Slot, stream.Horizon = l.slot.Name, l.slot.Horizon
		}
		streams = append(streams, stream)
	}
	t.mu.Unlock()
	slices.SortFunc(streams, func(a, b Stream) int { return a.Since.Compare(b.Since) })
	return streams
}
