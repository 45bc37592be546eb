package resync

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// This file finds a snapshot of the primary that stands for a position which a slot's stream has not passed.
//
// An ordinary snapshot does, unless it is torn. Where commits that wait for a standby mix with others, nearly all are.
// A new slot's snapshot never is. But that takes a free slot, waits for all running transactions, and tells its
// position only afterwards. So both are tried, while the barrier trails the queue's end by a moment. It must not stand
// still, since those transactions may be waiting for this subscriber.

const (
	// firstLag is how far the barrier trails at first. It doubles, up to stopPatience, whenever the stream has passed a
	// new slot's position all the same.
	firstLag = 50 * time.Millisecond
	// cutPatience is how long the search lasts without a new slot, and stopPatience how long it may stop the stream.
	cutPatience, stopPatience = time.Minute, time.Second
)

// barPrimary begins a transaction on the primary, and puts the slot's barrier exactly where its snapshot stands. The
// caller lifts the barrier, also after an error.
func (j *job) barPrimary(ctx context.Context, q *slots.Queue) (*gates.Barrier, error) {
	if j.settled == 0 {
		if err := j.settle(ctx, q); err != nil {
			return nil, err
		}
	}
	for {
		// The first snapshot has the feed catch up and most of the queue read, while the stream still runs.
		if _, _, err := j.cut(ctx, q, cutPatience); err != nil {
			return nil, err
		}
		barrier, err := j.trail(ctx, q)
		if !errors.Is(err, errFeedBehind) {
			return barrier, err
		}
		q.Lift()
	}
}

// trail is barPrimary for a feed that keeps up.
func (j *job) trail(ctx context.Context, q *slots.Queue) (*gates.Barrier, error) {
	var made *newSlot
	defer func() { made.close() }()
	began, moved, lag, next := time.Now(), time.Now(), firstLag, q.Bar(j.settled).Position
	for notify.Pause(ctx, min(time.Since(began), lag)/4, nil) {
		pos, whole, err := j.cut(ctx, q, stopPatience)
		if err != nil {
			return nil, err
		}
		if whole {
			if barrier := q.Bar(pos); barrier.Position == pos {
				return barrier, nil
			}
		}
		switch {
		case made == nil && time.Since(began) > firstLag:
			made = j.makeSlot(ctx)
		case !made.ready():
		case made.err == nil:
			if barrier := q.Bar(made.begin); barrier.Position == made.begin {
				return barrier, j.importSnapshot(ctx, made.snapshot)
			}
			made.close()
			made, lag = nil, min(2*lag, stopPatience)
		case time.Since(began) > cutPatience:
			return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"no ordinary snapshot of the primary stands for a position of the stream, and a slot cannot be made: %v", made.err)
		}
		if span, err := q.Span(); err == nil && time.Since(moved) >= lag {
			q.Bar(next)
			next, moved = span.End, time.Now()
		}
		if time.Since(began) > stopPatience {
			j.report("waiting for a commit to become visible on the primary, or for its running transactions to end")
		}
	}
	return nil, context.Cause(ctx)
}

// newSlot is a temporary slot that is being made for the sake of its snapshot. The methods take nil for none.
type newSlot struct {
	stop func()
	// The fields below made are set once that is closed.
	made     chan struct{}
	begin    protocol.LSN
	snapshot string
	err      error
}

func temporaryName() protocol.SlotName {
	return protocol.SlotName("walrelay_resync_" + strings.ToLower(rand.Text()))
}

func (j *job) makeSlot(ctx context.Context) *newSlot {
	ctx, cancel := context.WithCancel(ctx)
	gone := make(chan struct{})
	s := &newSlot{made: make(chan struct{}), stop: func() {
		cancel()
		<-gone
	}}
	go func() {
		defer close(gone)
		conn, err := j.Control.Logical(ctx, catalog.FeedKey{Database: j.database})
		s.err = err
		if err == nil {
			defer conn.Close()
			s.begin, s.snapshot, s.err = conn.CreateSlotWithSnapshot(ctx, temporaryName())
		}
		close(s.made)
		if s.err == nil {
			<-ctx.Done()
		}
	}()
	return s
}

func (s *newSlot) ready() bool {
	if s == nil {
		return false
	}
	select {
	case <-s.made:
		return true
	default:
		return false
	}
}

func (s *newSlot) close() {
	if s != nil {
		s.stop()
	}
}

// importSnapshot begins a new transaction on the primary, with a slot's snapshot.
func (j *job) importSnapshot(ctx context.Context, snapshot string) error {
	if err := j.Primary.Rollback(ctx); err != nil {
		return err
	}
	return j.Primary.Exec(ctx, "%s READ ONLY; SET TRANSACTION SNAPSHOT %s", beginSnapshot, protocol.QuoteText(snapshot))
}

