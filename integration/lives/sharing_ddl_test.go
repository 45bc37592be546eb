package lives

import (
	"fmt"
	"strings"
)

// ddl draws a change and makes it in the generator's catalog. It returns its SQL, or nothing if the change is
// impossible. undo, if there is one, brings the catalog back to what it was.
type ddl func(*sharingGenerator) (sql, undo string)

var (
	memberDDL = []ddl{
		(*sharingGenerator).toggleTable, (*sharingGenerator).toggleTable, (*sharingGenerator).toggleSchema,
		(*sharingGenerator).setObjects, (*sharingGenerator).setPublish, (*sharingGenerator).toggleGenerated,
	}
	publicationDDL = []ddl{
		(*sharingGenerator).renamePublication, (*sharingGenerator).swapPublications, (*sharingGenerator).changeOwner,
		(*sharingGenerator).recreatePublication, (*sharingGenerator).dropPublication,
	}
	tableDDL = []ddl{
		(*sharingGenerator).setSchema, (*sharingGenerator).setSchema, (*sharingGenerator).createOrDropTable,
		(*sharingGenerator).createOrDropTable, (*sharingGenerator).renameTable, (*sharingGenerator).renameSchema,
		(*sharingGenerator).toggleLogged, (*sharingGenerator).toggleColumn, (*sharingGenerator).toggleIdentity,
	}
	partitionDDL = []ddl{
		(*sharingGenerator).toggleAttached, (*sharingGenerator).toggleAttached, (*sharingGenerator).toggleViaRoot,
	}
)

const allOperations = "insert, update, delete, truncate"

// shapedColumns are written differently under some display setting, or have a type that is not built in.
var shapedColumns = []string{
	"date DEFAULT '2026-04-03'", "timestamptz DEFAULT '2026-04-03 12:00+00'", `bytea DEFAULT '\x41ff'`,
	"interval DEFAULT '1 day 2 hours'", "float8 DEFAULT 0.1::float8 + 0.2", "date[] DEFAULT '{2026-04-03}'",
	"public.mood DEFAULT 'calm'", "public.birthday DEFAULT '2026-04-03'",
}

// drawDDL returns one of the history's kinds of DDL that PostgreSQL will accept.
func (g *sharingGenerator) drawDDL() (sql, undo string) {
	for before := g.catalog; ; g.catalog = before {
		sql, undo = oneOf(g, g.ddl...)(g)
		if sql == "" || !g.catalog.valid() {
			continue
		}
		refresh := g.refreshLeaves(&before)
		if undo != "" {
			undo += refresh
		}
		return sql + refresh, undo
	}
}

// refreshLeaves returns the statements, if any, that make every walsender look at the leaves again after a change of
// the catalog. Without them a direct stream would depend on when it began.
//
// A walsender keeps what it knows of a leaf when a table above it gets another name or schema. On PostgreSQL 14 it
// also does so across an ATTACH or a DETACH, and can omit the Relation message when a publication gives a leaf
// another root.
func (g *sharingGenerator) refreshLeaves(before *sharingCatalog) string {
	var moved, stale bool
	var leaves []string
	for t := root; t <= leaf2; t++ {
		was, is := before.tables[t], g.catalog.tables[t]
		moved = moved || t.partitioned() && (was.renamed != is.renamed || was.schema != is.schema)
		stale = stale || was.detached != is.detached
		if !t.partitioned() && is.exists {
			leaves = append(leaves, g.catalog.tableName(t))
		}
	}
	for p, now := range g.catalog.publications {
		stale = stale || now != before.publications[p] && (now.viaRoot || before.publications[p].viaRoot)
	}
	switch {
	case moved:
		return "; ALTER TABLE " + strings.Join(leaves, " ALTER n SET DEFAULT 7; ALTER TABLE ") + " ALTER n SET DEFAULT 7"
	case stale && g.version < 15:
		return "; CREATE PUBLICATION refresh FOR TABLE " + strings.Join(leaves, ", ") + "; DROP PUBLICATION refresh"
	}
	return ""
}

