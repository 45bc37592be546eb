package control

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

const (
	// maxNamed bounds the tables, and the rows, of one command.
	maxNamed = 10_000
	// perEntry is how many transactions share an entry of the audit log, so that a large skip does not push all
	// other entries out of that log.
	perEntry = 50
)

var errNoSuchSkip error = protocol.Errorf(protocol.UndefinedObject, "there is no such skip").
	WithHint("Run walrelay queue list --skipped.")

// target is a transaction, and what a request asks of it.
type target struct {
	head    queue.Head
	summary queue.Summary
	asked   feedback.Skip
}

func (s *Server) skip(ctx context.Context, c command[admin.SkipRequest]) (admin.Outcome, error) {
	return s.changeSkips(ctx, c, audit.Skip)
}

func (s *Server) unskip(ctx context.Context, c command[admin.SkipRequest]) (admin.Outcome, error) {
	return s.changeSkips(ctx, c, audit.Unskip)
}

func checkSkipRequest(request admin.SkipRequest) error {
	single := checkSelector(request.Selector, false) == nil
	switch {
	case request.Empty():
		return protocol.Errorf(protocol.InvalidParameterValue, "name a transaction by its ID, its commit LSN or a time")
	case len(request.Rows) > 0 && (!single || len(request.Tables) > 0):
		return protocol.Errorf(protocol.InvalidParameterValue,
			"rows are numbered within one transaction; name just that, and no table")
	case len(request.Rows) > maxNamed || len(request.Tables) > maxNamed:
		return protocol.Errorf(protocol.ConfigurationLimitExceeded,
			"one command names at most %d rows or tables", maxNamed)
	}
	return checkSelector(request.Selector, true)
}

func (s *Server) changeSkips(
	ctx context.Context, c command[admin.SkipRequest], action audit.Action,
) (outcome admin.Outcome, err error) {
	if err := checkSkipRequest(c.args); err != nil {
		return outcome, err
	}
	err = s.read(c.name, func(r *reading) error {
		unlock, err := s.skipping.Lock(ctx, c.name)
		if err != nil {
			return err
		}
		defer unlock()
		outcome, err = r.changeSkips(ctx, c.actor, c.args, action)
		return err
	})
	return outcome, err
}

// changeSkips skips or unskips what a request names. It has read all that it needs before it takes the gate's lock.
func (r *reading) changeSkips(
	ctx context.Context, actor audit.Actor, request admin.SkipRequest, action audit.Action,
) (admin.Outcome, error) {
	if err := r.needRows(len(request.Rows)+len(request.Tables) > 0, "a skip of tables or rows"); err != nil {
		return admin.Outcome{}, err
	}
	targets, err := r.targets(ctx, request, action)
	if err != nil {
		return admin.Outcome{}, err
	}
	r.settle(ctx, targets[0].head.Item)
	found, searchErr := r.findDependents(ctx, targets, action)
	if searchErr != nil && (!request.Force || ctx.Err() != nil) {
		return admin.Outcome{}, fmt.Errorf("could not read the queue for changes that build on skipped ones, "+
			"which only --force can do without: %w", searchErr)
	}
	return r.steer(ctx, actor, func(st steering) error {
		st.DryRun, st.outcome.DryRun = request.DryRun, request.DryRun
		if err := r.applySkips(st, targets, action); err != nil {
			return err
		}
		if searchErr != nil {
			st.warn("could not read the queue for changes that build on skipped ones: %v", searchErr)
		}
		return found.judge(st, action, request.Force)
	})
}

// targets reads the transactions that a request names. It returns at least one, in commit order.
func (r *reading) targets(
	ctx context.Context, request admin.SkipRequest, action audit.Action,
) (targets []target, err error) {
	rows, used := slices.Compact(slices.Sorted(slices.Values(request.Rows))), make([]bool, len(request.Tables))
	err = r.each(ctx, request.Selector, func(scanner *queue.Scanner, head queue.Head) (err error) {
		if action == audit.Unskip && request.Through != 0 && r.gate.Skip(head.Position).Empty() {
			return nil
		}
		if head.Phase.Ends() && request.Through != 0 {
			return nil
		}
		if head.Phase.Ends() {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"%s only ends a prepared transaction", audit.Item(head.XID, head.Position)).
				WithDetail("Without it the transaction would stay prepared on the consumer.").
				WithHint("Its changes are with its PREPARE, which can be skipped until it is sent.")
		}
		t := target{head: head}
		t.asked = feedback.Skip{Position: head.Position, XID: head.XID, Rows: rows, Numbering: head.Numbering}
		t.summary, err = scanner.Summarize(ctx, t.asked)
		if err != nil {
			return err
		}
		t.asked.Whole = len(rows)+len(request.Tables) == 0
		t.asked.Tables, err = pickTables(t.summary.All, request.Tables, used)
		if err != nil {
			return err
		}
		name, all := audit.Item(head.XID, head.Position), total(t.summary.All)
		switch {
		case all-total(t.summary.Left) != uint64(len(rows)):
			return protocol.Errorf(protocol.UndefinedObject, "%s lacks a row of those numbers", name).
				WithDetail("Its number of rows is %d.", all).WithHint("Run walrelay queue show.")
		case t.asked.Empty() && request.Through == 0:
			return protocol.Errorf(protocol.UndefinedObject,
				"%s does not change the table %s", name, request.Tables[0]).
				WithDetail("It has %s.", changesText(t.summary.All))
		case len(targets) >= gates.MaxSkips:
			return gates.TooManySkips()
		case !t.asked.Empty():
			targets = append(targets, t)
		}
		return nil
	})
	if i := slices.Index(used, false); i >= 0 && err == nil {
		err = protocol.Errorf(protocol.UndefinedObject,
			"none of those transactions changes the table %s", request.Tables[i])
	}
	if len(targets) == 0 {
		return nil, cmp.Or(err, errNoSuchSkip)
	}
	slices.SortFunc(targets, func(a, b target) int { return cmp.Compare(a.head.Position, b.head.Position) })
	return slices.CompactFunc(targets, func(a, b target) bool { return a.head.Position == b.head.Position }), err
}

