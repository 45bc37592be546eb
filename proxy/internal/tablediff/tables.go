package tablediff

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// maxTables is the most tables of one subscription.
const maxTables = 100_000

// Subscription is a row of pg_subscription.
type Subscription struct {
	OID          uint32
	Name         string
	Publications []string
	Enabled      bool
	Failover     bool
	// NoOrigin is origin = none.
	NoOrigin bool
}

// SubscriptionsOf returns the subscriptions of the session's database that name a slot.
func (s *Session) SubscriptionsOf(ctx context.Context, slot protocol.SlotName) ([]Subscription, error) {
	failover, noOrigin := "false", "false"
	if s.major() >= 16 {
		noOrigin = "suborigin = 'none'"
	}
	if s.major() >= 17 {
		failover = "subfailover"
	}
	return Records[Subscription](ctx, s, `SELECT oid::int8, subname AS name, subpublications AS publications,
		subenabled AS enabled, %s AS failover, %s AS noorigin FROM pg_subscription
		WHERE subslotname = %s AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())`,
		failover, noOrigin, protocol.QuoteText(string(slot)))
}

func (s *Session) major() int { return upstream.MajorVersion(s.conn.ParameterStatus("server_version")) }

// Table is a published table, with its copy on the subscriber.
type Table struct {
	Name protocol.QualifiedName
	// Problem says why it cannot be compared. Unsubscribed says that the subscription does not apply it yet, and so does
	// not fail for that.
	Problem      string
	Unsubscribed bool
	feedback.Replicated

	// key and rest are the published columns. A table without a key has them all as its key.
	key, rest []column
	keyless   bool
	// own are the subscriber's further columns that can be written.
	own []string
	// source and target are for a FROM clause, and filter is the primary's WHERE clause.
	source, target, filter string
	// inserted and updated select the primary's rows whose inserts and updates are published.
	inserted, updated string
	// recoded says that text has other bytes on the subscriber, and narrow that it can have characters there which the
	// primary's encoding lacks.
	recoded, narrow bool
}

// column is a published one. Its number names it in the temporary table.
type column struct {
	number       int
	ours, theirs attribute
}

type attribute struct {
	Name string
	// Type is that of the values, also for a domain. BuiltIn says that it is in pg_catalog.
	Type                      string
	BuiltIn, Generated, Fixed bool
	Readable                  bool
	// InKey is set for the replica identity, or else the primary key.
	InKey bool
}

// relation is a table as one server describes it.
type relation struct {
	Schema, Name string
	Partitioned  bool
	Attributes   []attribute
	// The fields of a published table. Listed is nil if all columns are. Filter selects the published rows, and Inserted
	// and Updated those whose inserts and updates are published. Those three need not be UTF-8.
	feedback.Replicated
	Filter, Inserted, Updated []byte
	Listed                    []string
	// State is a subscribed table's srsubstate.
	State string
}

func (r relation) name() protocol.QualifiedName {
	return protocol.QualifiedName{Schema: r.Schema, Name: r.Name}
}

// from names the rows that replication writes: those of partitions, and not those of tables that inherit.
func (r relation) from() string {
	if r.Partitioned {
		return r.name().Quoted()
	}
	return "ONLY " + r.name().Quoted()
}

// describe is the select list for the table c in the schema n.
const describe = `n.nspname AS schema, c.relname AS name, c.relkind = 'p' AS partitioned, (
	SELECT json_agg(json_build_object('Name', attname, 'BuiltIn', b.typnamespace = 'pg_catalog'::regnamespace,
		'Type', format_type(b.oid, CASE t.typtype WHEN 'd' THEN t.typtypmod ELSE atttypmod END),
		'Generated', attgenerated <> '', 'Fixed', attidentity = 'a',
		'Readable', has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, attnum, 'SELECT'),
		'InKey', attnum = ANY ((SELECT indkey[0:indnkeyatts - 1] FROM pg_index
			WHERE indrelid = c.oid AND (indisreplident OR indisprimary) ORDER BY indisreplident DESC LIMIT 1)::int2[]))
		ORDER BY attnum)
	FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
		JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
	WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS attributes`

