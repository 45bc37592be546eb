package overlay

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// storedLifetime is how long a name that has been looked up is not looked up again.
	storedLifetime = 10 * time.Second
	// maxNames bounds the names that are remembered for a database, and for a session's own definitions.
	maxNames = 4096
	// maxDatabases bounds the databases that names are remembered for.
	maxDatabases = 256
)

// slotsPattern matches the views and functions whose results would lack the relay's slots or consumers. It means the
// same as a regular expression of Go and of PostgreSQL.
const slotsPattern = `(pg_replication_slots|pg_stat_replication|pg_get_replication_slots|pg_replication_slot_advance|` +
	`pg_drop_replication_slot|pg_(create|copy)_(physical|logical)_replication_slot)`

var slotNames = regexp.MustCompile(`(?i)\b` + slotsPattern + `\b`)

// objectKind says how an object's code comes to run. The values are those of storedQuery.
type objectKind string

const (
	// kindCalled is a function or a procedure, and kindRead is a view.
	kindCalled objectKind = "called"
	kindRead   objectKind = "read"
	// kindWritten is a relation with triggers, or a materialized view.
	kindWritten objectKind = "written"
)

// object names a function, procedure or relation that may run stored code. schema is empty if the SQL does not
// qualify the name.
type object struct {
	schema, name string
	kind         objectKind
}

// definition is an object that a CREATE defines, with the text after its name. The object's schema is left empty.
type definition struct {
	object
	body string
}

// use says what an object's code does with slots, directly or through other objects. A higher value is stricter.
type use int

const (
	harmless use = iota
	// readsChanges is code that gets or peeks at a slot's changes. That works for a slot on the upstream, and the server
	// itself fails it for a slot in the relay: see explainMissing.
	readsChanges
	usesSlots
)

var codeReference = regexp.MustCompile(
	`(?i)(?:\b(into|update|delete\s+from)\s+|\b(from|join|table)\s+)?(?:"?(\w+)"?\.)?"?(\w+)"?(\s*\()?`)

// referencesIn returns the objects that code in any language seems to call, read or write.
func referencesIn(code string) (references []object) {
	for _, m := range codeReference.FindAllStringSubmatch(code, -1) {
		o := object{schema: m[3], name: m[4]}
		switch {
		case m[1] != "":
			o.kind = kindWritten
		case m[5] != "":
			o.kind = kindCalled
		case m[2] != "":
			o.kind = kindRead
		default:
			continue
		}
		folded := object{schema: strings.ToLower(o.schema), name: strings.ToLower(o.name), kind: o.kind}
		references = append(references, o, folded)
	}
	return references
}

// storedQuery finds the users' functions, views and triggers that name a slot view or function, directly or through
// others. It searches their stored text and trees, since deparsing would wait for locks.
//
// A row has the object's schema, name and kind, whether it uses slots rather than only reading changes, and whether
// it is shadowed. A name is shadowed if, without a schema, it means something built into PostgreSQL. That keeps one
// role's function named count from having everybody's count(*) refused.
const storedQuery = `SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL standard_conforming_strings = on;
	SET LOCAL jit = off;
	WITH RECURSIVE code AS MATERIALIZED (
		SELECT 'called' AS kind, oid, pronamespace AS schema, proname AS name, lower(prosrc) AS source,
			coalesce(prosqlbody::text, '') AS tree
		FROM pg_proc WHERE oid >= 16384
		UNION ALL SELECT CASE WHEN relkind = 'v' AND ev_type = '1' THEN 'read' ELSE 'written' END,
			c.oid, relnamespace, relname, '', ev_action::text
		FROM pg_class c JOIN pg_rewrite ON ev_class = c.oid WHERE c.oid >= 16384
		UNION ALL SELECT 'written', c.oid, relnamespace, relname, '', ':funcid ' || tgfoid || ' '
		FROM pg_class c JOIN pg_trigger ON tgrelid = c.oid WHERE tgfoid >= 16384),
	builtin AS MATERIALIZED (
		SELECT 'called' AS kind, oid, proname AS name FROM pg_proc WHERE oid < 16384
		UNION ALL SELECT 'read', oid, relname FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace),
	found (kind, oid, schema, name, slots) AS (
		SELECT kind, oid, 0::oid, name, name !~ '^` + changesPattern + `$'
		FROM builtin WHERE name ~ '^(` + slotsPattern + `|` + changesPattern + `)$'
		UNION SELECT c.kind, c.oid, c.schema, c.name, f.slots FROM found f JOIN code c
		ON strpos(tree, CASE f.kind WHEN 'read' THEN ':relid ' WHEN 'called' THEN ':funcid ' END || f.oid || ' ') > 0
		OR strpos(source, lower(f.name)) > 0 AND (f.schema = 0 OR f.name NOT IN (SELECT name FROM builtin))
		AND source ~ format(
			CASE WHEN f.schema = 0 THEN '\m%s\M' WHEN f.kind = 'called' THEN '(?<!\w)%s"?\s*\('
			WHEN f.kind = 'read' THEN '(from|join|table|[,.])\s*"?%s(?!\w)'
			ELSE '(into|update|delete\s+from)\s+("?\w+"?\.)?"?%s(?!\w)' END,
			regexp_replace(lower(f.name), '[[:punct:]]', '\\\&', 'g')))
	SELECT nspname, name, kind, bool_or(slots),
		(kind, name) IN (SELECT kind, name FROM builtin) OR name IN (SELECT word FROM pg_get_keywords() WHERE catcode <> 'U')
	FROM found JOIN pg_namespace n ON n.oid = schema WHERE nspname !~ '^pg_temp_' GROUP BY 1, 2, 3 LIMIT 65536`

