package control

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// maxUndoItems is how many transactions an undo may read: its own, and those between them that change their tables.
const maxUndoItems = 100_000

// undoPlanner finds out whether a slot's queue shows enough of some transactions to undo them.
type undoPlanner struct {
	*reading
	plan admin.UndoPlan
	// key is the one that the transactions were spooled under. Its Database is empty until one has been read.
	key catalog.FeedKey
	// shapes has each table that they change.
	shapes map[protocol.RelationID]feedback.TableShape
}

func (s *Server) planUndo(ctx context.Context, c command[admin.UndoRequest]) (admin.UndoPlan, error) {
	if err := checkSelector(c.args.Selector, true); err != nil {
		return admin.UndoPlan{}, err
	}
	if c.args.Empty() {
		return admin.UndoPlan{}, protocol.Errorf(protocol.InvalidParameterValue, "name the transactions to undo")
	}
	p := &undoPlanner{shapes: map[protocol.RelationID]feedback.TableShape{}}
	err := s.read(c.name, func(r *reading) error {
		p.reading = r
		if err := r.needRows(true, "undoing a transaction"); err != nil {
			return err
		}
		if err := p.readSelected(ctx, c.args.Selector); err != nil || !c.args.FromSubscriber {
			return err
		}
		if err := p.checkSubscriberHasAll(ctx); err != nil {
			return err
		}
		return p.readBetween(ctx)
	})
	if err == nil {
		err = s.describeUndoTables(ctx, p)
	}
	return p.plan, err
}

// readSelected puts the named transactions into the plan.
func (p *undoPlanner) readSelected(ctx context.Context, selector admin.Selector) error {
	selected, prepared := map[protocol.LSN]admin.Transaction{}, map[protocol.XID]queue.Head{}
	err := p.each(ctx, selector, func(scanner *queue.Scanner, head queue.Head) error {
		switch rolledBack := head.Phase == feedback.RollbackPrepared; {
		case selector.Through != 0 && head.Phase.Ends() && (prepared[head.XID].Position != 0 || rolledBack):
			return nil
		case head.Phase.Ends(), head.LacksPrepare:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"%s only ends a prepared transaction", audit.Item(head.XID, head.Position)).
				WithHint("Name its PREPARE by --lsn, if walrelay queue list --applied still has that.")
		case head.Phase == feedback.Prepare:
			prepared[head.XID] = head
		}
		summary, err := scanner.Summarize(ctx, feedback.Skip{})
		if err != nil {
			return err
		}
		selected[head.Position] = p.transaction(head, summary, feedback.Skip{})
		return errors.Join(p.note(head, scanner.Source(), summary.Shapes), checkUndoSize(len(selected)))
	})
	if err != nil {
		return err
	}
	if len(p.shapes) == 0 {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "there is nothing to undo: no table was changed")
	}
	for _, pos := range slices.Sorted(maps.Keys(selected)) {
		p.plan.Transactions = append(p.plan.Transactions, selected[pos])
	}
	return p.checkCommitted(ctx, prepared)
}

func checkUndoSize(items int) error {
	if items <= maxUndoItems {
		return nil
	}
	return protocol.Errorf(protocol.ProgramLimitExceeded,
		"an undo can read at most %d transactions, with those between its own that change the same tables", maxUndoItems)
}

// note takes in the key and the shapes of a transaction, which must be those of the others.
func (p *undoPlanner) note(head queue.Head, source *queue.Source, shapes []feedback.TableShape) error {
	if head.Doubtful {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"a salvage may have decoded %s wrongly", audit.Item(head.XID, head.Position))
	}
	if p.key.Database == "" {
		p.key = source.Has
	}
	same := func(key catalog.FeedKey) bool {
		return key.SamePublications(p.key) && key.Binary == p.key.Binary &&
			len(protocol.OtherText(key.Settings, p.key.Settings)) == 0
	}
	if !same(source.Has) || !source.Wants.SamePublications(p.key) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the slot's consumer has changed its publications or options since one of those transactions")
	}
	for _, s := range shapes {
		if known, seen := p.shapes[s.Relation]; seen && known.Shape != s.Shape {
			return feedback.CannotUndo(s.Table, "it was altered among those changes")
		}
		p.shapes[s.Relation] = s
	}
	return nil
}