// publishedQuery goes through JSON, since PostgreSQL 14 has neither filters nor column lists. A partition whose
// ancestor is published too comes under that one's name. Deletes count as published only if they are for each filter.
const publishedQuery = `WITH listed AS (
		SELECT c.oid, bool_or(pubinsert) AS insert, bool_or(pubupdate) AS update,
			coalesce(bool_or(pubdelete AND j ->> 'rowfilter' IS NULL)
				OR array_agg(j ->> 'rowfilter') FILTER (WHERE pubdelete) @> array_agg(j ->> 'rowfilter'), false) AS delete,
			bool_or(pubtruncate) AS truncate, (array_agg(j -> 'attnames'))[1] AS listed,
			CASE WHEN bool_and(j ->> 'rowfilter' IS NOT NULL) THEN string_agg(passes, ' OR ') END AS filter,
			string_agg(passes, ' OR ') FILTER (WHERE pubinsert) AS inserted,
			string_agg(passes, ' OR ') FILTER (WHERE pubupdate) AS updated
		FROM pg_publication_tables t JOIN pg_publication USING (pubname) JOIN pg_namespace n ON n.nspname = t.schemaname
			JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename, to_jsonb(t) j,
			coalesce('(' || (j ->> 'rowfilter') || ')', 'true') passes
		WHERE pubname IN (%s) GROUP BY c.oid)
	SELECT ` + describe + `, l.insert, l.update, l.delete, l.truncate, l.listed,
		encode(convert_to(l.filter, pg_client_encoding()), 'base64') AS filter,
		encode(convert_to(l.inserted, pg_client_encoding()), 'base64') AS inserted,
		encode(convert_to(l.updated, pg_client_encoding()), 'base64') AS updated
	FROM listed l JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE NOT c.relispartition OR NOT EXISTS (
		SELECT FROM pg_partition_ancestors(c.oid) a JOIN listed above ON above.oid = a.relid WHERE a.relid <> c.oid)
	LIMIT %d`

// subscribedQuery takes a table for shared if another subscription has it, or any table of its partition tree.
const subscribedQuery = `WITH others AS (
		SELECT coalesce(pg_partition_root(srrelid)::oid, srrelid) AS root, srrelid FROM pg_subscription_rel
		WHERE srsubid <> %[1]d)
	SELECT ` + describe + `, srsubstate AS state, EXISTS (SELECT FROM others o
		WHERE o.root = coalesce(pg_partition_root(c.oid)::oid, c.oid) AND (o.srrelid = c.oid
			OR o.srrelid IN (SELECT relid FROM pg_partition_ancestors(c.oid))
			OR c.oid IN (SELECT relid FROM pg_partition_ancestors(o.srrelid)))) AS shared
	FROM pg_subscription_rel JOIN pg_class c ON c.oid = srrelid JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE srsubid = %[1]d`

// Tables returns the tables that a subscription's publications have, by name. If some are named, it returns only those.
// ahead says that the stream is going to begin after all finished copies, so that their tables count as ready.
func (p Pair) Tables(
	ctx context.Context, sub Subscription, named []protocol.QualifiedName, ahead bool,
) ([]*Table, error) {
	published, err := p.Primary.published(ctx, sub.Publications)
	if err != nil {
		return nil, err
	}
	subscribed, err := Records[relation](ctx, p.Subscriber, subscribedQuery, sub.OID)
	if err != nil {
		return nil, err
	}
	copies := map[protocol.QualifiedName]relation{}
	for _, r := range subscribed {
		if ahead && r.State == "s" {
			r.State = "r"
		}
		copies[r.name()] = r
	}
	var tables []*Table
	ours, theirs := p.Primary.encoding(), p.Subscriber.encoding()
	for _, r := range published {
		t := match(r, copies[r.name()])
		t.recoded = ours != theirs && ours != sqlASCII && theirs != sqlASCII
		t.narrow = ours != theirs && ours != sqlASCII && (ours != "UTF8" || theirs == sqlASCII)
		tables = append(tables, t)
	}
	slices.SortFunc(tables, func(a, b *Table) int { return cmp.Compare(a.Name.String(), b.Name.String()) })
	return choose(tables, named)
}