func (g *sharingGenerator) drawListing(t tableID) listing {
	l := listing{listed: true}
	percent := g.narrowContested
	if t >= firstPrivate {
		percent = g.narrowPrivate
	}
	if g.chance(percent) {
		l.filter = oneOf(g, "id % 2 = 0", "id % 2 = 1", "id % 3 <> 0")
	}
	if g.chance(percent / 2) {
		l.columns = oneOf(g, "id, part, v", "id, part, v", "id, part, n")
	}
	return l
}

// drawObjects gives a publication new tables and schemas.
func (g *sharingGenerator) drawObjects(p int) {
	state := &g.catalog.publications[p]
	state.tables, state.schemas = [maxTables]listing{}, [schemaCount]bool{}
	for range 1 + g.random.IntN(4) {
		t := g.listable(p)
		state.tables[t] = g.drawListing(t)
	}
	if g.version >= 15 && g.chance(g.wide) {
		state.schemas[g.random.IntN(schemaCount)] = true
	}
}

func (g *sharingGenerator) drawPublication(p int) {
	for {
		state := &g.catalog.publications[p]
		*state = publicationState{exists: true, publish: allOperations, allTables: g.chance(g.wide / 2)}
		state.viaRoot = g.chance(g.viaRoot)
		state.generated = g.version >= 18 && g.chance(5)
		if g.chance(g.fewerOperations) {
			state.publish = g.drawOperations()
		}
		if !state.allTables {
			g.drawObjects(p)
		}
		if g.catalog.valid() {
			return
		}
	}
}

func (g *sharingGenerator) drawOperations() string {
	return oneOf(g, "insert", "insert, update", "insert, delete", "update, delete", "insert, update, delete",
		"insert, truncate", "truncate", "", allOperations)
}

// listable returns a table that publication p may list.
func (g *sharingGenerator) listable(p int) tableID {
	if g.chance(30) {
		return firstPrivate + tableID(p)
	}
	return oneOf(g, lasting, ordinary, identified, computed, lasting, ordinary, root, root, branch, leaf0, leaf1)
}

// alterable returns a publication that exists, and the beginning of a statement that alters it.
func (g *sharingGenerator) alterable() (p int, state *publicationState, alter string) {
	for {
		p = g.random.IntN(g.publications)
		if g.catalog.publications[p].exists {
			return p, &g.catalog.publications[p], "ALTER PUBLICATION " + g.catalog.publicationName(p)
		}
	}
}

func (g *sharingGenerator) toggleTable() (sql, undo string) {
	p, _, _ := g.alterable()
	return g.toggleListing(p, g.listable(p))
}

func (g *sharingGenerator) toggleListing(p int, t tableID) (sql, undo string) {
	l, alter := &g.catalog.publications[p].tables[t], "ALTER PUBLICATION "+g.catalog.publicationName(p)
	drop := alter + " DROP TABLE " + g.catalog.tableName(t)
	if l.listed {
		undo = alter + " ADD TABLE " + g.catalog.entry(t, *l)
		*l = listing{}
		return drop, undo
	}
	*l = g.drawListing(t)
	return alter + " ADD TABLE " + g.catalog.entry(t, *l), drop
}

// flip inverts a fact, and returns the statement that does so and the one that undoes it.
func flip(fact *bool, makeTrue, makeFalse string) (sql, undo string) {
	*fact = !*fact
	if *fact {
		return makeTrue, makeFalse
	}
	return makeFalse, makeTrue
}

func (g *sharingGenerator) toggleSchema() (sql, undo string) {
	if g.version < 15 {
		return "", ""
	}
	_, state, alter := g.alterable()
	s := g.random.IntN(schemaCount)
	object := " TABLES IN SCHEMA " + g.catalog.schemaName(s)
	return flip(&state.schemas[s], alter+" ADD"+object, alter+" DROP"+object)
}

