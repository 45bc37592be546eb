package main

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/undo"
)

// A check has up to checkRows rows, or about checkBytes of them.
const checkRows, checkBytes = 1000, 256 << 10

// undoScript collects the SQL of an undo in temporary files. It is printed only when it is complete, last change first.
//
// The stream has the rows that triggers and cascades have changed. If the script could set those off again, it runs
// as a subscriber does. That turns foreign keys off too, so it checks them itself at the end.
type undoScript struct {
	plan admin.UndoPlan
	// keyChecks are needed only if silent is set.
	statements, checks, keyChecks *undo.Stack
	silent                        bool
	// pending has the checks that can take further rows, each under a name for what it checks.
	pending map[string]*check
	// restarted has the tables whose sequences were set back.
	restarted map[*protocol.TableFacts]bool
	summaries map[*protocol.TableFacts]*undoSummary
}

// check is a statement that fails if one of some rows is at fault.
type check struct {
	stack *undo.Stack
	sql   func(rows string) string
	rows  map[string]bool
	size  int
}

func newUndoScript(plan admin.UndoPlan) (s *undoScript, err error) {
	s = &undoScript{
		plan: plan, pending: map[string]*check{}, restarted: map[*protocol.TableFacts]bool{},
		summaries: map[*protocol.TableFacts]*undoSummary{},
	}
	for _, stack := range []**undo.Stack{&s.statements, &s.checks, &s.keyChecks} {
		if *stack, err = undo.NewStack(); err != nil {
			s.close()
			return nil, err
		}
	}
	return s, nil
}

func (s *undoScript) close() {
	for _, stack := range []*undo.Stack{s.statements, s.checks, s.keyChecks} {
		if stack != nil {
			stack.Close()
		}
	}
}

func (s *undoScript) add(step undo.Step) error {
	statement := undoStatement(step)
	if statement == "" {
		return nil
	}
	t := step.Table
	if _, err := s.statements.Push(fmt.Appendf(nil, "%s; -- %d, row %d\n", statement, step.XID, step.Row)); err != nil {
		return err
	}
	if s.summaries[t] == nil {
		s.summaries[t] = &undoSummary{sets: map[int]int{}}
	}
	s.summaries[t].add(step)
	s.silent = s.silent || t.OnOrigin != ""
	if step.RestartIdentity {
		s.restarted[t] = true
	}
	if step.After == nil && len(t.Key) == 0 {
		sql := func(rows string) string { return checkNotBack(t, step.XID, rows) }
		if err := s.check(s.checks, fmt.Sprint(t.ID, " ", step.XID), sql, rowText(t, step.Before, stored(t))); err != nil {
			return err
		}
	}
	for _, key := range t.References {
		if err := s.checkKey(step, key, key.ChildColumns, step.Before); err != nil {
			return err
		}
	}
	for _, key := range t.Referenced {
		s.silent = s.silent || step.Changes(key.ParentColumns...) || replacesRow(step)
		if err := s.checkKey(step, key, key.ParentColumns, step.After); err != nil {
			return err
		}
	}
	return nil
}

// checkKey has a foreign key checked for the values that the undo of a step gives a child or takes from a parent.
func (s *undoScript) checkKey(step undo.Step, key protocol.ForeignKey, columns []string, row undo.Row) error {
	if row == nil || !step.Changes(columns...) {
		return nil
	}
	t, values := step.Table, make([]string, len(columns))
	for i, name := range columns {
		place := t.Column(name)
		if row[place].Value == nil {
			return nil
		}
		values[i] = typed(t, row, place)
	}
	sql := func(rows string) string { return checkForeignKey(t, columns, key, rows) }
	name := fmt.Sprintf("%d %d %q %q", t.ID, key.Child.ID, key.Name, columns)
	return s.check(s.keyChecks, name, sql, "("+strings.Join(values, ", ")+")")
}

