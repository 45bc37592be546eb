package queue

import (
	"context"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/feedlog"
)

var phases = [...]feedback.Phase{
	feedlog.ItemPrepare:          feedback.Prepare,
	feedlog.ItemCommitPrepared:   feedback.CommitPrepared,
	feedlog.ItemRollbackPrepared: feedback.RollbackPrepared,
	feedlog.ItemLatePrepare:      feedback.PrepareAndCommit,
}

// twoPhase is what a reader knows of prepared transactions.
type twoPhase struct {
	// item is the last one that Head has found of such a transaction, and head is how the slot sees it.
	item feedlog.Item
	head Head
	// form is that of the item which Head has found. hollow says that the consumer wants none of its changes.
	form   feedback.Form
	hollow bool
	// prepare stands at the PREPARE whose changes go with that item. It is nil unless a commit is sent whole.
	prepare *feedlog.Reader
	// open has the PREPAREs before that item, for a consumer that does not get them all. lookBacks counts the times that
	// the reader has looked for more than it has come by.
	open      Prepares
	lookBacks int
}

// Prepares has the position of each transaction that is prepared, and has not ended.
type Prepares map[protocol.XID]protocol.LSN

// take notes an item. For the end of a transaction it returns the position of the PREPARE, or zero if it lacks that.
func (p Prepares) take(item feedlog.Item) (prepared protocol.LSN) {
	if item.Kind == feedlog.ItemPrepare {
		p[item.XID] = item.Position
		return 0
	}
	prepared = p[item.XID]
	delete(p, item.XID)
	return prepared
}

// scanPrepares goes through a log's items in [from, until), and returns the transactions that are then still prepared.
// It calls committed for each COMMIT PREPARED, with the position of its PREPARE if that is in the range, or else zero.
func scanPrepares(
	ctx context.Context, log *feedlog.Log, wait archive.Waiter, from, until protocol.LSN,
	committed func(commit feedlog.Item, prepared protocol.LSN),
) (Prepares, error) {
	view, open := log.View(), Prepares{}
	reader, err := logReader(log, max(from, view.Start), wait)
	if err != nil {
		return nil, err
	}
	for ; ctx.Err() == nil; reader.Skip() {
		item, found, err := reader.Peek(view)
		if !found || item.Position >= until {
			return open, err
		}
		if item.Position < from || phases[item.Kind] == "" {
			continue
		}
		prepared := open.take(item)
		if item.Kind == feedlog.ItemCommitPrepared || item.Kind == feedlog.ItemLatePrepare {
			committed(item, prepared)
		}
	}
	return nil, context.Cause(ctx)
}

// PreparedBefore returns the transactions that were prepared before a position, and either commit from another one on
// or are still open. prepared has those that the upstream showed as open, no later than where the log ends.
func PreparedBefore(
	ctx context.Context, log *feedlog.Log, before, commitFrom protocol.LSN, prepared []protocol.XID,
) ([]protocol.XID, error) {
	var found []protocol.XID
	prepared = slices.Clone(prepared)
	later, err := scanPrepares(ctx, log, nil, before, protocol.MaxLSN, func(commit feedlog.Item, prepare protocol.LSN) {
		prepared = slices.DeleteFunc(prepared, func(xid protocol.XID) bool { return xid == commit.XID })
		if prepare == 0 && commit.Position >= commitFrom {
			found = append(found, commit.XID)
		}
	})
	return append(found, slices.DeleteFunc(prepared, func(xid protocol.XID) bool { return later[xid] != 0 })...), err
}

// OldestPrepare returns the position of the first PREPARE that a log has for one of its commits in [from, until), or
// zero if it has none.
func OldestPrepare(ctx context.Context, log *feedlog.Log, from, until protocol.LSN) (protocol.LSN, error) {
	var (
		oldest  feedback.Oldest[protocol.LSN]
		earlier bool
	)
	note := func(commit feedlog.Item, prepared protocol.LSN) {
		if commit.Kind == feedlog.ItemCommitPrepared && commit.Position >= from {
			oldest.Lower(prepared, "")
			earlier = earlier || prepared == 0
		}
	}
	_, err := scanPrepares(ctx, log, nil, from, until, note)
	if err == nil && earlier {
		_, err = scanPrepares(ctx, log, nil, 0, until, note)
	}
	return oldest.Value, err
}