func (g *sharingGenerator) setObjects() (sql, undo string) {
	p, _, alter := g.alterable()
	if before := g.catalog.objects(p); before != "" {
		undo = alter + " SET " + before
	}
	g.drawObjects(p)
	return alter + " SET " + g.catalog.objects(p), undo
}

func (g *sharingGenerator) setPublish() (sql, undo string) {
	_, state, alter := g.alterable()
	undo = fmt.Sprintf("%s SET (publish = '%s')", alter, state.publish)
	state.publish = g.drawOperations()
	return fmt.Sprintf("%s SET (publish = '%s')", alter, state.publish), undo
}

func (g *sharingGenerator) toggleViaRoot() (sql, undo string) {
	_, state, alter := g.alterable()
	alter += " SET (publish_via_partition_root = "
	return flip(&state.viaRoot, alter+"true)", alter+"false)")
}

func (g *sharingGenerator) toggleGenerated() (sql, undo string) {
	if g.version < 18 {
		return "", ""
	}
	_, state, alter := g.alterable()
	alter += " SET (publish_generated_columns = "
	return flip(&state.generated, alter+"stored)", alter+"none)")
}

func (g *sharingGenerator) changeOwner() (sql, undo string) {
	_, _, alter := g.alterable()
	return alter + " OWNER TO " + otherOwner, alter + " OWNER TO CURRENT_USER"
}

// vacate notes that a publication's name may stand for nothing at some point of this step. It returns false if a
// consumer needs the name to stay.
func (g *sharingGenerator) vacate(p int) bool {
	if p == 0 || g.awaited(p) {
		return false
	}
	g.vacated[p] = len(g.steps)
	return true
}

func (g *sharingGenerator) renamePublication() (sql, undo string) {
	p, state, _ := g.alterable()
	if !g.vacate(p) {
		return "", ""
	}
	const rename = "ALTER PUBLICATION p%d%s RENAME TO p%[1]d%[3]s"
	return flip(&state.renamed, fmt.Sprintf(rename, p, "", suffix(true)), fmt.Sprintf(rename, p, suffix(true), ""))
}

func (g *sharingGenerator) swapPublications() (sql, undo string) {
	p, one, _ := g.alterable()
	q, other, _ := g.alterable()
	if p == q || one.renamed || other.renamed || !g.vacate(p) || !g.vacate(q) {
		return "", ""
	}
	*one, *other = *other, *one
	sql = fmt.Sprintf("ALTER PUBLICATION p%[1]d RENAME TO swapped; ALTER PUBLICATION p%[2]d RENAME TO p%[1]d; "+
		"ALTER PUBLICATION swapped RENAME TO p%[2]d", p, q)
	return sql, sql
}

// recreatePublication also creates one that an earlier step has dropped.
func (g *sharingGenerator) recreatePublication() (sql, undo string) {
	p := g.random.IntN(g.publications)
	if !g.vacate(p) {
		return "", ""
	}
	drop := "DROP PUBLICATION IF EXISTS " + g.catalog.publicationName(p) + "; "
	if g.catalog.publications[p].exists {
		undo = fmt.Sprintf("DROP PUBLICATION p%d; %s", p, g.catalog.createPublication(p))
	}
	g.drawPublication(p)
	return drop + g.catalog.createPublication(p), undo
}

func (g *sharingGenerator) dropPublication() (sql, undo string) {
	p, state, _ := g.alterable()
	if !g.vacate(p) {
		return "", ""
	}
	sql, undo = "DROP PUBLICATION "+g.catalog.publicationName(p), g.catalog.createPublication(p)
	*state = publicationState{}
	return sql, undo
}

// alterableTable returns a table that exists, and the beginning of a statement that alters it.
func (g *sharingGenerator) alterableTable() (t tableID, state *tableState, alter string) {
	t = g.anyTable()
	return t, &g.catalog.tables[t], "ALTER TABLE " + g.catalog.tableName(t)
}