// checkCommitted fails unless the queue has the commit of each of some PREPAREs.
func (p *undoPlanner) checkCommitted(ctx context.Context, prepared map[protocol.XID]queue.Head) error {
	if len(prepared) == 0 {
		return nil
	}
	p.items.AwaitPresent(ctx, 0)
	if err := p.refresh(); err != nil {
		return err
	}
	for scanner := p.scan(p.plan.Transactions[0].CommitLSN, p.End); len(prepared) > 0; {
		end, found, err := scanner.Find(ctx, func(h queue.Head) bool {
			return h.Phase.Ends() && prepared[h.XID].Position != 0
		})
		switch {
		case err != nil:
			return err
		case !found:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"transaction %d is prepared, and has not committed", slices.Min(slices.Collect(maps.Keys(prepared)))).
				WithHint("Run ROLLBACK PREPARED on the primary.")
		case end.Phase == feedback.RollbackPrepared:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "transaction %d was rolled back", end.XID)
		}
		delete(prepared, end.XID)
	}
	return nil
}

// checkSubscriberHasAll fails if the slot is known to have kept earlier changes to the tables from its subscriber.
func (p *undoPlanner) checkSubscriberHasAll(ctx context.Context) error {
	const otherSlot = "Use another slot, or one whose tables have REPLICA IDENTITY FULL."
	if p.key.NoOrigin {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the subscriber has origin = none, so its rows may not be those of the primary").WithHint(otherSlot)
	}
	first := p.plan.Transactions[0].CommitLSN
	// A skip that has left the spool is noted in the gate's state before it is removed, so the state is read last.
	all, spooled, later := p.gate.SkipsFrom(0), p.gate.SkipsFrom(p.Start), p.gate.SkipsFrom(first)
	if cause := p.gate.State().WhyConsumerDiffers(all > spooled); cause != "" {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the subscriber's rows may differ: %s", cause).
			WithHint(otherSlot + " After walrelay resync --undo-skips, this subscriber serves for later mistakes.")
	}
	scanner := p.scan(p.Start, first)
	for skips := spooled - later; skips > 0; skips-- {
		head, found, err := scanner.Find(ctx, func(h queue.Head) bool { return !p.gate.Skip(h.Position).Empty() })
		if !found {
			return err
		}
		skip := p.gate.Skip(head.Position)
		if skip.Stale(head.Numbering) { // It is no longer known what that one left out.
			skip = feedback.Skip{Whole: true}
		}
		summary, err := scanner.Summarize(ctx, skip)
		if err != nil {
			return err
		}
		for _, c := range summary.All {
			if _, concerns := p.shapes[c.Relation]; concerns && !slices.Contains(summary.Left, c) {
				return feedback.CannotUndo(c.Table, "the subscriber's rows may differ, since %s was skipped",
					audit.Item(head.XID, head.Position)).WithHint(otherSlot)
			}
		}
	}
	return nil
}

// readBetween puts the transactions into the plan that lie between its own, and change their tables. A prepared one
// counts where it is prepared, since it keeps its rows locked from there on.
func (p *undoPlanner) readBetween(ctx context.Context) error {
	own := p.plan.Transactions
	prepared := map[protocol.XID]protocol.LSN{}
	for scanner := p.scan(own[0].CommitLSN, own[len(own)-1].CommitLSN); ; {
		head, found, err := scanner.Next(ctx)
		if !found {
			return err
		}
		if head.Phase == feedback.Prepare {
			prepared[head.XID] = head.Position
		}
		switch at := prepared[head.XID]; {
		case head.Position == own[0].CommitLSN:
			own = own[1:]
		case head.Phase == feedback.RollbackPrepared:
			p.plan.Between = slices.DeleteFunc(p.plan.Between, func(pos protocol.LSN) bool { return pos == at })
		case head.Phase == feedback.CommitPrepared && at == 0, head.LacksPrepare:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"transaction %d commits between those to undo, and was prepared before them", head.XID).
				WithHint("Undo the transactions before it and those after it separately.")
		default:
			if err := p.noteBetween(ctx, scanner, head); err != nil {
				return err
			}
		}
		if head.Phase.Ends() {
			delete(prepared, head.XID)
		}
	}
}

func (p *undoPlanner) noteBetween(ctx context.Context, scanner *queue.Scanner, head queue.Head) error {
	summary, err := scanner.Summarize(ctx, feedback.Skip{})
	if err != nil {
		return err
	}
	unrelated := func(s feedback.TableShape) bool { return p.shapes[s.Relation].Shape == 0 }
	shapes := slices.DeleteFunc(summary.Shapes, unrelated)
	if len(shapes) > 0 {
		p.plan.Between = append(p.plan.Between, head.Position)
	}
	// One that shows no such change may lack it, if it was spooled under other publications.
	return errors.Join(p.note(head, scanner.Source(), shapes), checkUndoSize(len(p.plan.Transactions)+len(p.plan.Between)))
}

