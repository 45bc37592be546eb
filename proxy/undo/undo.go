// Package undo works out, for each row that some transactions have changed, what it was before and after. It runs in
// the operator's process, and changes nothing anywhere.
//
// The stream has a row's old values only under REPLICA IDENTITY FULL. Otherwise they come from one snapshot of a
// subscriber that stands right before the first transaction. Every change since then is applied to a copy of the rows
// that it concerns, so that a later change to a row finds that row as the primary had it.
package undo

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// The subscriber is asked for the rows of up to batchRows changes at once, or of those that have about batchBytes.
const batchRows, batchBytes = 500, 4 << 20

// Row has a value for each of a table's columns. It is nil for a row that does not exist.
type Row []admin.Column

// Step is what a transaction has done to one row. A TRUNCATE has a step for each row that it has removed.
type Step struct {
	admin.Ref
	// Row is the change's number within its transaction.
	Row           uint64
	Table         *protocol.TableFacts
	Before, After Row
	// RestartIdentity says that the row went by a TRUNCATE that has set the table's sequences back.
	RestartIdentity bool
}

// Changes reports whether the step gives any of some columns another value. An insert and a delete change them all.
func (s Step) Changes(columns ...string) bool {
	return s.Before == nil || s.After == nil || slices.ContainsFunc(columns, func(name string) bool {
		return s.ChangesAt(s.Table.Column(name))
	})
}

// ChangesAt reports whether an update gives the column at a place another value.
func (s Step) ChangesAt(i int) bool {
	a, b := s.Before[i], s.After[i]
	return (a.Value == nil) != (b.Value == nil) || a.Value != nil && (*a.Value != *b.Value || a.Format != b.Format)
}

// Request says what to undo.
type Request struct {
	Relay *adminclient.Client
	Slot  protocol.SlotName
	Plan  admin.UndoPlan
	// From is the connection string of the slot's subscriber, or "". The plan must have been made for that.
	From string
}

// table is a table of the plan.
type table struct {
	*protocol.TableFacts
	// key has the places of the columns that identify a row. In a table without a key those are all.
	key []int
	// truncates says that one of the transactions to undo truncates the table.
	truncates bool
	// fills has a rule for each column's values on the subscriber.
	fills []feedback.FillRule
}

func (t *table) keyless() bool { return len(t.Key) == 0 }

// change is a change with its rows spread over the table's columns.
type change struct {
	admin.Change
	table *table
	// own says that it is to be undone.
	own bool
	// before has only the key unless OldIsWhole is set. after lacks the values that are Unchanged.
	before, after Row
}

// run is one call of Steps.
type run struct {
	visit  func(Step) error
	tables map[protocol.QualifiedName]*table
	own    map[protocol.LSN]bool
	// refusesHex says that text which the relay could not convert is of no use.
	refusesHex bool
	// past is nil without a subscriber.
	past *past
}

// Steps visits the steps of the plan's transactions, in the order in which they happened.
func Steps(ctx context.Context, request Request, visit func(Step) error) (err error) {
	r, wanted := newRun(request.Plan, visit)
	r.refusesHex = request.From != "" || request.Plan.Recoded
	if request.From != "" {
		if r.past, err = openPast(ctx, request, r.tables); err != nil {
			return err
		}
		defer r.past.close()
	}
	var (
		batch []*change
		size  int
	)
	for next, err := range request.Relay.Changes(ctx, request.Slot, wanted) {
		if err != nil {
			return err
		}
		c, err := r.spread(next)
		if err != nil {
			return err
		}
		batch, size = append(batch, c), size+c.before.size()+c.after.size()
		if len(batch) < batchRows && size < batchBytes {
			continue
		}
		if err := r.take(ctx, batch); err != nil {
			return err
		}
		batch, size = nil, 0
	}
	return r.take(ctx, batch)
}