// pickTables returns a transaction's tables that the patterns name. It sets used[i] if pattern i names any.
func pickTables(
	tally feedback.Tally, patterns []protocol.QualifiedName, used []bool,
) (tables map[protocol.RelationID]protocol.QualifiedName, err error) {
	for i, pattern := range patterns {
		asWritten := func(c feedback.Count) bool {
			return c.Table.Name == pattern.Name && (pattern.Schema == "" || c.Table.Schema == pattern.Schema)
		}
		exact := slices.ContainsFunc(tally, asWritten)
		var picked protocol.QualifiedName
		for _, c := range tally {
			if !pattern.Selects(c.Table) || exact && !asWritten(c) {
				continue
			}
			if picked.Name != "" && picked != c.Table {
				return nil, protocol.Errorf(protocol.InvalidParameterValue,
					"the table %s can be %s or %s; write the one that you mean", pattern, picked, c.Table)
			}
			if tables == nil {
				tables = map[protocol.RelationID]protocol.QualifiedName{}
			}
			picked, tables[c.Relation], used[i] = c.Table, c.Table, true
		}
	}
	return tables, nil
}

func total(tally feedback.Tally) (rows uint64) {
	for _, c := range tally {
		rows += c.Rows
	}
	return rows
}

// applySkips puts the targets' new skips into the gate's draft. It runs under the gate's lock, and does no I/O.
func (r *reading) applySkips(st steering, targets []target, action audit.Action) error {
	var texts []string
	for _, t := range targets {
		before := st.Skip(t.head.Position)
		if action == audit.Unskip && before.Whole && !t.asked.Whole {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"%s is skipped whole", audit.Item(t.head.XID, t.head.Position)).
				WithHint("Unskip all of it, and then skip the part that is to stay out.")
		}
		after := t.edit(before, action)
		if after.Equal(before) && after.Numbering == before.Numbering || after.Empty() && before.Empty() {
			continue
		}
		// The targets are in commit order, so if the first is within the gate's reach, all are.
		if len(texts) == 0 {
			if err := r.checkAhead(st, t.head.Item, string(action)); err != nil {
				return err
			}
		}
		st.SetSkip(after)
		texts = append(texts, t.text())
		t.summary.Left = nil // That tally was counted under another skip.
		st.outcome.Transactions = append(st.outcome.Transactions, r.transaction(t.head, t.summary, after))
	}
	verb := map[audit.Action]string{audit.Skip: "skipped ", audit.Unskip: "unskipped "}[action]
	if st.DryRun {
		verb = "would " + string(action) + " "
	}
	for chunk := range slices.Chunk(texts, perEntry) {
		st.Record(action, "%s", verb+strings.Join(chunk, "; "))
	}
	for _, text := range texts {
		st.outcome.Done = append(st.outcome.Done, verb+text)
	}
	switch {
	case len(texts) > 0:
	case action == audit.Skip:
		st.warn("that was skipped already")
	default:
		return errNoSuchSkip
	}
	return nil
}

// edit returns the transaction's skip after the request.
func (t target) edit(before feedback.Skip, action audit.Action) feedback.Skip {
	if action == audit.Unskip {
		return before.Without(t.asked)
	}
	return before.With(t.asked)
}

// text says what was asked of the transaction.
func (t target) text() string {
	name := audit.Item(t.head.XID, t.head.Position)
	switch {
	case t.asked.Whole:
		return fmt.Sprintf("%s (%s)", name,
			admin.Transaction{Plugin: string(t.head.Plugin), Changes: describeTally(t.summary.All)}.Brief())
	case len(t.asked.Rows) > 0:
		numbers := strings.ReplaceAll(strings.Trim(fmt.Sprint(t.asked.Rows), "[]"), " ", ", ")
		return fmt.Sprintf("row %s of %s", numbers, name)
	}
	picked := slices.DeleteFunc(slices.Clone(t.summary.All), func(c feedback.Count) bool {
		return !t.asked.Covers(0, c.Relation)
	})
	return fmt.Sprintf("%s of %s", changesText(picked), name)
}

func changesText(tally feedback.Tally) string {
	return admin.Transaction{Changes: describeTally(tally)}.Brief()
}