// StoredCode caches which functions and views of the upstream's databases use slots. The server runs their code
// without a rewrite, so it would see none of the relay's slots. The zero value is ready to use, and is safe for
// concurrent use.
type StoredCode struct {
	mu        sync.Mutex
	databases map[string]*databaseCode
}

// databaseCode caches the stored code of one database.
type databaseCode struct {
	mu sync.Mutex
	// uses is immutable, and was read at readAt. It lists each object under its qualified name, and also under its bare
	// name unless that is shadowed (see storedQuery).
	uses   map[object]use
	readAt time.Time
	// seen are the objects that statements have named. Any other may have been created a moment ago.
	seen map[object]bool
}

func (s *StoredCode) database(name string) *databaseCode {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.databases[name] == nil {
		if s.databases == nil || len(s.databases) >= maxDatabases {
			s.databases = map[string]*databaseCode{}
		}
		s.databases[name] = &databaseCode{seen: map[object]bool{}}
	}
	return s.databases[name]
}

// known returns the uses as they were last read. allHarmless says that every reference has been looked up before and
// does not use slots, and recent that the uses are younger than storedLifetime. Only then may the cache decide: a
// refusal, or a name that is new, needs a fresh look.
func (d *databaseCode) known(references []object) (uses map[object]use, allHarmless, recent bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	doubtful := slices.ContainsFunc(references, func(o object) bool { return !d.seen[o] || d.uses[o] == usesSlots })
	return d.uses, !doubtful, time.Since(d.readAt) < storedLifetime
}

// lookUp returns uses that are up to date for the references, and asks the upstream if the cache cannot tell. The
// mutex is not locked meanwhile, so no session waits for another session's query.
func (d *databaseCode) lookUp(ctx context.Context, references []object, side sideline) (map[object]use, error) {
	old, allHarmless, recent := d.known(references)
	if allHarmless && recent {
		return old, nil
	}
	began := time.Now()
	rows, err := side.query(ctx, storedQuery)
	if err != nil && allHarmless {
		return old, nil // A server that is full must not fail the statements that have worked before.
	}
	if err != nil {
		return nil, err
	}
	uses := readUses(rows)
	d.mu.Lock()
	defer d.mu.Unlock()
	if began.After(d.readAt) {
		d.uses, d.readAt = uses, began
	}
	for _, o := range references {
		if len(d.seen) >= maxNames {
			clear(d.seen)
		}
		d.seen[object{schema: strings.Clone(o.schema), name: strings.Clone(o.name), kind: o.kind}] = true
	}
	return uses, nil
}

func readUses(rows [][]string) map[object]use {
	uses := map[object]use{}
	for _, row := range rows {
		if len(row) != 5 {
			continue
		}
		o, how := object{schema: row[0], name: row[1], kind: objectKind(row[2])}, readsChanges
		if row[3] == "t" {
			how = usesSlots
		}
		uses[o] = how
		if shadowed := row[4] == "t"; !shadowed {
			o.schema = ""
			uses[o] = max(uses[o], how)
		}
	}
	return uses
}