func newRun(plan admin.UndoPlan, visit func(Step) error) (*run, admin.ChangesRequest) {
	r := &run{visit: visit, tables: map[protocol.QualifiedName]*table{}, own: map[protocol.LSN]bool{}}
	wanted := admin.ChangesRequest{CommitLSNs: slices.Clone(plan.Between)}
	for i := range plan.Tables {
		t := &table{TableFacts: &plan.Tables[i]}
		for place, column := range t.Columns {
			if t.keyless() || slices.Contains(t.Key, column.Name) {
				t.key = append(t.key, place)
			}
		}
		r.tables[t.Name], wanted.Tables = t, append(wanted.Tables, t.ID)
	}
	for _, transaction := range plan.Transactions {
		r.own[transaction.CommitLSN], wanted.CommitLSNs = true, append(wanted.CommitLSNs, transaction.CommitLSN)
		for _, count := range transaction.Changes {
			if t := r.tables[count.Table]; t != nil && count.Op == protocol.OpTruncate {
				t.truncates = true
			}
		}
	}
	return r, wanted
}

func (r Row) size() (bytes int) {
	for _, c := range r {
		bytes += len(c.Name)
		if c.Value != nil {
			bytes += len(*c.Value)
		}
	}
	return bytes
}

// spread checks a change, and gives it its table and its rows.
func (r *run) spread(next admin.Change) (*change, error) {
	t := r.tables[next.Table]
	fits := func(row Row) bool { return len(row) == len(t.Columns) }
	if t == nil || next.New != nil && !fits(next.New) || next.OldIsWhole && !fits(next.Old) {
		return nil, feedback.CannotUndo(next.Table, "%s no longer has the columns that it had a moment ago", next.Ref)
	}
	c := &change{Change: next, table: t, own: r.own[next.CommitLSN]}
	for _, column := range slices.Concat(next.Old, next.New) {
		if column.Format == admin.HexBinary || column.Format != "" && r.refusesHex {
			return nil, feedback.CannotUndo(t.Name, "the relay cannot convert the value of its column %q", column.Name).
				WithHint("Use a slot without the option binary, whose consumer has the client_encoding UTF8.")
		}
	}
	if next.Op == protocol.OpInsert || next.Op == protocol.OpUpdate {
		c.after = append(Row{}, next.New...)
	}
	switch {
	case next.Op == protocol.OpInsert && c.after.incomplete():
		return nil, feedback.CannotUndo(t.Name, "PostgreSQL did not send all of row %d of %s", next.Row.Row, next.Ref)
	case next.Op == protocol.OpInsert, next.Op == protocol.OpTruncate:
		return c, nil
	case next.OldIsWhole:
		c.before = append(Row{}, next.Old...)
		return c, t.checkWhole(c.before)
	}
	return c, c.spreadKey()
}

// checkWhole fails if an old row may be only a partition's key. PostgreSQL calls it whole by the replica identity of
// the partitioned table, and fills it up with NULL.
func (t *table) checkWhole(old Row) error {
	if t.MixedIdentity {
		return feedback.CannotUndo(t.Name, "a partition lacks its REPLICA IDENTITY FULL, so old values come as NULL")
	}
	if !t.DoubtfulIdentity {
		return nil
	}
	var hasNull, hasMoreThanKey bool
	for i, column := range old {
		hasNull = hasNull || column.Value == nil
		hasMoreThanKey = hasMoreThanKey || column.Value != nil && !t.Columns[i].Unique
	}
	if hasNull && !hasMoreThanKey {
		return feedback.CannotUndo(t.Name, "an old row is NULL outside its keys, and a partition that has been altered "+
			"since may have lacked REPLICA IDENTITY FULL")
	}
	return nil
}

// spreadKey sets before from the replica identity, which must be the table's key.
func (c *change) spreadKey() error {
	t, identity := c.table, c.Old
	if identity == nil { // An update that keeps its key.
		identity = slices.DeleteFunc(slices.Clone(c.New), func(column admin.Column) bool { return !column.Key })
	}
	isKey := func(column admin.Column, name string) bool { return column.Name == name && column.Value != nil }
	if t.keyless() || !slices.EqualFunc(identity, t.Key, isKey) {
		return feedback.CannotUndo(t.Name, "the replica identity in %s is not the key that the table has now", c.Ref)
	}
	c.before = make(Row, len(t.Columns))
	for i, place := range t.key {
		c.before[place] = identity[i]
	}
	return nil
}