// describeUndoTables completes a plan from the upstream's catalog.
func (s *Server) describeUndoTables(ctx context.Context, p *undoPlanner) error {
	const encoding = "UTF8"
	conn, err := s.Present.Control.Logical(ctx,
		catalog.FeedKey{Database: p.key.Database, Settings: map[string]string{"client_encoding": encoding}})
	if err != nil {
		return err
	}
	defer conn.Close()
	client, server := cmp.Or(p.key.Settings["client_encoding"], encoding), conn.Parameters()["server_encoding"]
	recoded, known := feedback.Recoded(client, server)
	if !known {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the slot's consumer has the client_encoding %s, which does not describe the text of a database in %s",
			client, server)
	}
	view, err := p.view(conn.Conn)
	if err != nil {
		return err
	}
	definitions, err := conn.Definitions(p.key.Publications)
	if err != nil {
		return err
	}
	ids := slices.Sorted(maps.Keys(p.shapes))
	p.plan.Settings = feedback.UndoSettings(view.Settings)
	values, _ := feedback.SplitSettings(p.plan.Settings)
	tables, err := conn.TableFacts(ids, values)
	if err != nil {
		return err
	}
	for _, id := range ids {
		then, definition := p.shapes[id], definitions[id]
		if definition == nil || tables[id].ID == 0 {
			return feedback.CannotUndo(then.Table, "it has been dropped, or is no longer published")
		}
		if queue.ShapeIn(encoding, definition) != then.Shape {
			return feedback.CannotUndo(then.Table, "its name or its published columns have changed since")
		}
		table, err := admitUndoTable(view, tables[id], definition)
		if err != nil {
			return err
		}
		p.plan.Tables = append(p.plan.Tables, table)
	}
	p.plan.Publications, p.plan.Binary, p.plan.Recoded = p.key.Publications, p.key.Binary, recoded
	return nil
}

// view reads how the slot's publications have their tables.
func (p *undoPlanner) view(conn *upstream.Conn) (view feedback.UndoView, err error) {
	// A key may have only the settings that its consumer has set. The feed then has the upstream's defaults.
	defaults, err := conn.CurrentSettings(feedback.ShapingSettings)
	if err != nil {
		return view, err
	}
	view.Settings, _ = feedback.SplitSettings(defaults)
	maps.Copy(view.Settings, p.key.Settings)
	view.Binary = p.key.Binary
	if view.Publications, err = conn.Publications(p.key.Publications); err != nil {
		return view, err
	}
	if view.Listings, err = conn.Listings(p.key.Publications); err != nil {
		return view, err
	}
	next, err := conn.NextXID()
	view.Oldest = next
	for _, t := range p.plan.Transactions {
		view.Oldest = min(view.Oldest, cmp.Or(next.Widen(t.XID), next))
	}
	return view, err
}

func admitUndoTable(view feedback.UndoView, table protocol.TableFacts, definition []byte) (protocol.TableFacts, error) {
	columns, err := protocol.ParseColumns(definition)
	if err != nil {
		return table, err
	}
	published := make([]string, len(columns))
	for i, c := range columns {
		published[i] = c.Name
	}
	return view.Admit(table, published)
}

// changes streams the rows of several transactions, in commit order.
func (s *Server) changes(ctx context.Context, c command[admin.ChangesRequest], emit func(admin.Change) error) error {
	positions, tables := slices.Compact(slices.Sorted(slices.Values(c.args.CommitLSNs))), map[protocol.RelationID]bool{}
	for _, id := range c.args.Tables {
		tables[id] = true
	}
	fits := func(change queue.TableChange) bool { return tables[change.Relation] }
	return s.read(c.name, func(r *reading) error {
		var scanner *queue.Scanner
		for _, pos := range positions {
			if scanner == nil {
				scanner = r.scan(pos, r.End)
			}
			head, _, err := scanner.Find(ctx, func(h queue.Head) bool { return h.Position >= pos })
			if head.Position != pos {
				return cmp.Or(err, queue.ErrMoved)
			}
			ref := admin.Ref{XID: head.XID, CommitLSN: pos}
			err = scanner.Rows(ctx, feedback.Skip{}, fits, func(row admin.Row) error {
				return emit(admin.Change{Ref: ref, Row: row})
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}
