package overlay

import (
	"regexp"
	"strings"
)

// changesPattern matches the functions that get or peek at a slot's changes.
const changesPattern = `pg_logical_slot_(get|peek)_(binary_)?changes`

var (
	changesFunction = regexp.MustCompile(`^` + changesPattern + `$`)
	changesNames    = regexp.MustCompile(`(?i)\b` + changesPattern + `\b`)
)

// guardedSlot passes on a slot's name, and fails for one that is in the relay or is the relay's own.
var guardedSlot = qualify(`(SELECT CASE WHEN a.n::text ~ '{own}' THEN {refuse own} WHEN j -> 'slots' -> a.n::text IS NOT NULL THEN {refuse relay's} ` +
	`ELSE a.n END FROM (SELECT ({argument})::name AS n OFFSET 0) a, {state})`)

// changesCall rewrites a call of one of those functions, as call does for the slot functions.
func (r *rewriter) changesCall(first, name, limit int) (text string, last int) {
	last = r.find(name+2, limit, ")")
	from := name + 2
	if r.at(from+1).Is(":=") || r.at(from+1).Is("=>") {
		for from < last && !r.at(from).Names("slot_name") {
			from = r.find(from, last, ",") + 1
		}
		from += 2
	}
	to := r.find(from, last, ",")
	if last == limit || from >= to {
		return "", name // The server refuses it.
	}
	r.used.slots = true
	r.depth++
	defer func() { r.depth-- }()
	failure := func(why reason) string {
		return qualify(`('` + why.prefix() + `' || encode(convert_to(a.n::text, 'UTF8'), 'hex'))::int4::text::name`)
	}
	guarded := strings.NewReplacer("{own}", r.dialer.OwnSlots(), "{state}", r.name("state"),
		"{refuse own}", failure(changesOfOwn), "{refuse relay's}", failure(changesOfRelays), "{argument}", r.rewrite(from, to)).Replace(guardedSlot)
	return r.sql[r.at(first).Start:r.at(name+1).End] + r.rewrite(name+2, from) + " " + guarded + r.rewrite(to, last) + ")", last
}
