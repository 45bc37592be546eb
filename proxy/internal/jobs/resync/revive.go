package resync

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// idlePatience is how long a slot may stay in use once its subscription's worker has ended.
const idlePatience = 10 * time.Second

// revive does what CREATE SUBSCRIPTION does, but writes only the differences: it makes a slot on the upstream, and
// brings the tables to that slot's snapshot. The slot is temporary until they all are, so no stream can begin too
// early.
func (s *resync) revive(ctx context.Context, old slots.Info) error {
	database, err := s.probe(ctx)
	err = hintSuperuser(err)
	if err == nil && old.Logical != nil && old.Logical.Database != database {
		err = s.notItsSubscriber(fmt.Sprintf("That subscription is for the database %q, and the slot is not.", database))
	}
	if err == nil {
		err = s.openPrimary(ctx, database)
	}
	if err != nil {
		return err
	}
	s.reached = true
	if s.request.DryRun {
		return s.preview(ctx)
	}
	if err := s.becomeWriter(ctx); err != nil {
		return err
	}
	defer s.dropOrigin(ctx)
	conn, err := s.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return err
	}
	defer conn.Close()
	seed := temporaryName()
	err = s.snapshot(ctx, conn, seed)
	if err == nil {
		err = s.halt(ctx, conn)
	}
	var tables []*tablediff.Table
	if err == nil { // A table's copy may have ended until the workers did.
		tables, err = s.mendable(ctx)
	}
	if err == nil {
		err = s.mendAll(ctx, tables)
	}
	if err == nil {
		err = s.advanceSequences(ctx)
	}
	if err != nil {
		return err
	}
	return s.restart(ctx, conn, seed)
}

// preview compares the subscriber as it stands with the primary's present.
func (s *resync) preview(ctx context.Context) error {
	if err := s.Both(ctx, beginSnapshot); err != nil {
		return err
	}
	clear(s.written) // It may have those of an earlier attempt.
	if _, err := s.compareAt(ctx, 0, nil, s.written); err != nil {
		return err
	}
	return s.advanceSequences(ctx)
}

// snapshot makes the temporary slot, and has the primary's session take its snapshot. It fails if a table could not be
// mended, while nothing has been changed yet.
func (s *resync) snapshot(ctx context.Context, conn *cluster.Conn, seed protocol.SlotName) error {
	s.report("creating a slot on the primary, which waits for the transactions that are running there")
	begin, snapshot, err := conn.CreateSlotWithSnapshot(ctx, seed)
	if err != nil {
		return err
	}
	s.result.LSN = begin
	err = s.importSnapshot(ctx, snapshot)
	if err == nil {
		err = s.Primary.Exec(ctx, "SAVEPOINT apart")
	}
	if err != nil {
		return err
	}
	identity, err := conn.Identify()
	if err == nil {
		err = s.Present.AwaitGuard(ctx, identity.Timeline, begin)
	}
	if err == nil {
		_, err = s.mendable(ctx)
	}
	if err != nil {
		return err
	}
	return errors.Join(s.stillAllowed(), s.sameTimeline())
}

// mendable returns the tables as of the snapshot, or says which of them cannot be brought there.
func (s *resync) mendable(ctx context.Context) ([]*tablediff.Table, error) {
	// The subscription would drop such a table's changes up to the end of its copy.
	ahead, err := s.Subscriber.Value(ctx, `SELECT srrelid::regclass FROM pg_subscription_rel
		WHERE srsubid = %d AND srsubstate = 's' AND srsublsn > '%s'`, s.sub.OID, s.result.LSN)
	if ahead != "" {
		err = protocol.Errorf(protocol.ObjectInUse, "the initial copy of %s has ended past the new slot", ahead).
			WithHint("If the primary was restored, take the table out of the subscription for the resync.")
	}
	if err != nil {
		return nil, err
	}
	tables, err := s.Tables(ctx, s.sub, nil, true)
	if i := slices.IndexFunc(tables, func(t *tablediff.Table) bool { return t.Problem != "" && !t.Unsubscribed }); i >= 0 {
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot resync %s: %s", tables[i].Name, tables[i].Problem)
	}
	return tables, err
}

// halt disables the subscription, and invalidates its slot. It refuses if another consumer has that.
func (s *resync) halt(ctx context.Context, conn *cluster.Conn) error {
	s.report("stopping the subscription")
	err := s.Subscriber.Exec(ctx, "ALTER SUBSCRIPTION %s DISABLE", protocol.QuoteIdentifier(s.sub.Name))
	if err != nil {
		return err
	}
	err = until(ctx, func() (bool, error) { // A worker that waits for a lock does not notice that it is disabled.
		rows, err := s.Subscriber.Rows(ctx,
			"SELECT pg_terminate_backend(pid) FROM pg_stat_subscription WHERE subid = %d AND pid IS NOT NULL", s.sub.OID)
		return len(rows) == 0, err
	})
	if err == nil {
		err = s.invalidate(ctx, conn)
	}
	if err != nil && s.sub.Enabled && !s.Slots.Record(s.slot).Resyncing {
		undoing, cancel := context.WithTimeout(context.WithoutCancel(ctx), idlePatience)
		defer cancel()
		return errors.Join(err, s.enable(undoing))
	}
	if err != nil {
		return err
	}
	// The snapshot has the outcome of each transaction that the old stream has prepared.
	prepared, err := s.Subscriber.Rows(ctx,
		`SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND gid ~ '^pg_gid_%d_\d+$'`, s.sub.OID)
	for _, row := range prepared {
		if err := s.Subscriber.Exec(ctx, "ROLLBACK PREPARED %s", protocol.QuoteText(row[0])); err != nil {
			return err
		}
	}
	return err
}