// settle finds the first value of settled. A commit can be in the queue long before it is visible, if it waits for a
// standby. So the whole queue is searched for the transactions that do not end within a moment.
func (j *job) settle(ctx context.Context, q *slots.Queue) error {
	span, err := q.Span()
	if err != nil {
		return err
	}
	var running []protocol.XID
	first, began := true, time.Now()
	err = until(ctx, func() (bool, error) {
		rows, err := j.Primary.Rows(ctx,
			"SELECT transactionid FROM pg_locks WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted")
		var still []protocol.XID
		for _, row := range rows {
			xid, _ := strconv.ParseUint(row[0], 10, 32) // It is an xid.
			if first || slices.Contains(running, protocol.XID(xid)) {
				still = append(still, protocol.XID(xid))
			}
		}
		running, first = still, false
		return len(running) == 0 || time.Since(began) > stopPatience, err
	})
	if err != nil || len(running) == 0 {
		j.settled = span.End
		return err
	}
	head, _, err := queue.NewScanner(q.Locate, span.Start, span.End).Find(ctx, func(h queue.Head) bool {
		return h.Commits() && slices.Contains(running, h.XID)
	})
	j.settled = cmp.Or(head.Position, span.End)
	return err
}

var errFeedBehind error = protocol.Errorf(protocol.CannotConnectNow, "the slot's feed lags behind the primary")

// cut begins a new transaction on the primary. It returns the position of the first commit in the queue that this does
// not see, or one past all that it sees. whole says that it sees no later commit.
func (j *job) cut(ctx context.Context, q *slots.Queue, patience time.Duration) (_ protocol.LSN, whole bool, _ error) {
	replayed, err := j.replayed(ctx)
	if err := cmp.Or(j.sameTimeline(), err); err != nil {
		return 0, false, err
	}
	if err := j.Primary.Rollback(ctx); err != nil {
		return 0, false, err
	}
	rows, err := j.Primary.Rows(ctx, `%s READ ONLY; SELECT pg_current_snapshot(), CASE WHEN pg_is_in_recovery()
		THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) ELSE %s END`,
		beginSnapshot, upstream.InsertPosition)
	if err != nil {
		return 0, false, err
	}
	snapshot, snapshotErr := protocol.ParseSnapshot(rows[0][0])
	end, err := protocol.ParseLSN(rows[0][1])
	if err := cmp.Or(snapshotErr, err); err != nil {
		return 0, false, err
	}
	if err := j.awaitFeed(ctx, q, end, patience); err != nil {
		return 0, false, err
	}
	cut := feedback.SnapshotCut{Snapshot: snapshot, Replayed: replayed}
	_, _, err = queue.NewScanner(q.Locate, j.settled, end).Find(ctx, func(h queue.Head) bool {
		cut = cut.With(h.Item)
		return cut.Torn
	})
	if err != nil {
		return 0, false, err
	}
	j.settled = cmp.Or(cut.Unseen, end)
	return j.settled, !cut.Torn, nil
}

// replayed returns how far the upstream has come if it is a standby, and else zero.
func (j *job) replayed(ctx context.Context) (protocol.LSN, error) {
	if !j.standby {
		return 0, nil
	}
	pos, err := j.Primary.Value(ctx, "ROLLBACK; SELECT pg_last_wal_replay_lsn()")
	if err != nil {
		return 0, err
	}
	return protocol.ParseLSN(pos)
}

// awaitFeed waits for the queue to reach a position, while its end has moved within some time.
func (j *job) awaitFeed(ctx context.Context, q *slots.Queue, pos protocol.LSN, patience time.Duration) error {
	var reached protocol.LSN
	began, moved, flushed := time.Now(), time.Now(), false
	return until(ctx, func() (bool, error) {
		span, err := q.Span()
		if span.End > reached && q.Barrier() == nil {
			reached, moved = span.End, time.Now()
		}
		switch {
		case err != nil, span.End >= pos:
			return true, err
		case span.Parked:
			return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is parked", j.slot).
				WithHint("Let its consumer catch up first.")
		case time.Since(moved) > patience:
			return false, cmp.Or(j.obstacle(pos), errFeedBehind)
		case !flushed && time.Since(began) > 10*poll:
			flushed = true
			return false, j.flush(ctx, pos)
		}
		return false, j.obstacle(0)
	})
}

// flush has the primary flush its WAL up to a position.
func (j *job) flush(ctx context.Context, pos protocol.LSN) error {
	conn, err := j.Dialer.To(upstream.Target{Mode: upstream.Ordinary, Database: j.database}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	if conn.Standby() {
		return nil
	}
	return conn.FlushUpTo(pos)
}