func (s *Session) published(ctx context.Context, publications []string) ([]relation, error) {
	names := list(publications, protocol.QuoteText)
	absent, err := s.Value(ctx, "SELECT unnest(ARRAY[%s]) EXCEPT SELECT pubname FROM pg_publication", names)
	if absent != "" {
		err = protocol.Errorf(protocol.UndefinedObject, "publication %q does not exist on the primary", absent)
	}
	if err != nil {
		return nil, err
	}
	published, err := Records[relation](ctx, s, publishedQuery, names, maxTables+1)
	if len(published) > maxTables {
		err = protocol.Errorf(protocol.ProgramLimitExceeded, "the publications have more than %d tables", maxTables)
	}
	for i, r := range published {
		published[i].Attributes = slices.DeleteFunc(r.Attributes, func(a attribute) bool {
			sent := (r.Listed == nil || slices.Contains(r.Listed, a.Name)) && (!a.Generated || s.major() >= 18)
			if !sent && a.InKey {
				published[i].State = partialKey
			}
			return !sent
		})
	}
	return published, err
}

// partialKey is the State of a published table whose key has a column that is not published.
const partialKey = "partial key"

// match pairs a published table with the subscriber's, which is zero if the subscription lacks it.
func match(ours, theirs relation) *Table {
	t := &Table{
		Name: ours.name(), Replicated: ours.Replicated, source: ours.from(), target: theirs.from(),
		filter: cmp.Or(string(ours.Filter), "true"), Unsubscribed: theirs.State != "r",
		inserted: cmp.Or(string(ours.Inserted), "false"), updated: cmp.Or(string(ours.Updated), "false"),
	}
	t.Shared = theirs.Shared
	switch theirs.State {
	case "r":
	case "":
		t.Problem = "the subscription does not have it; run ALTER SUBSCRIPTION ... REFRESH PUBLICATION"
		return t
	default:
		t.Problem = "its initial copy has not ended, or is ahead of the stream"
		return t
	}
	t.keyless = ours.State == partialKey ||
		!slices.ContainsFunc(ours.Attributes, func(a attribute) bool { return a.InKey })
	for number, a := range ours.Attributes {
		i := slices.IndexFunc(theirs.Attributes, func(b attribute) bool { return b.Name == a.Name })
		switch {
		case i < 0 || theirs.Attributes[i].Generated:
			t.Problem = fmt.Sprintf("the subscriber has no column %q that can be written", a.Name)
		case !a.Readable:
			t.Problem = "the relay's role may not read it on the primary; grant it SELECT, or pg_read_all_data"
		case !theirs.Attributes[i].Readable:
			t.Problem = "the role in the connection string may not read it on the subscriber"
		case a.InKey || t.keyless:
			t.key = append(t.key, column{number: number, ours: a, theirs: theirs.Attributes[i]})
		default:
			t.rest = append(t.rest, column{number: number, ours: a, theirs: theirs.Attributes[i]})
		}
	}
	for _, b := range theirs.Attributes {
		if !b.Generated && !slices.ContainsFunc(ours.Attributes, func(a attribute) bool { return a.Name == b.Name }) {
			t.own = append(t.own, b.Name)
		}
	}
	return t
}

// choose returns the tables that some names select, or all if there are no names.
func choose(tables []*Table, named []protocol.QualifiedName) ([]*Table, error) {
	if len(named) == 0 {
		return tables, nil
	}
	chosen := map[*Table]bool{}
	for _, name := range named {
		fits := slices.DeleteFunc(slices.Clone(tables), func(t *Table) bool { return !name.Selects(t.Name) })
		exact := slices.DeleteFunc(slices.Clone(fits), func(t *Table) bool {
			return t.Name.Name != name.Name || name.Schema != "" && t.Name.Schema != name.Schema
		})
		if len(exact) > 0 {
			fits = exact
		}
		switch len(fits) {
		case 0:
			return nil, protocol.Errorf(protocol.UndefinedObject, "the subscription's publications have no table %s", name).
				WithHint("A partition goes by the name that it is published under.")
		case 1:
			chosen[fits[0]] = true
		default:
			return nil, protocol.Errorf(protocol.InvalidParameterValue, "%s may mean %s or %s", name, fits[0].Name, fits[1].Name)
		}
	}
	return slices.DeleteFunc(tables, func(t *Table) bool { return !chosen[t] }), nil
}

func (t *Table) columns() []column { return slices.Concat(t.key, t.rest) }

// name is the column's own, and staged that in the temporary table.
func (c column) name() string   { return protocol.QuoteIdentifier(c.ours.Name) }
func (c column) staged() string { return fmt.Sprint("c", c.number) }