// headOfPrepared completes the header of an item of a prepared transaction, and chooses the item's form.
func (r *Reader) headOfPrepared(h Head, item feedlog.Item) (_ Head, err error) {
	t := &r.twoPhase
	if t.item.Position == item.Position { // The item is still unread.
		return t.head, nil
	}
	h.Phase, h.GID = phases[item.Kind], r.source.charset.name(item.GID)
	t.form, t.hollow = h.Phase.FormFor(r.source.twoPhaseSince, item.Prepared), false
	if h.Phase == feedback.RollbackPrepared {
		h.From, h.First = item.FirstLSN, 0
	}
	switch t.form {
	case feedback.AsSpooled:
		h.Empty = false
		if r.source.Wants.NoOrigin && !r.source.Has.NoOrigin { // A transaction's end does not tell its origin.
			prepare, _, err := r.findPrepare(item)
			if err != nil {
				return h, err
			}
			h.Unwanted = h.Unwanted || prepare.Replicated
		}
	case feedback.CommitOnly:
		t.hollow, h.Empty, h.Phase = true, false, feedback.CommitPrepared
	case feedback.Nothing:
		t.noteOpen(item)
		h.Unwanted = true
	case feedback.Whole:
		if h, err = r.headOfWhole(h, item); err != nil {
			return h, err
		}
	}
	t.item, t.head = item, h
	return h, nil
}

// GID returns the name of the prepared transaction that Head has found, in the feed's encoding.
func (r *Reader) GID() string { return r.twoPhase.item.GID }

func (t *twoPhase) noteOpen(item feedlog.Item) (prepared protocol.LSN) {
	if t.open == nil {
		t.open = Prepares{}
	}
	return t.open.take(item)
}

// findPrepare notes an item. If that ends a transaction whose PREPARE the log has, it returns the PREPARE's header and
// a reader that stands there.
func (r *Reader) findPrepare(item feedlog.Item) (prepare feedlog.Item, reader *feedlog.Reader, err error) {
	t, s := &r.twoPhase, r.source
	prepared := t.noteOpen(item)
	// Only a slot that was rewound needs a PREPARE from before keptFrom.
	starts := slices.Compact([]protocol.LSN{s.keptFrom, 0})
	for ; prepared == 0 && phases[item.Kind].Ends() && t.lookBacks < len(starts); t.lookBacks++ {
		open, err := scanPrepares(
			context.Background(), s.Log, s.wait, starts[t.lookBacks], item.Position, func(feedlog.Item, protocol.LSN) {})
		if err != nil {
			return prepare, nil, err
		}
		maps.Copy(t.open, open)
		prepared = t.noteOpen(item)
	}
	if prepared == 0 {
		return prepare, nil, nil
	}
	if reader, err = logReader(s.Log, prepared, s.wait); err != nil {
		return prepare, nil, err
	}
	prepare, found, err := reader.Peek(r.view)
	for ; found && prepare.Position < prepared; prepare, found, err = reader.Peek(r.view) {
		reader.Skip()
	}
	return prepare, reader, err
}

// headOfWhole is for a commit that is sent as an ordinary transaction, and finds its PREPARE.
func (r *Reader) headOfWhole(h Head, item feedlog.Item) (Head, error) {
	t, s := &r.twoPhase, r.source
	h.Phase, h.GID = "", ""
	prepare, reader, err := r.findPrepare(item)
	switch {
	case err != nil:
	case item.Kind == feedlog.ItemLatePrepare:
		h.Unwanted = h.Unwanted || item.Empty
	case reader == nil:
		// PostgreSQL has no PREPARE for a transaction that has written nothing.
		h.Unwanted = s.Log.View().Start <= s.Has.TwoPhaseAt
		h.Empty, h.LacksPrepare = false, !h.Unwanted
	default:
		t.prepare, h.First, h.Empty, h.Unwanted = reader, prepare.FirstLSN, prepare.Empty, prepare.Empty
		if prepare.Replicated {
			h.Origin, h.Unwanted = s.charset.name(prepare.Origin), s.Wants.NoOrigin
		}
	}
	return h, err
}

// reshape gives the present part, which is no change, the item's form.
func (r *Reader) reshape(kind protocol.OutputKind) {
	t, p := &r.twoPhase, &r.part
	if t.form == feedback.CommitOnly {
		p.Omitted = kind != protocol.OutCommitPrepared
		return
	}
	begin, commit := protocol.BeginAndCommit(t.item.XID, t.item.Position, t.item.End, t.item.Committed)
	switch {
	case kind == protocol.OutBeginPrepare:
		p.Data = begin
	case !r.inItem:
		p.Data, p.LSN = commit, t.item.End
	default:
		p.Omitted = kind == protocol.OutPrepare
	}
	p.Size = len(p.Data)
}

// leavePrepared ends the reading of an item of a prepared transaction.
func (r *Reader) leavePrepared() {
	t := &r.twoPhase
	if t.prepare != nil {
		r.entries.Skip()
	}
	t.item, t.form, t.hollow, t.prepare = feedlog.Item{}, feedback.AsSpooled, false, nil
}