func (s *resync) invalidate(ctx context.Context, conn *cluster.Conn) error {
	stopped := time.Now()
	err := until(ctx, func() (bool, error) {
		namesake, err := conn.InspectLogicalSlot(s.slot)
		used := s.Slots.Describe(s.slot).User != nil || namesake.Active
		if used && time.Since(stopped) > idlePatience {
			return false, s.notItsSubscriber("The slot has another consumer, such as a clone of that server.")
		}
		return !used, err
	})
	if err != nil {
		return err
	}
	unlock, err := s.Slots.Lock(ctx, s.slot)
	if err != nil {
		return err
	}
	defer unlock()
	namesake, err := conn.InspectLogicalSlot(s.slot)
	if namesake.Exists {
		err = conn.DropSlot(s.slot)
	}
	if err == nil {
		err = slots.NewRevivals(s.Slots).Begin(ctx, s.slot, s.database, s.beginning())
	}
	s.begun = s.begun || err == nil
	return err
}

// mendAll brings each table to the primary's snapshot, in a transaction of its own. A table that the last attempt came
// to too late goes first.
func (s *resync) mendAll(ctx context.Context, tables []*tablediff.Table) error {
	slices.SortStableFunc(tables, func(a, b *tablediff.Table) int {
		return slices.Index(s.rewritten, b.Name) - slices.Index(s.rewritten, a.Name)
	})
	for i, t := range tables {
		found := admin.TableDiff{Table: t.Name, LSN: s.result.LSN, Problem: t.Problem}
		if t.Problem != "" {
			s.record(found, nil)
			continue
		}
		s.report("mending %s (%d of %d)", t.Name, i+1, len(tables))
		err := s.Subscriber.Exec(ctx, beginSnapshot)
		var rows tablediff.Found
		if err == nil {
			rows, _, err = s.examine(ctx, t, &found)
		}
		if err == nil {
			err = s.Mend(ctx, t, rows.Wrong)
		}
		if err == nil {
			err = s.Subscriber.Exec(ctx, "COMMIT")
		}
		if err == nil {
			err = s.Primary.Exec(ctx, "ROLLBACK TO apart")
		}
		if errors.Is(err, tablediff.ErrRewritten) {
			s.rewritten = append(s.rewritten, t.Name)
		}
		if err != nil {
			return fmt.Errorf("cannot resync %s: %w", t.Name, err)
		}
		if kept := rows.Expected[feedback.Extra]; kept > 0 && t.Delete {
			found.Problem = fmt.Sprintf("%d extra rows were kept, since %s; the backlog that was given up may have "+
				"deleted some of them", kept, t.Expected(feedback.Extra))
		}
		s.record(found, rows.Wrong)
	}
	return nil
}

// restart gives the subscription the new slot and its position, and enables it.
func (s *resync) restart(ctx context.Context, conn *cluster.Conn, seed protocol.SlotName) error {
	if err := s.sameTimeline(); err != nil {
		return err
	}
	s.report("starting the subscription at %s", s.result.LSN)
	// The commit has the new position flushed.
	err := s.Subscriber.Exec(ctx, `SELECT pg_replication_origin_advance('pg_%[1]d', '%[2]s'), pg_current_xact_id()`,
		s.sub.OID, s.result.LSN)
	if err != nil {
		return err
	}
	revivals := slots.NewRevivals(s.Slots)
	unlock, err := s.Slots.Lock(ctx, s.slot)
	if err != nil {
		return err
	}
	err = revivals.Expect(ctx, s.slot, s.result.LSN)
	if err == nil {
		err = conn.CopyLogicalSlot(seed, s.slot)
	}
	if err == nil && s.sub.Failover {
		err = conn.SetFailover(s.slot, true)
	}
	var twoPhaseAt protocol.LSN
	if err == nil {
		twoPhaseAt, err = s.keepTwoPhase(ctx, conn)
	}
	if err == nil {
		err = conn.DropSlot(seed)
	}
	if err == nil {
		err = revivals.Renew(ctx, s.slot, s.result.LSN, twoPhaseAt)
	}
	unlock()
	if err == nil {
		err = s.enable(ctx)
	}
	if err != nil {
		return err
	}
	return revivals.End(ctx, s.slot, s.entry("ended the resync at %s, which %s", s.result.LSN, s.summary()))
}

// keepTwoPhase makes the new slot two-phase if the old one was, since a subscription asks for that only once. It
// returns since when the slot is so, or zero. A relay cannot be told to.
func (s *resync) keepTwoPhase(ctx context.Context, conn *cluster.Conn) (protocol.LSN, error) {
	state, err := s.Subscriber.Value(ctx, // PostgreSQL 14 has no such column.
		"SELECT to_jsonb(s) ->> 'subtwophasestate' FROM pg_subscription s WHERE oid = %d", s.sub.OID)
	if state != "e" || conn.Relay() {
		return 0, err
	}
	return s.result.LSN, conn.BeginTwoPhase(ctx, s.slot)
}

func (s *resync) enable(ctx context.Context) error {
	return s.Subscriber.Exec(ctx, "ALTER SUBSCRIPTION %s ENABLE", protocol.QuoteIdentifier(s.sub.Name))
}