// check adds a row to the pending check of some name.
func (s *undoScript) check(stack *undo.Stack, name string, sql func(rows string) string, row string) error {
	c := s.pending[name]
	if c == nil {
		c = &check{stack: stack, sql: sql, rows: map[string]bool{}}
		s.pending[name] = c
	}
	if !c.rows[row] {
		c.rows[row], c.size = true, c.size+len(row)
	}
	switch {
	case len(s.pending) >= checkRows:
		return s.finishChecks()
	case len(c.rows) >= checkRows, c.size >= checkBytes:
		return s.finishCheck(name)
	}
	return nil
}

func (s *undoScript) finishCheck(name string) error {
	c := s.pending[name]
	delete(s.pending, name)
	_, err := c.stack.Push([]byte(c.sql(strings.Join(slices.Sorted(maps.Keys(c.rows)), ", ")) + ";\n"))
	return err
}

func (s *undoScript) finishChecks() error {
	for _, name := range slices.Sorted(maps.Keys(s.pending)) {
		if err := s.finishCheck(name); err != nil {
			return err
		}
	}
	return nil
}

// checkSilence refuses to run as a subscriber does if that would do other harm.
func (s *undoScript) checkSilence() error {
	const why = "The undo needs session_replication_role = replica, to keep triggers or foreign keys from acting again."
	for _, t := range s.plan.Tables {
		switch {
		case !s.silent:
		case t.OnReplica != "":
			return feedback.CannotUndo(t.Name, "its trigger or rule %q would act", t.OnReplica).WithDetail(why)
		case t.Deferrable != "":
			return feedback.CannotUndo(t.Name, "its deferrable constraint %q would not be checked", t.Deferrable).
				WithDetail(why)
		}
	}
	return nil
}

func (s *undoScript) head() string {
	var head strings.Builder
	head.WriteString("-- This takes back, as far as their tables are published:\n")
	for _, t := range slices.Backward(s.plan.Transactions) {
		head.WriteString("--   " + harmless(title(t)) + "\n")
	}
	head.WriteString("-- The rows that it writes:\n")
	for i := range s.plan.Tables {
		if t := &s.plan.Tables[i]; s.summaries[t] != nil {
			head.WriteString("--   " + harmless(s.summaries[t].text(t)) + "\n")
		}
	}
	head.WriteString("SET client_encoding = 'UTF8';\nBEGIN ISOLATION LEVEL READ COMMITTED;\n" +
		"SET CONSTRAINTS ALL DEFERRED;\nSET LOCAL row_security = off;\nSET LOCAL extra_float_digits = 3;\n" +
		"SET LOCAL array_nulls = on;\nSET LOCAL xmloption = content;\n")
	for _, name := range slices.Concat(readingSettings, []string{"search_path"}) {
		if value := s.plan.Settings[name]; value != "" && value != `""` {
			set := doBlock("PERFORM pg_catalog.set_config('%s', %s, true);", name, protocol.PrintableText(value))
			head.WriteString(set + ";\n")
		}
	}
	// The checks tell this transaction's rows by their age, which counts from the ID that it has at the first look.
	head.WriteString(doBlock("PERFORM pg_catalog.pg_current_xact_id();") + ";\n")
	if s.silent {
		head.WriteString("-- What triggers and cascades have changed is undone below, so they must not act again.\n" +
			"-- Foreign keys are checked at the end.\nSET LOCAL session_replication_role = replica;\n")
	}
	return head.String()
}

func (s *undoScript) print(w io.Writer) error {
	if err := s.checkSilence(); err != nil {
		return err
	}
	if err := s.finishChecks(); err != nil {
		return err
	}
	stacks := []*undo.Stack{s.statements, s.checks}
	if s.silent {
		stacks = append(stacks, s.keyChecks)
	}
	// The writer keeps an error, and Flush returns it.
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.WriteString(s.head())
	for _, stack := range stacks {
		if err := stack.Unwind(out); err != nil {
			return err
		}
	}
	for i := range s.plan.Tables {
		if t := &s.plan.Tables[i]; s.restarted[t] {
			_, _ = out.WriteString(advanceSequences(t))
		}
	}
	_, _ = out.WriteString("COMMIT;\n")
	return out.Flush()
}
