package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// clockSkew is how far the upstream's clock may be ahead of the relay's, for a search by time among applied items.
const clockSkew = time.Minute

// visitor gets a selected item's header, and a scanner that stands at that item.
type visitor func(*queue.Scanner, queue.Head) error

// keepHead returns a visitor that only stores the item's header.
func keepHead(kept *queue.Head) visitor {
	return func(_ *queue.Scanner, head queue.Head) error {
		*kept = head
		return nil
	}
}

func anyHead(queue.Head) bool { return true }

// notFoundError says that a selector names something that the spool does not have.
type notFoundError struct {
	cause *protocol.Error
	// running says that the selector names a transaction that has not ended yet.
	running bool
}

func (e notFoundError) Error() string { return e.cause.Error() }
func (e notFoundError) Unwrap() error { return e.cause }

func checkSelector(s admin.Selector, many bool) error {
	n := len(s.XIDs) + len(s.LSNs)
	if !s.Time.IsZero() {
		n++
	}
	switch {
	case slices.Contains(s.XIDs, 0), slices.Contains(s.LSNs, 0), slices.Contains(s.LSNs, protocol.MaxLSN):
		return protocol.Errorf(protocol.InvalidParameterValue, "no transaction has the ID 0, or the first or last LSN")
	case n > gates.MaxSkips:
		return gates.TooManySkips()
	case !many && (n > 1 || s.Through != 0):
		return protocol.Errorf(protocol.InvalidParameterValue, "this command takes one transaction")
	case s.Through != 0 && n != 1:
		return protocol.Errorf(protocol.InvalidParameterValue, "a stretch of transactions begins with just one")
	}
	return nil
}

// each visits the items that a selector names, in no certain order. It fails if one of them does not exist.
func (r *reading) each(ctx context.Context, s admin.Selector, visit visitor) error {
	if s.Through == 0 {
		return r.named(ctx, s, visit)
	}
	var first queue.Head
	if err := r.named(ctx, s, keepHead(&first)); err != nil {
		return err
	}
	if s.Through < first.Position || s.Through >= r.End {
		return protocol.Errorf(protocol.InvalidParameterValue,
			"the stretch must end at a commit LSN from %s to the queue's end, %s", first.Position, r.End-1)
	}
	for scanner := r.scan(first.Position, s.Through+1); ; {
		head, found, err := scanner.Next(ctx)
		if !found {
			return err
		}
		if err := visit(scanner, head); err != nil {
			return err
		}
	}
}

// named visits the items that a selector names by time, LSN or ID. An empty selector names the queue's first item.
func (r *reading) named(ctx context.Context, s admin.Selector, visit visitor) error {
	if s.Empty() {
		return r.first(ctx, r.applied, anyHead, visit, "the queue is empty")
	}
	if !s.Time.IsZero() {
		committedSince := func(h queue.Head) bool { return !h.Committed.Before(s.Time) }
		err := r.first(ctx, r.searchStart(s.Time), committedSince, visit,
			"no transaction in the queue committed at or after "+admin.Point{Time: s.Time}.String())
		if err != nil {
			return err
		}
	}
	for _, lsn := range slices.Compact(slices.Sorted(slices.Values(s.LSNs))) {
		if err := r.byLSN(ctx, lsn, visit); err != nil {
			return err
		}
	}
	return r.byXID(ctx, s.XIDs, visit)
}

// first visits the first item at or after a position that fits. If there is none, otherwise is the error's message.
func (r *reading) first(
	ctx context.Context, from protocol.LSN, fits func(queue.Head) bool, visit visitor, otherwise string,
) error {
	scanner := r.scan(from, r.End)
	head, found, err := scanner.Find(ctx, fits)
	if !found {
		return cmp.Or[error](err, notFoundError{cause: protocol.Errorf(protocol.UndefinedObject, "%s", otherwise)})
	}
	return visit(scanner, head)
}

// searchStart returns where a search for the items that committed since a time must begin. The search covers every
// pending item, and the applied items that the relay received late enough to have committed since then.
func (r *reading) searchStart(since time.Time) protocol.LSN {
	if source, err := r.items.Locate(r.Start); err == nil {
		if from, err := source.Log.ReceivedBefore(since.Add(-clockSkew)); err == nil {
			return min(from, source.Until, r.applied)
		}
	}
	return r.Start
}

// byLSN visits the item that has a commit LSN. If the LSN is past the queue's end, it first lets the feed catch up.
func (r *reading) byLSN(ctx context.Context, lsn protocol.LSN, visit visitor) error {
	if lsn >= r.End {
		r.items.AwaitPresent(ctx, 0)
		if err := r.refresh(); err != nil {
			return err
		}
	}
	scanner := r.scan(lsn, r.End)
	head, found, err := scanner.Next(ctx)
	switch {
	case err != nil:
		return err
	case found && head.Position == lsn:
		return visit(scanner, head)
	case lsn < r.Start:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the consumer has already applied all before %s, and the spool no longer has %s", r.applied, lsn)
	}
	missing := protocol.Errorf(protocol.UndefinedObject, "no transaction in the queue has the commit LSN %s", lsn).
		WithHint("Run walrelay queue list.")
	if found {
		missing.Detail = fmt.Sprintf("The next is %s.", audit.Item(head.XID, head.Position))
	}
	return notFoundError{cause: missing}
}

// byXID visits the transactions that have those IDs. It looks among the pending items, then among the applied items,
// and then among those that have just committed.
func (r *reading) byXID(ctx context.Context, xids []protocol.XID, visit visitor) error {
	wanted := map[protocol.XID]bool{}
	for _, xid := range xids {
		wanted[xid] = true
	}
	search := func(from, until protocol.LSN) error {
		for scanner := r.scan(from, until); len(wanted) > 0; {
			head, found, err := scanner.Find(ctx, func(h queue.Head) bool { return wanted[h.XID] })
			if !found {
				return err
			}
			delete(wanted, head.XID)
			if err := visit(scanner, head); err != nil {
				return err
			}
		}
		return nil
	}
	if err := search(r.applied, r.End); err != nil {
		return err
	}
	if err := search(r.Start, r.applied); err != nil || len(wanted) == 0 {
		return err
	}
	searched, missing := max(r.End, r.applied), slices.Min(slices.Collect(maps.Keys(wanted)))
	running := r.items.AwaitPresent(ctx, missing)
	if running {
		return notFoundError{running: true, cause: protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"transaction %d has not committed yet", missing).
			WithHint("Run walrelay queue stop-before --xid %d, and look at it once it is in the queue.", missing)}
	}
	if err := r.refresh(); err != nil {
		return err
	}
	if err := search(searched, r.End); err != nil || len(wanted) == 0 {
		return err
	}
	return notFoundError{cause: protocol.Errorf(protocol.UndefinedObject,
		"transaction %d is not in the queue of slot %q", slices.Min(slices.Collect(maps.Keys(wanted))), r.gate.Slot).
		WithDetail("The spool has %s to %s. It was applied before that, has not arrived, was rolled back, "+
			"is a subtransaction, or changed nothing that is published.",
			r.Start, r.End).
		WithHint("Run walrelay queue list.")}
}
