package lives

import (
	"fmt"
	"slices"
	"strings"
)

// everyFilter is a number of consecutive IDs of which each row filter lets one through.
const everyFilter = 3

// anyTable returns a table that exists.
func (g *sharingGenerator) anyTable() tableID {
	for {
		t := tableID(g.random.IntN(int(firstPrivate)))
		if g.chance(30) {
			t = firstPrivate + tableID(g.random.IntN(g.publications))
		}
		if g.catalog.tables[t].exists {
			return t
		}
	}
}

// anyHeap returns a table that has rows of its own.
func (g *sharingGenerator) anyHeap() tableID {
	for {
		if t := g.anyTable(); !t.partitioned() {
			return t
		}
	}
}

// insert adds rows with a value of the given width to a table that is not partitioned, directly or through its root.
func (g *sharingGenerator) insert(t tableID, rows, width int) string {
	part, first := 0, g.lastID+1
	if t.inTree() {
		part = int(t - leaf0)
	}
	g.lastID += rows
	return fmt.Sprintf("INSERT INTO %s (id, part, v) SELECT generate_series(%d, %d), %d, repeat('x', %d)",
		g.catalog.tableName(oneOf(g, t, g.catalog.top(t))), first, g.lastID, part, width)
}

// insertEverywhere writes to each table, so that the streams show the whole of every publication.
func (g *sharingGenerator) insertEverywhere() string {
	var statements []string
	for t := range maxTables {
		if g.catalog.tables[t].exists && !t.partitioned() {
			statements = append(statements, g.insert(t, 2, 1))
		}
	}
	return strings.Join(statements, "; ")
}

func (g *sharingGenerator) changeRows() string {
	t := g.anyTable()
	name := g.catalog.tableName(t)
	newest := fmt.Sprintf(" WHERE id IN (SELECT id FROM %s ORDER BY id DESC LIMIT 2)", name)
	switch {
	case t == branch && g.catalog.tables[leaf2].exists && g.catalog.top(leaf1) == g.catalog.top(leaf2) && g.chance(50):
		return "UPDATE " + name + " SET part = 3 - part" + newest // The rows move to the other leaf.
	case g.chance(30):
		return "DELETE FROM " + name + newest
	case g.chance(50):
		return "UPDATE " + name + " SET id = id + 1000001" + newest // The rows cross a row filter.
	}
	return "UPDATE " + name + " SET n = n + 1" + newest
}

