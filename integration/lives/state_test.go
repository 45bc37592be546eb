package lives

import (
	"cmp"
	"fmt"
	"strings"
)

const (
	tableCount       = 5
	publicationCount = 5
)

// table is one of t0 to t4.
type table int

// paced is the table that is in every publication, with all its rows and columns. Its trigger can slow a subscriber.
const paced table = 0

func (t table) String() string { return fmt.Sprint("t", int(t)) }

// publicationID is one of a to e.
type publicationID int

func (p publicationID) String() string { return string(rune('a' + p)) }

// publicationSet says which publications a client asks for.
type publicationSet [publicationCount]bool

func (set publicationSet) String() string {
	var names []string
	for p, in := range set {
		if in {
			names = append(names, publicationID(p).String())
		}
	}
	return strings.Join(names, ",")
}

// rowFilter is a row filter on the primary key, so no UPDATE moves a row across it.
type rowFilter int

const (
	allRows rowFilter = iota
	evenRows
	thirdRows
	rowFilterCount
)

// passes reports whether the filter lets a row through.
func (f rowFilter) passes(id int) bool { return id%(int(f)+1) == 0 }

// member is a table's entry in a publication.
type member struct {
	in     bool
	filter rowFilter
	// narrow says that the entry has a column list, which leaves out the columns secret and extra.
	narrow bool
}

// clause returns the table as CREATE and ALTER PUBLICATION name it.
func (m member) clause(t table) string {
	clause := t.String()
	if m.narrow {
		clause += " (id, epoch, writer, version, day, moment, bytes)"
	}
	if m.filter != allRows {
		clause += fmt.Sprintf(" WHERE (id %% %d = 0)", m.filter+1)
	}
	return clause
}

// actions are what a publication publishes beside INSERT, which the markers need.
type actions struct{ update, delete, truncate bool }

var allActions = actions{update: true, delete: true, truncate: true}

// String returns the value of the option publish.
func (a actions) String() string {
	text := "insert"
	if a.update {
		text += ", update"
	}
	if a.delete {
		text += ", delete"
	}
	if a.truncate {
		text += ", truncate"
	}
	return text
}

type publication struct {
	exists  bool
	actions actions
	members [tableCount]member
}

// catalog is the publisher's publications at one time.
type catalog [publicationCount]publication

// publishes reports whether any publication of a set has the table.
func (c catalog) publishes(set publicationSet, t table) bool {
	for p, in := range set {
		if in && c[p].members[t].in {
			return true
		}
	}
	return false
}

// clashes reports whether a set has two column lists for one table, which PostgreSQL refuses.
func (c catalog) clashes(set publicationSet) bool {
	for t := range tableCount {
		lists := map[bool]bool{}
		for p, in := range set {
			if m := c[p].members[t]; in && m.in {
				lists[m.narrow] = true
			}
		}
		if len(lists) > 1 {
			return true
		}
	}
	return false
}

// parameter is a setting that changes how values are written.
type parameter int

const (
	dateStyle parameter = iota
	timeZone
	byteaOutput
	parameterCount
)

var parameters = [parameterCount]struct {
	name   string
	values []string
}{
	dateStyle:   {"DateStyle", []string{"SQL,DMY", "German"}},
	timeZone:    {"TimeZone", []string{"Asia/Tokyo", "America/Lima"}},
	byteaOutput: {"bytea_output", []string{"escape"}},
}

// format has a value for each parameter. An empty value means that the parameter is not set.
type format [parameterCount]string

// subscribed is a table's entry in pg_subscription_rel.
type subscribed struct {
	in bool
	// since is the step that added the table, and copied is that step's copy_data.
	since  int
	copied bool
}

// state is what the steps so far have made of the publisher and of both subscriptions.
// It holds no pointers, so an assignment copies it.
type state struct {
	catalog catalog
	// databaseFormat and roleFormat are the defaults of the published database and of the subscriptions' role.
	databaseFormat, roleFormat format
	// widened says which tables have got the column extra on the publisher.
	widened [tableCount]bool

	publications publicationSet
	tables       [tableCount]subscribed
	// stale says which tables have left the subscriptions and still have their rows there.
	stale [tableCount]bool

	enabled, slow, paused bool
	binary, localOnly     bool
}

// format returns the settings that a new connection of a subscription gets.
func (s state) format() (f format) {
	for p := range f {
		f[p] = cmp.Or(s.roleFormat[p], s.databaseFormat[p])
	}
	return f
}
