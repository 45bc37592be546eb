package sender

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// dispatcher cuts a logical stream into batches, for a slot whose subscriber may apply them with several workers.
// feedback.Planner makes the decisions. The zero value leaves the stream plain.
type dispatcher struct {
	// gate is nil unless the consumer is a subscriber with streaming = parallel.
	gate *gates.Gate

	// mu guards planner, to which the reading side adds the subscriber's reports. Only the writing side changes Workers.
	mu      sync.Mutex
	planner feedback.Planner

	// plain is the batch that is being sent if that is no group. Its Bytes are zero between two batches.
	plain feedback.Batch
	// busy says that an item has been sent since the stream last had none to send.
	busy bool
	// groups counts the groups since the last plain batch, and share is the argument of feedback.Planner.Ends.
	groups int
	share  uint64
}

func (d *dispatcher) on() bool { return d.planner.Workers > 1 }

// report takes in a subscriber's report, and says whether the writing side may be waiting for that.
func (d *dispatcher) report(status protocol.StandbyStatus) (progress bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.planner.Report(max(status.Write, status.Flush, status.Apply), time.Now())
}

// allowParallel lets the stream use its subscriber's parallel workers, whenever the slot's gate says to.
func (st *logicalStream) allowParallel(gate *gates.Gate) {
	d := &st.dispatcher
	d.gate, d.planner.Timeout = gate, st.Timeout
	st.items.groups.items, st.items.groups.committed = &st.items, st.noteCommit
	st.items.groups.keys = map[protocol.RelationID]protocol.TableKey{}
	st.onStatus = d.report
	gate.Apply.Note(feedback.ApplyCaughtUp)
	unreported := false
	gate.Amend(func(delivery feedback.Delivery) feedback.Delivery {
		delivery.Setback, unreported = delivery.Setback.Resume(st.began)
		return delivery
	})
	if unreported {
		st.Log.Warn("a subscriber resumes past groups that it had not reported; " +
			"if it has a deferred trigger that may have failed, run walrelay compare")
	}
}

// refreshTerms reads what decides on groups. It follows each new view of the log, because a table copy is noted before
// the log has any item that the copy may end at.
func (st *logicalStream) refreshTerms() {
	d := &st.dispatcher
	if d.gate == nil || !d.on() && d.gate.Workers() <= 1 {
		return
	}
	delivery, _ := d.gate.Progress()
	copyFree := st.CopyFree()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.planner.Workers, d.planner.CopyFree, d.planner.Setback = d.gate.Workers(), copyFree, delivery.Setback
}

// awaitReport comes between two items. If the subscriber has enough batches to apply, it waits for a report or for
// some other change, and returns true.
func (st *logicalStream) awaitReport(ctx context.Context) (waited bool, err error) {
	d := &st.dispatcher
	if !d.on() || d.plain.Bytes > 0 || st.items.groups.current != nil {
		return false, nil
	}
	d.mu.Lock()
	until := d.planner.WaitUntil()
	d.mu.Unlock()
	if !until.After(st.items.now) {
		return false, nil
	}
	if err := st.announce(); err != nil {
		return true, err
	}
	st.wait(ctx, nil, time.After(time.Until(until)))
	return true, nil
}

// dispatch puts an item that is about to be sent into a batch.
func (st *logicalStream) dispatch(head queue.Head, verdict feedback.Verdict) {
	d, groups, now := &st.dispatcher, &st.items.groups, st.items.now
	if !d.on() {
		st.drain()
		return
	}
	c := feedback.Sendable{
		Item: head.Item, End: head.End, Bytes: max(1, st.reader.ItemSize()),
		Special:  head.XID == 0 || head.Phase != "" || !verdict.Skip.Empty(),
		Released: d.gate.State().Release(d.gate.Policy(), head.Item),
	}
	var state feedback.ApplyState
	d.mu.Lock()
	continues := d.plain.Bytes > 0 || groups.current != nil && d.planner.Joins(groups.current.Batch, c, now)
	if !continues {
		state = d.planner.Begin(c, !d.busy, now)
	}
	d.mu.Unlock()
	if !continues {
		st.beginBatch(head, state)
	}
	batch := &d.plain
	if g := groups.current; g != nil {
		batch, g.last = &g.Batch, head.Item
		g.transactions++
	}
	batch.To, batch.Bytes, d.busy = head.End, batch.Bytes+c.Bytes, true
}

func (st *logicalStream) beginBatch(head queue.Head, state feedback.ApplyState) {
	d, groups := &st.dispatcher, &st.items.groups
	d.gate.Apply.Note(state)
	groups.watch(state == feedback.ApplyMeasuring)
	if state != feedback.ApplyParallel {
		groups.commitAll()
		d.plain, d.groups = feedback.Batch{Span: feedback.Span{From: head.Position}, Began: st.items.now}, 0
		return
	}
	workers := d.planner.Workers
	if d.groups%workers == 0 {
		d.share = st.reader.View().End.Since(head.Position) / uint64(workers)
	}
	d.groups++
	groups.end()
	groups.begin(head, workers, st.items.now)
}

// endItem ends the present batch after an item, if that batch is large enough.
func (st *logicalStream) endItem() {
	d, g := &st.dispatcher, st.items.groups.current
	if g == nil && d.plain.Bytes == 0 {
		return
	}
	batch := d.plain
	if g != nil {
		batch = g.Batch
	}
	d.mu.Lock()
	ends := d.planner.Ends(batch, d.share)
	d.mu.Unlock()
	switch {
	case g != nil && (ends || g.footprint.Full()):
		st.items.groups.end()
	case g == nil && ends:
		d.plain = feedback.Batch{}
		batch.Compared, batch.Collided = st.items.groups.watchedBefore != nil, st.items.groups.collided
		st.askForReport(batch)
	}
}

func (st *logicalStream) noteCommit(g *group) {
	st.dispatcher.gate.Apply.Count(g.transactions)
	st.askForReport(g.Batch)
}

// askForReport follows the last message of a batch.
func (st *logicalStream) askForReport(batch feedback.Batch) {
	batch.Ended = st.items.now
	st.items.out = protocol.Keepalive{Sent: batch.To, ReplyRequested: true}.Append(st.items.out, st.items.now)
	st.dispatcher.mu.Lock()
	defer st.dispatcher.mu.Unlock()
	st.dispatcher.planner.Sent(batch)
}

// drain commits the open groups, since the stream has no further item to send for now.
func (st *logicalStream) drain() {
	d := &st.dispatcher
	if d.busy {
		st.items.groups.commitAll()
		st.items.groups.watch(false)
		d.plain, d.busy = feedback.Batch{}, false
		d.gate.Apply.Note(feedback.ApplyCaughtUp)
	}
}

// endParallel comes at the end of the stream, and has the next one send serially what may have failed in a group.
func (st *logicalStream) endParallel() {
	d := &st.dispatcher
	span := d.planner.Unconfirmed()
	for _, g := range st.items.groups.open {
		span = feedback.Span{From: cmp.Or(span.From, g.From), To: g.To}
	}
	if span.From != 0 {
		d.gate.Amend(func(delivery feedback.Delivery) feedback.Delivery {
			delivery.Setback = delivery.Setback.Again(span, time.Now())
			return delivery
		})
	}
}
