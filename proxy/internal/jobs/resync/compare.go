package resync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
)

// maxRounds is how often a table is taken up again, with new snapshots, before that is a problem.
const maxRounds = 5

// Compare finds out whether a slot's subscriber equals the primary.
func (r *Runner) Compare(
	ctx context.Context, name protocol.SlotName, request admin.CompareRequest, progress Progress,
) (admin.Comparison, error) {
	release, err := r.claim(name)
	if err != nil {
		return admin.Comparison{}, err
	}
	defer release()
	j := &job{Runner: r, slot: name, progress: progress}
	defer j.close()
	if err := j.open(ctx, request); err != nil {
		return admin.Comparison{}, err
	}
	compare := j.compareRunning
	if info := r.Slots.Describe(name); info.Logical != nil && (info.HeldFor() != "" || info.Unproven()) {
		compare = j.compareHeld
	}
	tables, err := compare(ctx)
	unequal := func(t admin.TableDiff) bool { return t.Wrong() > 0 || t.Problem != "" }
	return admin.Comparison{
		Slot: name, Subscription: j.sub.Name, Tables: tables, Equal: !slices.ContainsFunc(tables, unequal),
	}, err
}

// results are by table.
type results map[protocol.QualifiedName]admin.TableDiff

func (r results) sorted() []admin.TableDiff {
	return append([]admin.TableDiff{}, slices.SortedFunc(maps.Values(r), func(a, b admin.TableDiff) int {
		return slices.Compare([]string{a.Table.Schema, a.Table.Name}, []string{b.Table.Schema, b.Table.Name})
	})...)
}

// compareHeld compares a subscriber whose recovered slot sends it nothing with the primary's present.
func (j *job) compareHeld(ctx context.Context) ([]admin.TableDiff, error) {
	j.report("the slot has not gone on since a recovery, so what the primary has written since counts too")
	record := j.Slots.Record(j.slot)
	if record.Logical == nil {
		return nil, slots.Missing(j.slot)
	}
	if err := j.openPrimary(ctx, record.Logical.Database); err != nil {
		return nil, err
	}
	if err := j.Both(ctx, beginSnapshot); err != nil {
		return nil, err
	}
	found := results{}
	if _, err := j.compareAt(ctx, 0, nil, found); err != nil {
		return nil, err
	}
	return found.sorted(), j.Rollback(ctx)
}

// compareRunning compares the tables of a running subscription.
func (j *job) compareRunning(ctx context.Context) ([]admin.TableDiff, error) {
	q, err := j.running(ctx)
	if err != nil {
		return nil, err
	}
	return j.compare(ctx, q)
}

// compare does that with the queue of its slot.
func (j *job) compare(ctx context.Context, q *slots.Queue) (_ []admin.TableDiff, err error) {
	// left are the tables that need another look, or nil before the first.
	var left []protocol.QualifiedName
	found, more := results{}, true
	if q.DelayInForce() > 0 {
		if left, err = j.compareDigests(ctx, q, found); err != nil {
			return nil, err
		}
		more = len(left) > 0
		if more {
			j.report("%d tables need a closer look, which takes the delay again, with a snapshot on the primary", len(left))
		}
	}
	for round := 0; more && round < maxRounds; round++ {
		pos, err := j.level(ctx, q)
		q.Lift()
		if err == nil {
			left, err = j.compareAt(ctx, pos, left, found)
		}
		if err != nil {
			return nil, err
		}
		more = len(left) > 0
	}
	return found.sorted(), j.Rollback(ctx)
}

// compareAt compares tables within the sessions' snapshots, and returns those for which a snapshot was too old. It
// takes those of the job's tables that are left, or that have no result yet. One that was dropped loses its result.
func (j *job) compareAt(
	ctx context.Context, pos protocol.LSN, left []protocol.QualifiedName, found results,
) (again []protocol.QualifiedName, _ error) {
	tables, err := j.tables(ctx, j.named)
	if err != nil {
		return nil, err
	}
	for _, name := range left {
		delete(found, name)
	}
	tables = slices.DeleteFunc(tables, func(t *tablediff.Table) bool { return found[t.Name].Table == t.Name })
	for i, t := range tables {
		result := admin.TableDiff{Table: t.Name, LSN: pos, Problem: t.Problem}
		if t.Problem == "" {
			j.report("comparing %s (%d of %d)", t.Name, i+1, len(tables))
			err := j.apart(ctx, func() error {
				_, _, err := j.examine(ctx, t, &result)
				return err
			})
			if lostSession(err) {
				return nil, err
			}
			if err != nil {
				result.Problem = err.Error()
			}
			if errors.Is(err, tablediff.ErrRewritten) {
				again = append(again, t.Name)
			}
		}
		found[t.Name] = result
	}
	return again, nil
}