func (r Row) incomplete() bool {
	return slices.ContainsFunc(r, func(c admin.Column) bool { return c.Unchanged })
}

// lacksOldValues reports whether the change needs more of the row before it than the stream has.
func (c *change) lacksOldValues() bool {
	return c.before != nil && !c.OldIsWhole && (c.own || c.after.incomplete())
}

// take goes through some changes.
func (r *run) take(ctx context.Context, batch []*change) error {
	if r.past != nil {
		if err := r.past.load(ctx, batch); err != nil {
			return err
		}
	}
	for _, c := range batch {
		step := r.takeRow
		if c.Op == protocol.OpTruncate {
			step = r.takeTruncate
		}
		if err := step(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) takeRow(_ context.Context, c *change) (err error) {
	if c.lacksOldValues() {
		if r.past == nil {
			return needsSubscriber(c, "the stream has only the key of a row before its %s", c.Op)
		}
		if c.before, err = r.past.row(c); err != nil {
			return err
		}
	}
	for i, column := range c.after {
		if column.Unchanged {
			c.after[i] = c.before[i]
		}
	}
	if r.past != nil {
		if err := r.past.apply(c); err != nil {
			return err
		}
	}
	if !c.own {
		return nil
	}
	if err := c.checkShown(); err != nil {
		return err
	}
	return r.visit(c.step(c.before))
}

// checkShown fails if the change to a row may have come with another that the stream lacks.
func (c *change) checkShown() error {
	if c.table.HiddenSibling && c.Op != protocol.OpUpdate {
		return feedback.CannotUndo(c.Table,
			"the row of its %s may have moved from or to a partition that was not wholly published", c.Op).
			WithHint("Use a slot whose publications had all partitions.")
	}
	for _, key := range c.table.Referenced {
		acts := c.Op == protocol.OpDelete && key.ActsOnDelete || c.Op == protocol.OpUpdate && key.ActsOnUpdate
		if acts && key.Hidden && c.step(c.before).Changes(key.ParentColumns...) {
			return hiddenCascade(c, key)
		}
	}
	return nil
}

func (r *run) takeTruncate(ctx context.Context, c *change) error {
	if r.past == nil {
		return needsSubscriber(c, "the stream does not have the rows that a TRUNCATE removes")
	}
	defer r.past.empty(c.table)
	if !c.own {
		return nil
	}
	for _, key := range c.table.Referenced {
		if key.Hidden || key.HiddenTruncate {
			return hiddenCascade(c, key)
		}
	}
	return r.past.each(ctx, c.table, func(row Row) error { return r.visit(c.step(row)) })
}

func (c *change) step(before Row) Step {
	return Step{
		Ref: c.Ref, Row: c.Row.Row, Table: c.table.TableFacts, Before: before, After: c.after,
		RestartIdentity: c.RestartIdentity,
	}
}

func needsSubscriber(c *change, format string, args ...any) error {
	return feedback.CannotUndo(c.Table, format, args...).
		WithDetail("Old values come from a subscriber that stands right before the first transaction to undo, " +
			"or for an update or a delete from the stream, if the table had REPLICA IDENTITY FULL.").
		WithHint("On a delayed slot, run walrelay queue stop-before --catch-up for that transaction. " +
			"Then add --from with the connection string of that slot's subscriber.")
}

func hiddenCascade(c *change, key protocol.ForeignKey) error {
	return feedback.CannotUndo(c.Table,
		"the foreign key %q may have passed its %s on to %s, which was not wholly published", key.Name, c.Op, key.Child.Name).
		WithHint("Use a slot whose publications had both tables.")
}