// beforeBracket are common keywords that look like calls. No function is called by these names.
var beforeBracket = strings.Fields(
	"and any array as cast coalesce exists from in join lateral not on or select using values where")

// maxNameLen is the length in bytes to which PostgreSQL truncates a name.
const maxNameLen = 63

// checkStored returns a refusal if the SQL runs stored code that would miss the relay's slots.
func (o *Overlay) checkStored(ctx context.Context, sql string, p *plan) refusal {
	var references []object
	for _, r := range p.references {
		if r.schema != "pg_catalog" && (r.schema != "" || !slices.Contains(beforeBracket, r.name)) {
			r.schema, r.name = r.schema[:min(len(r.schema), maxNameLen)], r.name[:min(len(r.name), maxNameLen)]
			references = append(references, r)
		}
	}
	var uses map[object]use
	if len(references) > 0 {
		var err error
		if uses, err = o.stored.lookUp(ctx, references, o.side); err != nil {
			return refusal{reason: storedUnchecked, subject: err.Error()}
		}
	}
	for _, d := range p.definitions {
		o.define(d)
	}
	for _, r := range references {
		switch max(uses[r], o.defined[object{name: r.name, kind: r.kind}]) {
		case usesSlots:
			return refusal{reason: inStoredCode, subject: r.name}
		case readsChanges:
			if slot := o.feedSlots.FindString(sql); slot != "" {
				return refusal{reason: changesOfOwn, subject: slot}
			}
		case harmless:
		}
	}
	return refusal{}
}

// define records an object that this session creates. The second connection cannot see it before the commit, and
// never sees a temporary one.
func (o *Overlay) define(d definition) {
	how := harmless
	uses, _, _ := o.stored.known(nil)
	for _, r := range referencesIn(d.body) {
		how = max(how, uses[r], o.defined[object{name: r.name, kind: r.kind}])
	}
	if changesNames.MatchString(d.body) {
		how = max(how, readsChanges)
	}
	if slotNames.MatchString(d.body) || how == readsChanges && o.feedSlots.MatchString(d.body) {
		how = usesSlots
	}
	delete(o.defined, d.object)
	if how != harmless && len(o.defined) < maxNames {
		o.defined[object{name: strings.Clone(d.name[:min(len(d.name), maxNameLen)]), kind: d.kind}] = how
	}
}

// checkLong returns a refusal if SQL that is too long to be lexed names something that uses slots.
func (o *Overlay) checkLong(ctx context.Context, sql string) refusal {
	lower := strings.ToLower(sql)
	for _, names := range []*regexp.Regexp{slotNames, changesNames} {
		// The patterns are slow, and nearly all long SQL lacks these words.
		if strings.Contains(lower, "_replication") || strings.Contains(lower, "pg_logical_slot_") {
			if name := names.FindString(lower); name != "" {
				return refusal{reason: tooLong, subject: name}
			}
		}
	}
	o.stored.expire()
	uses, err := o.stored.lookUp(ctx, nil, o.side)
	if err != nil {
		return refusal{reason: storedUnchecked, subject: err.Error()}
	}
	for _, known := range []map[object]use{uses, o.defined} {
		for used, how := range known {
			if how == usesSlots && strings.Contains(lower, strings.ToLower(used.name)) {
				return refusal{reason: tooLong, subject: used.name}
			}
		}
	}
	return refusal{}
}

func (d *databaseCode) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.readAt = time.Time{}
}

// quotedSlot finds a slot's name in a message of any language.
var quotedSlot = regexp.MustCompile(`["«»「] ?([a-z0-9_]{1,63}) ?["«»」]`)

// explainMissing replaces the server's error for an unknown slot if the relay has that slot. Stored code that gets or
// peeks at changes meets this error, and its client would take the slot for dropped.
func (o *Overlay) explainMissing(m protocol.Message) protocol.Message {
	var e pgproto3.ErrorResponse
	if e.Decode(m.Body) != nil || e.Code != string(protocol.UndefinedObject) || e.Routine != "ReplicationSlotAcquire" {
		return m
	}
	if name := quotedSlot.FindStringSubmatch(e.Message); name != nil && o.mayHave(protocol.SlotName(name[1])) {
		return errorMessage(protocol.Errorf(protocol.FeatureNotSupported,
			"stored code cannot use replication slot %q, which is in the relay", name[1]).
			WithHint("Call the slot function in a plain SELECT, or put the slot back with walrelay slot release."))
	}
	return m
}