// examine finds a table's wrong rows within the sessions' transactions, and describes them in result. It also returns a
// selection that has them all.
func (j *job) examine(
	ctx context.Context, t *tablediff.Table, result *admin.TableDiff,
) (found tablediff.Found, where tablediff.Selection, err error) {
	result.Rows, where, err = j.Survey(ctx, t)
	if err != nil || where == "" {
		return found, where, err
	}
	found, err = j.Diff(ctx, t, where)
	if err != nil {
		return found, where, err
	}
	count(result, found.Wrong)
	for _, kind := range slices.Sorted(maps.Keys(found.Expected)) {
		result.Notes = append(result.Notes,
			fmt.Sprintf("%d %s rows do not count, since %s", found.Expected[kind], kind,
				cmp.Or(t.Expected(kind), "their row filter is for other operations")))
	}
	if len(found.Wrong) > 0 {
		result.Key = t.Key()
		result.Samples, err = j.Samples(ctx, t)
	}
	return found, where, err
}

func count(result *admin.TableDiff, wrong tablediff.Counts) {
	result.Missing += wrong[feedback.Missing]
	result.Extra += wrong[feedback.Extra]
	result.Differing += wrong[feedback.Differing]
}

// compareDigests is the first round for a delayed slot. It hashes the primary now, and the subscriber when that gets
// there, so that no snapshot holds VACUUM back meanwhile. It returns the tables that need a closer look.
func (j *job) compareDigests(
	ctx context.Context, q *slots.Queue, found results,
) (again []protocol.QualifiedName, _ error) {
	barrier, err := j.barPrimary(ctx, q)
	defer q.Lift()
	if err != nil {
		return nil, err
	}
	if err := j.Subscriber.Exec(ctx, "BEGIN"); err != nil {
		return nil, err
	}
	tables, err := j.tables(ctx, j.named)
	if err != nil {
		return nil, err
	}
	// The stream gets to the barrier after the delay, and is not to wait there for the hashing.
	due := time.Now().Add(q.DelayInForce())
	inTime := func(ctx context.Context, t *tablediff.Table) (tablediff.Digest, error) {
		left := min(max(time.Until(due).Milliseconds(), 1), math.MaxInt32)
		if err := j.Primary.Exec(ctx, "SET LOCAL statement_timeout = %d", left); err != nil {
			return tablediff.Digest{}, err
		}
		return j.SourceDigest(ctx, t)
	}
	ours, err := j.digests(ctx, tables, "primary", inTime)
	if err == nil {
		err = j.Primary.Rollback(ctx)
	}
	if err == nil {
		err = j.meetSubscriber(ctx, q, barrier)
	}
	q.Lift()
	if err == nil {
		err = j.Primary.Exec(ctx, "BEGIN")
	}
	if err != nil {
		return nil, err
	}
	theirs, err := j.digests(ctx, tables, "subscriber", j.TargetDigest)
	for _, t := range tables {
		digest, known := ours[t]
		found[t.Name] = admin.TableDiff{Table: t.Name, LSN: barrier.Position, Rows: digest.Rows, Problem: t.Problem}
		if other, has := theirs[t]; t.Problem == "" && (!known || !has || other != digest) {
			again = append(again, t.Name)
		}
	}
	return again, err
}

// digests returns those of the tables that one server can give.
func (j *job) digests(
	ctx context.Context, tables []*tablediff.Table, side string,
	digest func(context.Context, *tablediff.Table) (tablediff.Digest, error),
) (map[*tablediff.Table]tablediff.Digest, error) {
	digests := map[*tablediff.Table]tablediff.Digest{}
	for i, t := range tables {
		if t.Problem != "" {
			continue
		}
		j.report("hashing %s on the %s (%d of %d)", t.Name, side, i+1, len(tables))
		err := j.apart(ctx, func() error {
			one, err := digest(ctx, t)
			if err == nil {
				digests[t] = one
			}
			return err
		})
		if lostSession(err) {
			return nil, err
		}
	}
	return digests, nil
}
