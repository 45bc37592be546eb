package slots

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Info describes a slot.
type Info struct {
	spool.Slot
	Temporary bool
	// User is the client that streams from the slot, or that owns it if it is temporary.
	User *Client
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
func (i Info) Gated() bool { return len(i.Queue.Policy().Hold) > 0 || i.steered() }

// steered is Gated without hold rules.
func (i Info) steered() bool {
	delivery, _ := i.Queue.Progress()
	return i.Queue.HoldsBack() || i.Queue.SkipsFrom(delivery.Applied(max(i.Flushed, i.Replayed))) > 0
}

func (r *Registry) infoLocked(s *slot) Info {
	info := Info{Slot: s.Slot, Temporary: s.owner != nil, User: s.user(nil), Note: s.note, Restart: s.Flushed}
	if s.Logical != nil {
		info.Queue = r.queueOf(s.Slot)
	}
	if fed(s.Slot) {
		info.Failure = r.Feeds.Get(s.Logical.Feed).Status().Failure
		feed := r.Feeds.Get(s.Logical.At(s.Flushed).Feed).Record()
		info.Restart = feed.Restarts.At(s.Flushed, feed.Begin)
	} else {
		info.Failure = r.deadEnd(s.Slot)
	}
	return info
}

// Find describes one slot. One that was released or dropped is not found.
func (r *Registry) Find(name protocol.SlotName) (info Info, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.slots[name]; s != nil && !s.Phase.Mark() {
		return r.infoLocked(s), true
	}
	return Info{}, false
}

// FindListed is Find, and also finds a slot in phase SlotUpstream.
func (r *Registry) FindListed(name protocol.SlotName) (info Info, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.slots[name]; s != nil && s.listed() {
		return r.infoLocked(s), true
	}
	return Info{}, false
}

func (s *slot) listed() bool { return !s.Phase.Mark() || s.Phase == spool.SlotUpstream }

// List describes the slots that FindListed finds, by name.
func (r *Registry) List() (infos []Info) {
	r.mu.Lock()
	for _, s := range r.slots {
		if s.listed() {
			infos = append(infos, r.infoLocked(s))
		}
	}
	r.mu.Unlock()
	slices.SortFunc(infos, func(a, b Info) int { return cmp.Compare(a.Name, b.Name) })
	return infos
}

// Stream describes a consumer's stream.
type Stream struct {
	Client *Client
	Since  time.Time
	Slot   protocol.SlotName
	// Tunnelled says that the slot is the upstream's. Then the positions are not known.
	Tunnelled bool
	Logical   bool
	Sent      protocol.LSN
	Status    protocol.StandbyStatus
	LastReply time.Time
	Horizon   protocol.Horizon
}

// Streams describes every stream, oldest first.
func (r *Registry) Streams() (streams []Stream) {
	r.mu.Lock()
	for l := range r.leases {
		stream := Stream{
			Client: l.client, Since: l.since, Slot: l.tunnelled, Tunnelled: l.tunnelled != "", Logical: l.logical,
			Sent: protocol.LSN(l.sent.Load()), Status: l.status, LastReply: l.lastReply, Horizon: l.claim.Horizon,
		}
		if l.slot != nil {
			stream.Slot, stream.Horizon = l.slot.Name, l.slot.Horizon
		}
		streams = append(streams, stream)
	}
	r.mu.Unlock()
	slices.SortFunc(streams, func(a, b Stream) int { return a.Since.Compare(b.Since) })
	return streams
}