func (g *sharingGenerator) setSchema() (sql, undo string) {
	t, state, alter := g.alterableTable()
	before := g.catalog.schemaName(state.schema)
	state.schema = (state.schema + 1 + g.random.IntN(schemaCount-1)) % schemaCount
	return alter + " SET SCHEMA " + g.catalog.schemaName(state.schema),
		"ALTER TABLE " + g.catalog.tableName(t) + " SET SCHEMA " + before
}

func (g *sharingGenerator) renameTable() (sql, undo string) {
	t, state, alter := g.alterableTable()
	before := fmt.Sprint(t, suffix(state.renamed))
	state.renamed = !state.renamed
	return fmt.Sprint(alter, " RENAME TO ", t, suffix(state.renamed)),
		"ALTER TABLE " + g.catalog.tableName(t) + " RENAME TO " + before
}

func (g *sharingGenerator) renameSchema() (sql, undo string) {
	if g.version < 15 {
		return "", ""
	}
	s := 1 + g.random.IntN(schemaCount-1)
	const rename = "ALTER SCHEMA s%d%s RENAME TO s%[1]d%[3]s"
	return flip(&g.catalog.schemasRenamed[s],
		fmt.Sprintf(rename, s, "", suffix(true)), fmt.Sprintf(rename, s, suffix(true), ""))
}

func (g *sharingGenerator) createOrDropTable() (sql, undo string) {
	t := oneOf(g, ordinary, identified, computed, leaf0, leaf2, firstPrivate+tableID(g.random.IntN(g.publications)))
	state := &g.catalog.tables[t]
	if state.exists {
		sql = "DROP TABLE " + g.catalog.tableName(t)
		*state = tableState{}
		for p := range g.catalog.publications {
			g.catalog.publications[p].tables[t] = listing{}
		}
		if g.chance(30) {
			return sql, ""
		}
		sql += "; "
	}
	g.drawTable(t)
	return sql + g.catalog.createTable(t), ""
}

func (g *sharingGenerator) drawTable(t tableID) {
	state := tableState{exists: true, schema: g.random.IntN(schemaCount)}
	// A walsender of PostgreSQL 14 can crash where it converts a leaf's row for the root, beside DDL or a TRUNCATE.
	state.reversed = t == leaf1 && g.version >= 15
	if t.inTree() && t != root {
		state.extra = g.catalog.tables[root].extra
	} else if g.chance(g.shaped) {
		state.extra = oneOf(g, shapedColumns...)
	}
	g.catalog.tables[t] = state
}

func (g *sharingGenerator) toggleLogged() (sql, undo string) {
	t, state, alter := g.alterableTable()
	if t.inTree() || t == lasting {
		return "", ""
	}
	return flip(&state.unlogged, alter+" SET UNLOGGED", alter+" SET LOGGED")
}

func (g *sharingGenerator) toggleColumn() (sql, undo string) {
	t, state, alter := g.alterableTable()
	if t.inTree() {
		return "", ""
	}
	drop, before := alter+" DROP extra", state.extra
	if before != "" {
		state.extra = ""
		return drop, alter + " ADD extra " + before
	}
	state.extra = oneOf(g, shapedColumns...)
	return alter + " ADD extra " + state.extra, drop
}

func (g *sharingGenerator) toggleIdentity() (sql, undo string) {
	state := &g.catalog.tables[identified]
	if !state.exists {
		return "", ""
	}
	alter := "ALTER TABLE " + g.catalog.tableName(identified) + " REPLICA IDENTITY "
	return flip(&state.fullIdentity, alter+"FULL", alter+"DEFAULT")
}

func (g *sharingGenerator) toggleAttached() (sql, undo string) {
	t := oneOf(g, branch, leaf0, leaf1, leaf2)
	if !g.catalog.tables[t].exists {
		return "", ""
	}
	detach := fmt.Sprintf("ALTER TABLE %s DETACH PARTITION %s",
		g.catalog.tableName(partitions[t].parent), g.catalog.tableName(t))
	return flip(&g.catalog.tables[t].detached, detach, g.catalog.attach(t))
}
