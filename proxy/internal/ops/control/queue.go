package control

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

func (s *Server) listQueue(ctx context.Context, c command[admin.Filter], emit func(admin.Transaction) error) error {
	filter := c.args
	match := feedback.Match{Op: filter.Op, Table: filter.Table, MinRows: filter.MinRows}
	return s.read(c.name, func(r *reading) error {
		if err := r.needRows(match != feedback.Match{}, "a filter by table, operation or rows"); err != nil {
			return err
		}
		after := min(filter.After, r.End) + 1
		fits := func(h queue.Head) bool {
			return h.Position >= after && !h.Committed.Before(filter.Since) &&
				(filter.Until.IsZero() || h.Committed.Before(filter.Until)) &&
				(!filter.Skipped || !r.gate.Skip(h.Position).Empty())
		}
		from := r.applied
		if filter.Applied {
			from = max(r.Start, min(after, r.applied))
		}
		scanner, forecast := r.scan(from, r.End), r.forecast()
		for listed := uint64(0); filter.Limit == 0 || listed < filter.Limit; {
			head, found, err := forecast.find(ctx, scanner, fits)
			if !found {
				return err
			}
			skip := r.skipOf(head)
			summary, err := forecast.summarize(ctx, scanner, head, skip)
			// A step of a prepared transaction is sent even if it has no changes.
			unfiltered := head.Phase != "" && match == feedback.Match{}
			matches := match.Matches(summary.All) || match.Matches(summary.Reshaped)
			if err == nil && (head.Plugin.Opaque() || unfiltered || matches) {
				listed++
				err = emit(r.transaction(head, summary, skip))
			}
			if err != nil && !errors.Is(err, queue.ErrMoved) {
				return err
			}
		}
		return nil
	})
}

// transaction describes an item, whose summary was counted under the given skip.
func (r *reading) transaction(head queue.Head, summary queue.Summary, skip feedback.Skip) admin.Transaction {
	state, policy := r.gate.State(), r.gate.Policy()
	t := admin.Transaction{
		XID: head.XID, CommitLSN: head.Position, EndLSN: head.End, CommitTime: head.Committed,
		ReleaseTime: state.Release(policy, head.Item), Origin: head.Origin, State: string(feedback.Waiting),
		Tables: []protocol.QualifiedName{}, Changes: describeTally(summary.All), Rows: total(summary.All),
		Skip: describeSkip(skip), Stop: state.Stop.Position == head.Position, Plugin: string(head.Plugin),
		TwoPhase: string(head.Phase), GID: head.GID,
	}
	seen := map[protocol.QualifiedName]bool{{}: true}
	for _, c := range summary.All {
		if !seen[c.Table] {
			seen[c.Table], t.Tables = true, append(t.Tables, c.Table)
		}
	}
	for _, c := range summary.Reshaped {
		t.SchemaChanges = append(t.SchemaChanges, c.Table)
	}
	switch r.delivery.Standing(head.Item, r.Reported) {
	case feedback.Applied:
		t.State = string(feedback.Applied)
		return t
	case feedback.InFlight, feedback.SentBefore:
		t.State = string(feedback.SentBefore)
	case feedback.Waiting:
	}
	// If no skip applies because the stored skip is stale, the gate is going to hold the slot for that.
	judged := skip
	judged.Numbering = head.Numbering
	if stored := r.gate.Skip(head.Position); skip.Empty() && stored.Stale(head.Numbering) {
		judged = stored
	}
	if hold := state.HoldFor(policy, head.Item, judged, summary.Left); hold.Set() {
		t.Hold = gates.HoldCause(hold)
	}
	return t
}

// skipOf returns the stored skip that applies to an item.
func (r *reading) skipOf(head queue.Head) feedback.Skip {
	return applicable(r.gate.Skip(head.Position), head)
}

// applicable returns an item's skip, or an empty skip if it is stale.
func applicable(skip feedback.Skip, head queue.Head) feedback.Skip {
	if skip.Stale(head.Numbering) {
		return feedback.Skip{}
	}
	return skip
}

func describeTally(tally feedback.Tally) []admin.Count {
	counts := make([]admin.Count, len(tally))
	for i, c := range tally {
		counts[i] = admin.Count{Table: c.Table, Op: c.Op, Rows: c.Rows}
	}
	return counts
}

func describeSkip(skip feedback.Skip) *admin.Skip {
	if skip.Empty() {
		return nil
	}
	tables := slices.SortedFunc(maps.Values(skip.Tables), func(a, b protocol.QualifiedName) int {
		return strings.Compare(a.String(), b.String())
	})
	return &admin.Skip{Whole: skip.Whole, Tables: tables, Rows: skip.Rows}
}

// describeAt reads and describes the item that a scanner stands at.
func (r *reading) describeAt(ctx context.Context, scanner *queue.Scanner, head queue.Head) (admin.Transaction, error) {
	skip := r.skipOf(head)
	summary, err := scanner.Summarize(ctx, skip)
	return r.transaction(head, summary, skip), err
}

func (s *Server) find(ctx context.Context, c command[admin.Selector]) (found admin.Found, err error) {
	if err := checkSelector(c.args, false); err != nil {
		return found, err
	}
	err = s.read(c.name, func(r *reading) error {
		if err := r.needRows(true, "showing a transaction"); err != nil {
			return err
		}
		return r.each(ctx, c.args, func(scanner *queue.Scanner, head queue.Head) (err error) {
			found.Settings = scanner.Source().Has.Settings
			found.Transaction, err = r.describeAt(ctx, scanner, head)
			return err
		})
	})
	return found, err
}

var errPageFull = errors.New("the page is full")

func (s *Server) rows(ctx context.Context, c command[admin.RowsRequest], emit func(admin.Row) error) error {
	page, shown := c.args, uint64(0)
	fits := func(change queue.TableChange) bool {
		return change.Row > page.After && (page.Op == "" || page.Op == change.Op) &&
			(page.Table.Name == "" || page.Table.Selects(change.Table))
	}
	err := s.read(c.name, func(r *reading) error {
		return r.byLSN(ctx, page.CommitLSN, func(scanner *queue.Scanner, head queue.Head) error {
			return scanner.Rows(ctx, r.skipOf(head), fits, func(row admin.Row) error {
				if err := emit(row); err != nil {
					return err
				}
				shown++
				if shown == page.Limit {
					return errPageFull
				}
				return nil
			})
		})
	})
	if errors.Is(err, errPageFull) {
		return nil
	}
	return err
}
