package lives

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// row is a row as one database has it. The zero value is a row that is absent.
type row struct {
	present bool
	version string
	// hidden has the columns that a column list leaves out, and shown those that depend on the format.
	hidden, shown string
}

func (r row) String() string {
	if !r.present {
		return "no row"
	}
	return fmt.Sprintf("version %s %s %s", r.version, r.hidden, r.shown)
}

// witnesses are the three copies of a row: on the publisher and on each subscriber.
type witnesses struct{ publisher, direct, relayed row }

// finding is what a comparison makes of a row.
type finding string

const (
	undetermined finding = "is up to timing"
	agreed       finding = "is the same"
	missing      finding = "missing behind the relay"
	surplus      finding = "only behind the relay"
	different    finding = "different behind the relay"
	misformatted finding = "written in another format behind the relay"
	// unforeseen is a fault of the oracle or of PostgreSQL, and says nothing about the relay.
	unforeseen finding = "not as the oracle expects on the direct subscriber"
)

// judge compares the copies of a row, as far as the oracle's outlook determines what they must be.
func judge(o outlook, copies witnesses, asText bool) finding {
	if len(o.fates) != 1 {
		return undetermined
	}
	direct, relayed := copies.direct, copies.relayed
	switch {
	case !o.fates[0].explains(copies.publisher, direct):
		return unforeseen
	case direct.present && !relayed.present:
		return missing
	case !direct.present && relayed.present:
		return surplus
	case direct.version != relayed.version || direct.hidden != relayed.hidden:
		return different
	// A typed column has the same value in whichever format it came.
	case direct.shown != relayed.shown && (!asText || len(o.formats) == 1):
		return misformatted
	}
	return agreed
}

// explains reports whether a subscriber's row is what this fate makes of the publisher's.
func (f fate) explains(original, replica row) bool {
	switch {
	case !f.arrives:
		return !replica.present
	case !original.present:
		return !replica.present || !f.follows.delete || !f.follows.truncate
	case f.narrow:
		original.hidden = "(,)"
	}
	return replica.present && replica.hidden == original.hidden &&
		(replica.version == original.version || !f.follows.update)
}

// catchUpAndCompare ends the history unless both subscribers catch up and have the same rows.
// A hold or a refusal excuses nothing that was delivered before it.
func (l *life) catchUpAndCompare() {
	l.writers.enter(stopped)
	l.result.outcome, l.result.cause = l.catchUp()
	through, whole := during(l.step), l.result.outcome == undecided
	if !whole {
		if !l.direct.progress(l.awaited).arrived {
			return
		}
		// Transactions arrive in commit order, and two epochs overlap only if they are neighbours.
		_, err := fmt.Sscan(l.relayed.exec(fmt.Sprint("SELECT coalesce(max(epoch), 0) - 2 FROM ", paced)), &through)
		l.w.Must(err)
	}
	if whole {
		l.compareText()
	}
	var faults []string
	for t := range table(tableCount) {
		if l.steps[l.step].after.tables[t].in && (whole || l.isComplete(t, through)) {
			faults = append(faults, l.compareTable(t, through)...)
		}
	}
	if len(faults) > 0 {
		l.result.outcome = failed
		l.t.Errorf("the tables differ:\n%s", strings.Join(faults, "\n"))
	}
}

// isComplete reports whether a table's rows up to the epoch through are final on a relayed subscriber that has
// applied that epoch: the table's copy is done, and no later step rewrites its rows.
func (l *life) isComplete(t table, through epoch) bool {
	for n, s := range l.steps[:l.step] {
		if s.rewrites[t] && during(n) > through {
			return false
		}
	}
	const copyIsDone = "SELECT srsubstate IN ('s', 'r') FROM pg_subscription_rel WHERE srrelid = '%s'::regclass"
	return l.relayed.exec(fmt.Sprintf(copyIsDone, t)) == "t"
}

// compareTable returns a line for each kind of fault in the rows that were written up to an epoch.
func (l *life) compareTable(t table, through epoch) (faults []string) {
	extra := "NULL"
	if l.steps[l.step].after.widened[t] {
		extra = "extra"
	}
	publisher := l.read(l.publisher, t, extra)
	direct := l.read(l.direct.database, t, "extra")
	relayed := l.read(l.relayed.database, t, "extra")
	all := maps.Clone(publisher)
	maps.Copy(all, direct)
	maps.Copy(all, relayed)
	maps.DeleteFunc(all, func(b birth, _ row) bool { return b.epoch > through })
	copies := func(b birth) witnesses {
		return witnesses{publisher: publisher[b], direct: direct[b], relayed: relayed[b]}
	}

	found := map[finding][]birth{}
	for _, b := range slices.SortedFunc(maps.Keys(all), func(a, b birth) int { return a.id - b.id }) {
		f := judge(l.outlook(b, l.step), copies(b), l.asText)
		found[f] = append(found[f], b)
	}
	l.result.compared += len(all) - len(found[undetermined])
	l.result.undetermined += len(found[undetermined])
	for _, f := range []finding{unforeseen, missing, surplus, different, misformatted} {
		if rows := found[f]; len(rows) > 0 {
			first, last := rows[0], rows[len(rows)-1]
			faults = append(faults,
				fmt.Sprintf("%s: %d rows %s, written from %s to %s\n    id %d: publisher: %s; direct: %s; relayed: %s",
					t, len(rows), f, first.epoch, last.epoch, first.id, publisher[first], direct[first], relayed[first]))
		}
	}
	return faults
}

// read returns a table's rows in one database. extra is the expression to select for the column of that name.
func (l *life) read(db *database, t table, extra string) map[birth]row {
	rows := map[birth]row{}
	query := fmt.Sprintf("SELECT concat_ws(' ', id, epoch, writer), version, (secret, %s), (day, moment, bytes) FROM %s",
		extra, t)
	for line := range strings.Lines(db.exec(query)) {
		fields, b := strings.Split(strings.TrimSpace(line), "|"), birth{table: t}
		_, err := fmt.Sscan(fields[0], &b.id, &b.epoch, &b.writer)
		l.w.Must(err)
		rows[b] = row{present: true, version: fields[1], hidden: fields[2], shown: fields[3]}
	}
	return rows
}