func (g *sharingGenerator) truncate() string {
	var names []string
	for range 1 + g.random.IntN(4) {
		if name := g.catalog.tableName(g.anyTable()); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return "TRUNCATE " + strings.Join(names, ", ") + oneOf(g, "", "", " CASCADE", " RESTART IDENTITY")
}

func (g *sharingGenerator) emit(transactional bool) string {
	g.lastID++
	return fmt.Sprintf("SELECT pg_logical_emit_message(%t, 'note', '%d')", transactional, g.lastID)
}

// rolledBack inserts rows and rolls them back with the given SQL. It then writes to the same table for good: a
// stream may show rows before their rollback, and only thus does the direct slot tell whether it may have that table.
func (g *sharingGenerator) rolledBack(rows, width int, rollback string) string {
	t := g.anyHeap()
	return g.insert(t, rows, width) + "; " + rollback + "; " + g.insert(t, everyFilter, 1)
}

// statements returns the writes of a small transaction.
func (g *sharingGenerator) statements() string {
	statements := make([]string, 1+g.random.IntN(4))
	for i := range statements {
		switch n := g.random.IntN(100); {
		case n < 45:
			statements[i] = g.insert(g.anyHeap(), 1+g.random.IntN(3), 3)
		case n < 46: // The relay takes such a row in pieces.
			statements[i] = g.insert(g.anyHeap(), 1, 300_000)
		case n < 72:
			statements[i] = g.changeRows()
		case n < 80:
			statements[i] = g.truncate()
		case n < 90:
			statements[i] = g.emit(g.chance(60))
		case n < 95:
			statements[i] = "SAVEPOINT s; " + g.insert(g.anyHeap(), 1, 3) + "; RELEASE s"
		default:
			statements[i] = "SAVEPOINT s; " + g.rolledBack(2, 3, "ROLLBACK TO s")
		}
	}
	return strings.Join(statements, "; ")
}

// largeRows rows of largeWidth outgrow logical_decoding_work_mem, and fill a block that the relay streams.
const largeRows, largeWidth = 200, 1500

// largeStatements returns the writes of a transaction that the publisher streams or spills.
func (g *sharingGenerator) largeStatements() string {
	large := g.insert(g.anyHeap(), largeRows/4, largeWidth) + "; " + g.insert(g.anyHeap(), largeRows/4, largeWidth)
	if g.chance(40) {
		large += "; SAVEPOINT s; " + g.rolledBack(largeRows/2, largeWidth, "ROLLBACK TO s")
	}
	return g.statements() + "; " + large + "; " + g.statements()
}

// transaction wraps statements, now and then under a replication origin.
func (g *sharingGenerator) transaction(statements string) string {
	if !g.chance(12) {
		return "BEGIN; " + statements + "; COMMIT"
	}
	g.lastID++
	return fmt.Sprintf("BEGIN; SELECT pg_replication_origin_session_setup(current_database()), "+
		"pg_replication_origin_xact_setup('1/%X', now()); %s; COMMIT; SELECT pg_replication_origin_session_reset()",
		g.lastID, statements)
}

// write adds a few transactions.
func (g *sharingGenerator) write() {
	for range 1 + g.random.IntN(3) {
		switch n := g.random.IntN(100); {
		case n < 3:
			g.run(g.transaction(g.largeStatements()))
		case n < 10:
			g.run(g.emit(false))
		case n < 25:
			g.run(g.transaction(g.insertEverywhere()))
		default:
			g.run(g.transaction(g.statements()))
		}
	}
}

// overlap keeps a large transaction open while another commits. That one may alter a publication, though not for the
// table of the open one: what PostgreSQL then sends is up to timing.
func (g *sharingGenerator) overlap() {
	t, other := g.anyHeap(), g.anyHeap()
	open := "BEGIN; " + g.insert(other, largeRows/4, largeWidth) + "; SAVEPOINT s; " + g.insert(t, largeRows, largeWidth)
	beside := g.insert(lasting, 1, 3)
	p, _, _ := g.alterable()
	if listed, before := g.listable(p), g.catalog; listed != t && listed != other && !listed.inTree() && g.chance(50) {
		if sql, _ := g.toggleListing(p, listed); g.catalog.valid() {
			beside = sql + "; " + g.insert(listed, everyFilter, 3)
		} else {
			g.catalog = before
		}
	}
	// As in rolledBack, both tables get rows that stay.
	end := oneOf(g, "", "", "ROLLBACK TO s; ", "ROLLBACK; BEGIN; ") +
		g.insert(t, everyFilter, 1) + "; " + g.insert(other, everyFilter, 1) + "; COMMIT"
	g.add(fmt.Sprintf("%s\n       in another session: %s\n       %s", open, beside, end),
		func(l *sharingLife) { l.overlap(open, beside, end) })
}

// alter adds DDL: alone, among rows, rolled back, or undone a moment later.
func (g *sharingGenerator) alter() {
	before, earlier := g.catalog, g.statements()
	sql, undo := g.drawDDL()
	switch n := g.random.IntN(100); {
	case n < 8:
		g.catalog = before
		g.run(oneOf(g, "BEGIN; "+sql+"; ROLLBACK", "BEGIN; SAVEPOINT s; "+sql+"; ROLLBACK TO s; "+earlier+"; COMMIT"))
	case n < 20 && undo != "":
		between := g.insertEverywhere()
		g.catalog = before
		g.run(g.transaction(earlier + "; " + sql + "; " + between + "; " + undo))
	case n < 45 && undo != "":
		g.run(sql)
		if g.chance(80) {
			g.run(g.insertEverywhere())
		}
		g.catalog = before
		g.run(undo)
	case n < 50:
		g.run(g.transaction(earlier + "; " + sql + "; " + g.largeStatements()))
	case n < 65:
		g.run(g.transaction(earlier + "; " + sql + "; " + g.insertEverywhere()))
	default:
		g.run(sql)
	}
	g.run(g.insertEverywhere())
}
