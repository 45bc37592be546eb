package lives

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// onPublisher returns a step that runs statements on the publisher, in one transaction.
func onPublisher(sql string, next state) step {
	return step{text: sql, after: next, play: func(l *life) { l.publisher.exec(sql) }}
}

// setUp adds the first step, which creates three publications and subscribes to one or two.
func (g *generator) setUp() {
	first := state{enabled: true, binary: !g.asText && g.chance(20)}
	var statements []string
	for p := range publicationID(3) {
		first.catalog[p] = g.newPublication(table(p) + 1)
		statements = append(statements, createPublication(p, first.catalog[p]))
	}
	if p, value, possible := g.anySetting(); possible && g.chance(40) {
		first.databaseFormat[p] = value
		statements = append(statements, setDefault("DATABASE "+publishedDatabase, p, value))
	}
	first.publications = publicationSet{true, g.chance(50)}
	if first.catalog.clashes(first.publications) {
		first.publications[1] = false
	}
	for t := range table(tableCount) {
		first.tables[t].in = first.catalog.publishes(first.publications, t)
	}
	// The tables are still empty, so nothing needs a copy.
	subscription := fmt.Sprintf("PUBLICATION %s WITH (copy_data = false, binary = %t, streaming = %s",
		first.publications, first.binary, g.anyStreaming())
	g.add(step{
		text:  strings.Join(statements, "\n     ") + "\n     CREATE SUBSCRIPTION " + subscription + ")",
		after: first, renews: true,
		play: func(l *life) {
			l.publisher.exec(strings.Join(statements, "; "))
			// PostgreSQL itself can lose what a subscriber that crashes has applied and not flushed.
			l.subscribe(subscription + ", synchronous_commit = local)")
		},
	})
}

// newPublication draws a publication that has the paced table, a given one, and perhaps others.
func (g *generator) newPublication(own table) publication {
	p := publication{exists: true, actions: allActions}
	p.members[paced].in = true
	for t := paced + 1; t < tableCount; t++ {
		if t == own || g.chance(20) {
			p.members[t] = g.newMember()
		}
	}
	return p
}

func (g *generator) newMember() member {
	if !g.selective || g.version < 15 {
		return member{in: true}
	}
	return member{in: true, filter: rowFilter(g.random.IntN(int(rowFilterCount))), narrow: g.chance(25)}
}

func createPublication(id publicationID, p publication) string {
	tables := []string{"marker"}
	for t, m := range p.members {
		if m.in {
			tables = append(tables, m.clause(table(t)))
		}
	}
	return fmt.Sprintf("CREATE PUBLICATION %s FOR TABLE %s", id, strings.Join(tables, ", "))
}

// createPublication adds a step that creates a publication, unless all exist. The subscriptions may ask for it
// at once, while it is younger than their backlog.
func (g *generator) createPublication() {
	next := g.now()
	for p := range publicationID(publicationCount) {
		if !next.catalog[p].exists {
			next.catalog[p] = g.newPublication(g.anyTable())
			g.add(onPublisher(createPublication(p, next.catalog[p]), next))
			if g.chance(60) {
				g.subscribeTo(p)
			}
			return
		}
	}
}

// alterMember adds a table to a publication, drops it, or gives it another row filter or column list.
func (g *generator) alterMember() {
	next, p, t := g.now(), g.anyPublication(), g.anyTable()
	old, changed := next.catalog[p].members[t], g.newMember()
	if changed == old {
		changed = member{}
	}
	next.catalog[p].members[t] = changed
	if !g.safe(next) {
		return
	}
	var statements []string
	if old.in {
		statements = append(statements, fmt.Sprintf("ALTER PUBLICATION %s DROP TABLE %s", p, t))
	}
	if changed.in {
		statements = append(statements, fmt.Sprintf("ALTER PUBLICATION %s ADD TABLE %s", p, changed.clause(t)))
	}
	g.add(onPublisher(strings.Join(statements, "; "), next))
}

