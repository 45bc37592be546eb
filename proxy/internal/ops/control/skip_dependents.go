package control

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

const (
	// maxFollowedRows is how many rows one command follows by their keys. They take up to 60 MB.
	maxFollowedRows = 1_000_000
	// maxDependents is how many transactions a command lists, and namedDependents how many a message names.
	maxDependents, namedDependents = 1000, 10
)

// dependents are the queued transactions that would build on a skipped change.
type dependents struct {
	transactions []admin.Transaction
	// more says that there are more than maxDependents such transactions.
	more bool
	// coarse says that the rows past maxFollowedRows were not told apart by their keys.
	coarse bool
	// unseen, unless it is empty, says which part of the queue could not be searched.
	unseen string
}

// searching lets one search for dependents run at a time, since each may need much memory.
var searching sync.Mutex

// findDependents returns the transactions that would build on skipped changes once the targets' skips are changed.
func (r *reading) findDependents(
	ctx context.Context, targets []target, action audit.Action,
) (found dependents, err error) {
	first := targets[0].head.Position
	r.items.AwaitPresent(ctx, 0)
	searching.Lock()
	defer searching.Unlock()
	if err := r.refresh(); err != nil {
		return found, err
	}
	if r.Parked {
		found.unseen = r.unseen()
	}
	if r.gate.SkipsFrom(r.applied) > r.gate.SkipsFrom(first) {
		first = r.applied
	}
	edited := make(map[protocol.LSN]feedback.Skip, len(targets))
	for _, t := range targets {
		edited[t.head.Position] = t.edit(r.skipOf(t.head), action)
	}
	search, keys := &feedback.Dependents{MaxRows: maxFollowedRows}, &keyDigester{}
	afterSkip := false
	for scanner := r.scan(first, r.End); search.Count() <= maxDependents; {
		head, more, err := scanner.Next(ctx)
		if err != nil {
			return found, err
		}
		if !more {
			break
		}
		before := r.skipOf(head)
		after, isTarget := edited[head.Position]
		if !isTarget {
			after = before
		}
		if head.Plugin.Opaque() { // Any transaction that is sent may build on any that is skipped before it.
			if afterSkip && !after.Whole && (isTarget || action == audit.Skip && head.Position > targets[0].head.Position) {
				return found, scanner.Source().NeedRows("that")
			}
			afterSkip = afterSkip || after.Whole
			continue
		}
		if err := addChanges(ctx, search, keys, scanner, head, before, after); err != nil {
			return found, err
		}
	}
	positions := search.Found()
	found.more, found.coarse = len(positions) > maxDependents, search.Overflowed
	for _, pos := range positions[:min(len(positions), maxDependents)] {
		err := r.byLSN(ctx, pos, func(scanner *queue.Scanner, head queue.Head) error {
			transaction, err := r.describeAt(ctx, scanner, head)
			found.transactions = append(found.transactions, transaction)
			return err
		})
		if err != nil {
			return found, err
		}
	}
	return found, nil
}

// addChanges adds to a search the changes of the item that the scanner stands at. The command changes that item's
// skip from before to after.
func addChanges(
	ctx context.Context, search *feedback.Dependents, keys *keyDigester, scanner *queue.Scanner, head queue.Head,
	before, after feedback.Skip,
) error {
	var change feedback.QueuedChange
	matters := func(c queue.TableChange) bool {
		change = feedback.QueuedChange{
			Position: head.Position, Op: c.Op, Relation: c.Relation, Table: c.Table, Skipped: c.Skipped,
		}
		change.Edited = change.Skipped != before.Covers(c.Row, c.Relation)
		return change.Skipped || change.Edited || search.Follows(change.Relation, change.Table)
	}
	feed := scanner.Source().Has
	format := fmt.Sprint(feed.Binary, feed.Settings)
	return scanner.Rows(ctx, after, matters, func(row admin.Row) error {
		keys.describe(&change, row, format)
		search.Add(change)
		return nil
	})
}

// judge refuses an edit that has dependents, unless it is forced or a dry run, in which case it warns of them.
func (d dependents) judge(st steering, action audit.Action, force bool) error {
	if len(d.transactions) == 0 {
		return d.judgeUnseen(st, action, force)
	}
	st.outcome.Dependents = d.transactions
	var names []string
	for _, t := range d.transactions[:min(len(d.transactions), namedDependents)] {
		names = append(names, audit.Item(t.XID, t.CommitLSN))
	}
	list := strings.Join(names, ", ")
	if others := len(d.transactions) - len(names); d.more {
		list += fmt.Sprintf(", and over %d others", others)
	} else if others > 0 {
		list += fmt.Sprintf(", and %d more", others)
	}
	if d.coarse {
		list += fmt.Sprintf(" (past %d skipped rows, every later change to their table counts)", maxFollowedRows)
	}
	switch {
	case st.DryRun && !force:
		st.warn("without --force this is refused, since queued changes would build on skipped ones: %s", list)
	case force:
		st.Record(action, "forced, although queued changes build on skipped ones: %s", list)
		st.warn("queued changes build on skipped ones, so the consumer may fail or keep wrong rows: %s", list)
	default:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot %s that: queued changes would build on skipped ones", action).
			WithDetail("They are in %s. The consumer would fail on them, miss their rows, "+
				"or get the skipped values with them.", list).
			WithHint("Skip those too, or add --force and mend the consumer's rows yourself. --dry-run lists them.")
	}
	return nil
}

// judgeUnseen is judge for an edit that has no known dependents. A skip may still have some that are not spooled.
func (d dependents) judgeUnseen(st steering, action audit.Action, force bool) error {
	switch {
	case d.unseen == "", action != audit.Skip:
	case st.DryRun && !force:
		st.warn("without --force this is refused, since later changes cannot be checked. %s", d.unseen)
	case force:
		st.Record(action, "forced, although later changes could not be checked")
		st.warn("later changes may build on skipped ones. %s", d.unseen)
	default:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot skip that: the relay cannot tell whether later changes build on it").WithDetail("%s", d.unseen).
			WithHint("Raise the limit that parks the slot. Or add --force, and compare the consumer's rows afterwards.")
	}
	return nil
}
