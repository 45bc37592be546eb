package lives

import "slices"

// birth is what a row says about where and when it was written. Its writer changes the row only within that epoch.
type birth struct {
	table  table
	id     int
	epoch  epoch
	writer writerID
}

// fate is what replication does with one row. The zero value is that the row never arrives.
type fate struct {
	arrives bool
	// follows says which later changes to the row arrive too.
	follows actions
	narrow  bool
}

// outlook has all that PostgreSQL may do with a row, whatever the timing.
// The row's content is determined if there is one fate, and how its values are written if there is one format.
type outlook struct {
	fates   []fate
	formats []format
}

func (o *outlook) add(f fate, s state) {
	if !slices.Contains(o.fates, f) {
		o.fates = append(o.fates, f)
	}
	if !slices.Contains(o.formats, s.format()) {
		o.formats = append(o.formats, s.format())
	}
}

// outlook returns what may have become of a row by the comparison at step n, where its table is subscribed.
//
// PostgreSQL decodes a change under the publications as they were when it was written, but with the options of
// whichever connection gets to it. A copy takes both from its own time. Which connection and which time is up to
// chance, so each candidate counts.
func (h *history) outlook(row birth, n int) (o outlook) {
	entry := h.steps[n].after.tables[row.table]
	if entry.copied {
		h.addCopies(&o, row, entry.since)
	} else if row.epoch < after(entry.since) {
		// A worker may have passed over the row before its table was subscribed.
		o.add(fate{}, h.steps[entry.since].after)
	}
	h.addStreams(&o, row, entry)
	first, _ := row.epoch.states()
	for later := first + 1; later < n; later++ {
		if h.steps[later].rewrites[row.table] {
			h.addStreams(&o, birth{table: row.table, id: row.id, epoch: during(later), writer: quickWriter}, entry)
		}
	}
	return o
}

// addCopies adds the copies that can have the row. A copy happens between the step that asks for it and the
// next comparison.
func (h *history) addCopies(o *outlook, row birth, since int) {
	end := h.nextComparison(since)
	if row.epoch > during(end) {
		return
	}
	for n := since; n <= end; n++ {
		for _, worker := range h.workers(n, since) {
			o.add(copied(row, h.steps[n].after.catalog, worker.publications), worker)
		}
	}
}

// addStreams adds the streams that can bring a change. It is sent by the next comparison at the latest.
func (h *history) addStreams(o *outlook, change birth, entry subscribed) {
	oldest := 0
	if entry.copied {
		if change.epoch < during(entry.since) {
			return
		}
		// PostgreSQL promises that the copy and the stream join up, whatever earlier workers asked for.
		oldest = entry.since
	}
	first, last := change.epoch.states()
	for n, end := first, h.nextComparison(first+1); n <= end; n++ {
		for _, worker := range h.workers(n, oldest) {
			o.add(streamed(change, h.steps[first].after.catalog, worker), worker)
			o.add(streamed(change, h.steps[last].after.catalog, worker), worker)
		}
	}
}

// workers returns the states, none before step oldest, whose options a worker can have after step n.
// A worker goes on for a while after ALTER SUBSCRIPTION, so these reach back to the last step that ended all workers.
func (h *history) workers(n, oldest int) (states []state) {
	for ; n >= oldest && h.steps[n].after.enabled; n-- {
		states = append(states, h.steps[n].after)
		if h.steps[n].renews {
			break
		}
	}
	return states
}

// streamed returns a row's fate in a stream, by pgoutput's rule: an action is sent if any publication has the
// action and lets the row through.
func streamed(row birth, c catalog, worker state) (f fate) {
	if worker.localOnly && row.writer == foreignWriter {
		return fate{}
	}
	for p, in := range worker.publications {
		m, publishes := c[p].members[row.table], c[p].actions
		if !in || !m.in {
			continue
		}
		f.follows.truncate = f.follows.truncate || publishes.truncate
		if m.filter.passes(row.id) {
			f.arrives, f.narrow = true, m.narrow
			f.follows.update = f.follows.update || publishes.update
			f.follows.delete = f.follows.delete || publishes.delete
		}
	}
	if !f.arrives {
		return fate{}
	}
	return f
}

// copied returns a row's fate in a table's initial copy. A copy heeds neither publish nor origin, and takes
// all rows of a table that is no longer published.
func copied(row birth, c catalog, set publicationSet) fate {
	if !c.publishes(set, row.table) {
		return fate{arrives: true, follows: allActions}
	}
	for p, in := range set {
		if m := c[p].members[row.table]; in && m.in && m.filter.passes(row.id) {
			return fate{arrives: true, follows: allActions, narrow: m.narrow}
		}
	}
	return fate{}
}