func (g *generator) alterActions() {
	next, p := g.now(), g.anyPublication()
	changed := actions{update: g.chance(50), delete: g.chance(50), truncate: g.chance(50)}
	if g.selective && changed != next.catalog[p].actions {
		next.catalog[p].actions = changed
		g.add(onPublisher(fmt.Sprintf("ALTER PUBLICATION %s SET (publish = '%s')", p, changed), next))
	}
}

// copying reports whether a table's copy may still be under way. A copy's snapshot does not
// see the rows of a table that replaces it, so PostgreSQL itself would lose them.
func (g *generator) copying(t table) bool {
	entry := g.now().tables[t]
	return entry.copied && entry.since > g.lastComparison(len(g.steps))
}

// swapTable replaces a table with a new one that has its name, its rows and its publications.
func (g *generator) swapTable() {
	now, t := g.now(), g.anyTable()
	if g.copying(t) {
		return
	}
	sql := fmt.Sprintf(`ALTER TABLE %[1]s RENAME TO swapped; CREATE TABLE %[1]s (LIKE swapped INCLUDING ALL);
		INSERT INTO %[1]s TABLE swapped; DROP TABLE swapped`, t)
	for id, p := range now.catalog {
		if p.members[t].in {
			sql += fmt.Sprintf("; ALTER PUBLICATION %s ADD TABLE %s", publicationID(id), p.members[t].clause(t))
		}
	}
	swap := onPublisher(sql, now)
	swap.text = fmt.Sprintf("swap %s for a new table of its name", t)
	g.add(swap)
}

func (g *generator) alterTable() {
	next, t := g.now(), g.anyTable()
	switch {
	case g.copying(t):
	case !next.widened[t] && g.chance(50):
		next.widened[t] = true
		const sql = "ALTER TABLE %[1]s ADD extra int; ALTER TABLE %[1]s ALTER extra SET DEFAULT 7"
		g.add(onPublisher(fmt.Sprintf(sql, t), next))
	default:
		sql := pick(g, "VACUUM FULL %s", "ANALYZE %s",
			"CREATE INDEX ON %s (epoch)", "ALTER TABLE %s ALTER version SET NOT NULL")
		g.add(onPublisher(fmt.Sprintf(sql, t), next))
	}
}

// rewriteRows changes rows of earlier epochs, which the writers leave alone.
func (g *generator) rewriteRows() {
	t := g.anyTable()
	sql := pick(g, "TRUNCATE %s",
		"UPDATE %s SET version = version + 100 WHERE id %% 5 = 0", "DELETE FROM %s WHERE id %% 7 = 0")
	rewrite := onPublisher(fmt.Sprintf(sql, t), g.now())
	rewrite.rewrites[t] = true
	g.add(rewrite)
}

// anySetting draws a parameter and a value to be its default on the publisher. DateStyle is not possible with
// typed columns on PostgreSQL 14: that subscriber does not ask for ISO dates, and would misread them as text.
func (g *generator) anySetting() (p parameter, value string, possible bool) {
	p = parameter(g.random.IntN(int(parameterCount)))
	return p, pick(g, parameters[p].values...), p != dateStyle || g.asText || g.version >= 15
}

func setDefault(owner string, p parameter, value string) string {
	return fmt.Sprintf("ALTER %s SET %s = '%s'", owner, parameters[p].name, value)
}

// changeSetting changes a default of the database, of the subscriptions' role or of the relay's, and has the
// subscribers reconnect.
func (g *generator) changeSetting() {
	p, value, possible := g.anySetting()
	if !possible {
		return
	}
	next, owner := g.now(), "ROLE "+harness.Role+" IN DATABASE "+publishedDatabase
	switch g.random.IntN(3) {
	case 0:
		next.databaseFormat[p], owner = value, "DATABASE "+publishedDatabase
	case 1:
		next.roleFormat[p], owner = value, "ROLE "+clientRole+" IN DATABASE "+publishedDatabase
	}
	sql := setDefault(owner, p, value)
	g.add(step{text: sql + "; reconnect", after: next, renews: true, play: func(l *life) {
		l.publisher.exec(sql)
		if next.enabled {
			l.disable()
			l.alterSubscriptions("ENABLE")
		}
	}})
}
