package slots

import (
	"cmp"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Voters is the view of the table from which the stand-ins get their consumers' positions.
type Voters struct{ table *Table }

// NewVoters returns that view of a table.
func NewVoters(t *Table) Voters { return Voters{table: t} }

// List returns the streams that are served from the spool, oldest first, and how each could vote.
// receivingWAL says that the relay's WAL stream is running.
func (v Voters) List(receivingWAL bool) (leases []*Lease, voters []feedback.Voter) {
	t := v.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for l := range t.leases {
		if l.tunnelled == "" && !l.ended && !l.client.Ordinary() && (!l.logical || !l.begun.IsZero()) {
			leases = append(leases, l)
		}
	}
	slices.SortFunc(leases, func(a, b *Lease) int {
		return cmp.Or(a.since.Compare(b.since), cmp.Compare(a.client.ID, b.client.ID))
	})
	for _, l := range leases {
		voter := feedback.Voter{
			ApplicationName: l.client.ApplicationName, Logical: l.logical, IsRelay: l.client.IsRelay,
			Status: l.status, HeldBack: l.logical && l.gate.HoldsBack(), Starved: !receivingWAL,
			Draining: !l.logical && cmp.Or(l.status.Flush, l.status.Write) < t.options.WAL.View().End(),
		}
		switch e := l.slot; {
		case l.logical:
			voter.Starved = e == nil || !e.Fed() || t.options.Feeds.Share(e.Logical.Last()).Starved()
		case e != nil && e.owner == nil && (e.Phase == feedback.SlotOwned || e.Phase == feedback.SlotTakingOver):
			voter.Slot = e.Name
		}
		voters = append(voters, voter)
	}
	return leases, voters
}

// NoteLogicalAwaited sets what LogicalAwaited reports.
func (v Voters) NoteLogicalAwaited(awaited bool) { v.table.logicalAwaited.Store(awaited) }

// LogicalAwaited reports whether commits on the upstream may be waiting for a logical stream's consumer.
func (v Voters) LogicalAwaited() bool { return v.table.logicalAwaited.Load() }

// Ballot is what a consumer has last reported.
type Ballot struct {
	Status protocol.StandbyStatus
	// Shared is where the consumer's history leaves the one that it was compared with.
	Shared protocol.LSN
	// Gone says that the stream is over.
	Gone bool
}

// Ballot returns what the stream's consumer has reported, for a server with that history.
func (l *Lease) Ballot(upstream protocol.History) Ballot {
	t := l.table
	t.mu.Lock()
	defer t.mu.Unlock()
	_, open := t.leases[l]
	switch e := l.slot; {
	case l.ended, !open:
	case !l.logical:
		history := t.options.WAL.View().History()
		_, next, _ := history.Find(l.timeline)
		return Ballot{Status: l.status, Shared: min(history.Fork(upstream), next.Begin)}
	case e != nil && e.Fed():
		return Ballot{Status: l.status, Shared: t.options.Feeds.Get(e.Logical.Feed).Record().History.Fork(upstream)}
	}
	return Ballot{Gone: true}
}

// Horizon returns the xmins of the stream's slot, if its consumer has reported any on this stream.
func (l *Lease) Horizon() (horizon protocol.Horizon, reported bool) {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	if l.slot == nil {
		return horizon, false
	}
	return l.slot.Horizon, l.horizonReported
}

// Reach returns how far the stream has been sent, and whether its slot is delayed, paused or stopped.
func (l *Lease) Reach() (sent protocol.LSN, heldBack bool) {
	return l.position(), l.logical && l.gate.HoldsBack()
}

// Reported is for the stream's stand-in. It has a value whenever Ballot may have changed since it was last received
// from.
func (l *Lease) Reported() <-chan struct{} {
	l.hasStandIn.Store(true)
	return l.reported
}

// HasStandIn reports whether a stand-in has ever waited for the stream's reports.
func (l *Lease) HasStandIn() bool { return l.hasStandIn.Load() }

// Logical reports whether the stream is served from feeds.
func (l *Lease) Logical() bool { return l.logical }

// Prompt has the stream ask its consumer for a report.
func (l *Lease) Prompt() {
	if prompt := l.prompt.Load(); prompt != nil {
		(*prompt)()
	}
}

// OnPrompt says what Prompt does. That must not block.
func (l *Lease) OnPrompt(prompt func()) { l.prompt.Store(&prompt) }

// Client returns the connection that has the stream.
func (l *Lease) Client() *Client { return l.client }

// consumerName returns the application_name that the slot's consumer is expected to have. Until a stream has shown it,
// that is the slot's name, as with a subscription.
func (e *entry) consumerName() string { return cmp.Or(e.consumer, string(e.Name)) }
