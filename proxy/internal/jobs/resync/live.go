package resync

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
)

// lockPatience is how long a write waits for a lock while the stream is stopped. The holder may be a prepared
// transaction, or a commit that waits for this subscriber.
const lockPatience = "SET LOCAL lock_timeout = '2s'"

// mendLive mends a subscriber whose stream runs. Its differences are found while that goes on. Then each batch of them
// is read again and written while the stream stands at the barrier, and from there the stream keeps those rows equal.
func (s *resync) mendLive(ctx context.Context) error {
	q, err := s.running(ctx)
	if err != nil {
		return err
	}
	s.reached = true
	prepared, err := s.prepared(ctx)
	if err != nil {
		return err
	}
	found, err := s.compare(ctx, q)
	if err != nil {
		return err
	}
	if s.request.DryRun {
		for _, t := range found {
			s.written[t.Table] = t
		}
		return s.advanceSequences(ctx)
	}
	compared := protocol.MaxLSN
	for _, t := range found {
		compared = min(compared, t.LSN)
	}
	if err := s.becomeWriter(ctx); err != nil {
		return err
	}
	defer s.dropOrigin(ctx)
	if !s.begun {
		if err := s.note(s.beginning()); err != nil {
			return err
		}
		s.begun = true
	}
	for _, t := range found {
		s.record(t, nil)
		if (t.Wrong() > 0 || prepared[t.Table] != nil) && t.Problem == "" {
			if err := s.mendTable(ctx, q, t, prepared[t.Table]); err != nil {
				return err
			}
		}
	}
	if err := s.advanceSequences(ctx); err != nil {
		return err
	}
	s.result.Tables = s.written.sorted()
	return q.Edit(ctx, s.actor, func(d *gates.Draft) error {
		if s.request.UndoSkips && len(s.named) == 0 && len(found) > 0 && s.result.Complete() {
			d.ForgetSkips(compared)
		}
		d.Record(audit.Resync, "ended the resync, which %s", s.summary())
		return nil
	})
}

// mendTable goes on until a comparison finds the table equal. One round may not do: an update that changes the key of a
// missing row moves the difference to another key. prepared are the table's prepared transactions from before the
// resync, which may have missed a row that an earlier one has mended since.
func (s *resync) mendTable(ctx context.Context, q *slots.Queue, found admin.TableDiff, prepared []string) error {
	problem := "it still differs after it was mended several times; a trigger or another client may be changing it"
rounds:
	for range maxRounds {
		equal, err := s.mendRound(ctx, q, found.Table)
		if equal && prepared != nil {
			equal, err, prepared = false, s.awaitPrepared(ctx, found.Table, prepared), nil
		}
		_, broken := errors.AsType[brokenError](err)
		switch {
		case equal:
			return nil
		case errors.Is(err, tablediff.ErrRewritten):
		case broken, lostSession(err), passing(err), protocol.CodeOf(err) == protocol.ObjectNotInPrerequisiteState:
			return err
		case err != nil:
			problem = err.Error()
			break rounds
		}
	}
	found.Problem = problem
	s.record(found, nil)
	return nil
}

func (s *resync) mendRound(ctx context.Context, q *slots.Queue, name protocol.QualifiedName) (equal bool, _ error) {
	s.report("comparing %s", name)
	pos, err := s.level(ctx, q)
	q.Lift()
	if err != nil {
		return false, err
	}
	tables, err := s.tables(ctx, []protocol.QualifiedName{name})
	if err != nil {
		return false, err
	}
	t := tables[0]
	if t.Problem != "" {
		return false, protocol.Errorf(protocol.FeatureNotSupported, "%s", t.Problem)
	}
	found := admin.TableDiff{Table: name, LSN: pos}
	rows, all, err := s.examine(ctx, t, &found)
	if err != nil {
		return false, err
	}
	s.record(found, nil)
	if len(rows.Wrong) == 0 {
		return true, s.Rollback(ctx)
	}
	batches, err := s.KeepKeys(ctx, t)
	if err == nil {
		err = s.Both(ctx, "COMMIT")
	}
	for batch := 0; err == nil && batch < batches; batch++ {
		s.report("mending %s (%d of %d)", name, batch+1, batches)
		var some tablediff.Selection
		some, err = s.Batch(ctx, t, batch)
		if err == nil {
			err = s.mendAtBarrier(ctx, q, t, some)
		}
	}
	// A row of a later batch can have the unique value that one of this batch needs.
	if batches == 0 && err == nil || tablediff.Collides(err) {
		s.report("mending %s", name)
		err = s.mendAtBarrier(ctx, q, t, all)
	}
	if err != nil {
		return false, err
	}
	prepared, err := s.prepared(ctx)
	if err != nil {
		return false, err
	}
	return false, s.awaitPrepared(ctx, name, prepared[name])
}

// mendAtBarrier stops the stream, and makes a selection of a table's rows what the primary had there.
func (s *resync) mendAtBarrier(
	ctx context.Context, q *slots.Queue, t *tablediff.Table, where tablediff.Selection,
) error {
	defer q.Lift()
	if _, err := s.level(ctx, q); err != nil {
		return err
	}
	barrier := q.Barrier()
	err := s.stillAllowed()
	if err == nil {
		err = s.Both(ctx, lockPatience)
	}
	if err == nil {
		_, err = s.Lock(ctx, t)
	}
	var found tablediff.Found
	if err == nil {
		found, err = s.Diff(ctx, t, where)
	}
	if err == nil {
		err = s.Mend(ctx, t, found.Wrong)
	}
	if err == nil && (barrier == nil || q.Barrier() != barrier) {
		err = errForked
	}
	if err != nil {
		_ = s.Rollback(ctx) // The stream needs the locks. A session that is lost has none.
		return err
	}
	if err := s.Subscriber.Exec(ctx, "COMMIT"); err != nil {
		return err
	}
	s.record(s.written[t.Name], found.Wrong)
	return s.Primary.Rollback(ctx)
}
