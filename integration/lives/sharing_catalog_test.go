package lives

import (
	"fmt"
	"strings"
)

// tableID names a table of a sharing history, whatever it is called at the moment.
type tableID int

// Any publication can have the tables before firstPrivate. The table firstPrivate+p is listed only by publication p.
const (
	// lasting is never dropped.
	lasting tableID = iota
	ordinary
	// identified is the one whose replica identity changes. No column list names it, as that would forbid updates.
	identified
	// computed has a generated column.
	computed
	root
	branch
	leaf0
	leaf1
	leaf2
	firstPrivate

	maxPublications = 9
	maxTables       = firstPrivate + maxPublications
)

// partitions has each partition's place in the tree. The column part of a leaf's rows has the leaf's number.
var partitions = map[tableID]struct {
	parent tableID
	bound  string
}{branch: {root, "1, 2"}, leaf0: {root, "0"}, leaf1: {branch, "1"}, leaf2: {branch, "2"}}

func (t tableID) partitioned() bool { return t == root || t == branch }
func (t tableID) inTree() bool      { return root <= t && t <= leaf2 }

func (t tableID) String() string {
	if t >= firstPrivate {
		return fmt.Sprint("own", int(t-firstPrivate))
	}
	return [...]string{"lasting", "ordinary", "identified", "computed", "root", "branch", "leaf0", "leaf1", "leaf2"}[t]
}

// schemaCount includes public, which has the number 0.
const schemaCount = 3

type tableState struct {
	exists, renamed, detached, unlogged, fullIdentity bool
	schema                                            int
	// reversed says that the columns have another order than the root's.
	reversed bool
	// extra is the definition of a further column, or empty.
	extra string
}

// listing is a table's entry in a publication.
type listing struct {
	listed          bool
	columns, filter string
}

type publicationState struct {
	exists, renamed, allTables, viaRoot, generated bool
	publish                                        string
	tables                                         [maxTables]listing
	schemas                                        [schemaCount]bool
}

// sharingCatalog is as much of the publisher's catalog as it takes to write valid SQL. It predicts no stream: the
// direct slots do that. Assignment copies it.
type sharingCatalog struct {
	tables         [maxTables]tableState
	publications   [maxPublications]publicationState
	schemasRenamed [schemaCount]bool
}

func suffix(renamed bool) string {
	if renamed {
		return "_renamed"
	}
	return ""
}

func (c *sharingCatalog) schemaName(s int) string {
	if s == 0 {
		return "public"
	}
	return fmt.Sprint("s", s, suffix(c.schemasRenamed[s]))
}

func (c *sharingCatalog) tableName(t tableID) string {
	return fmt.Sprint(c.schemaName(c.tables[t].schema), ".", t, suffix(c.tables[t].renamed))
}

func (c *sharingCatalog) publicationName(p int) string {
	return fmt.Sprint("p", p, suffix(c.publications[p].renamed))
}

// top returns the highest table through which a row can be written into t.
func (c *sharingCatalog) top(t tableID) tableID {
	if place, is := partitions[t]; is && !c.tables[t].detached {
		return c.top(place.parent)
	}
	return t
}

func (c *sharingCatalog) createTable(t tableID) string {
	columns := "id int, part int, v text, n int DEFAULT 7"
	if c.tables[t].reversed {
		columns = "n int DEFAULT 7, v text, part int, id int"
	}
	if t == computed {
		columns += ", twice int GENERATED ALWAYS AS (n * 2) STORED"
	}
	if extra := c.tables[t].extra; extra != "" {
		columns += ", extra " + extra
	}
	sql := fmt.Sprintf("CREATE TABLE %s (%s, PRIMARY KEY (id, part))", c.tableName(t), columns)
	if t.partitioned() {
		sql += " PARTITION BY LIST (part)"
	}
	if t.inTree() && t != root {
		sql += "; " + c.attach(t)
	}
	return sql
}

func (c *sharingCatalog) attach(t tableID) string {
	place := partitions[t]
	return fmt.Sprintf("ALTER TABLE %s ATTACH PARTITION %s FOR VALUES IN (%s)",
		c.tableName(place.parent), c.tableName(t), place.bound)
}

func (c *sharingCatalog) entry(t tableID, l listing) string {
	entry := c.tableName(t)
	if l.columns != "" {
		entry += " (" + l.columns + ")"
	}
	if l.filter != "" {
		entry += " WHERE (" + l.filter + ")"
	}
	return entry
}

// objects returns a publication's tables and schemas as CREATE and ALTER PUBLICATION take them. It may be empty.
func (c *sharingCatalog) objects(p int) string {
	var objects []string
	keyword := "TABLE "
	for t, l := range c.publications[p].tables {
		if l.listed {
			objects, keyword = append(objects, keyword+c.entry(tableID(t), l)), ""
		}
	}
	for s, in := range c.publications[p].schemas {
		if in {
			objects = append(objects, "TABLES IN SCHEMA "+c.schemaName(s))
		}
	}
	return strings.Join(objects, ", ")
}

func (c *sharingCatalog) createPublication(p int) string {
	state, sql := c.publications[p], "CREATE PUBLICATION "+c.publicationName(p)
	if state.allTables {
		sql += " FOR ALL TABLES"
	} else if objects := c.objects(p); objects != "" {
		sql += " FOR " + objects
	}
	options := fmt.Sprintf("publish = '%s'", state.publish)
	if state.viaRoot {
		options += ", publish_via_partition_root"
	}
	if state.generated {
		options += ", publish_generated_columns = stored"
	}
	return sql + " WITH (" + options + ")"
}

// valid reports whether PostgreSQL accepts all publications as they are.
func (c *sharingCatalog) valid() bool {
	for _, p := range c.publications {
		hasSchema := p.schemas != [schemaCount]bool{}
		if p.allTables && hasSchema {
			return false
		}
		for t, l := range p.tables {
			narrowed := l.columns != "" || l.filter != ""
			switch {
			case !l.listed:
			case p.allTables, !c.tables[t].exists, c.tables[t].unlogged,
				narrowed && tableID(t).partitioned() && !p.viaRoot,
				l.columns != "" && (hasSchema || tableID(t) == identified):
				return false
			}
		}
	}
	return true
}
