package overlay

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// The functions that signal a process.
const (
	terminate = "pg_terminate_backend"
	cancel    = "pg_cancel_backend"
)

var signalFunctions = map[string]function{
	terminate: {parameters: []string{"pid int4", "timeout int8"}, required: 1},
	cancel:    {parameters: []string{"pid int4"}, required: 1},
}

// signalVerdict is PostgreSQL's rule on whether the role me may signal a session of the role target. If that role has
// been dropped, the columns of target are NULL.
const signalVerdict = `CASE WHEN me.rolsuper THEN 'ok' WHEN target.rolsuper THEN 'superuser' ` +
	`WHEN pg_has_role(me.oid, target.oid, 'USAGE') OR pg_has_role(me.oid, 'pg_signal_backend', 'USAGE') THEN 'ok' ` +
	`ELSE 'member' END`

// signalCall rewrites a call of a signal function. Its parameters and results are those of rewriter.call.
//
// The real function stays in the query, for the upstream's processes and so that the server checks the right to it.
func (r *rewriter) signalCall(first, name, limit int) (text string, last int) {
	called, last := r.at(name).Text, r.find(name+2, limit, ")")
	if last == limit {
		return "", name
	}
	arguments, valid := r.arguments(signalFunctions[called], name+2, last)
	if !valid {
		return "", name
	}
	r.used.signals = true
	var values, passed []string
	for _, a := range arguments {
		values, passed = append(values, a.value+" AS "+a.name), append(passed, "d."+a.name)
	}
	acceptable := "true"
	if len(arguments) > 1 { // The caller waits for the session's end, and may rely on its slot being free.
		acceptable, r.used.calls = "a.timeout >= 0", true
	}
	query := qualify(fmt.Sprintf(
		`(SELECT CASE WHEN d.verdict IS NULL THEN pg_catalog.%[1]s(%[2]s) ELSE (%[3]s) IS NULL END AS %[1]s `+
			`FROM (SELECT a.*, '%[1]s'::text AS call, current_user AS caller, `+
			`current_setting('client_min_messages') AS messages, CASE WHEN p IS NOT NULL AND %[4]s THEN `+
			`(SELECT %[5]s FROM pg_catalog.pg_roles me LEFT JOIN pg_catalog.pg_roles target `+
			`ON target.rolname = (p ->> 'usename') WHERE me.rolname = current_user) END AS verdict `+
			`FROM (SELECT {arguments} OFFSET 0) a, {state}, jsonb_extract_path(j, 'processes', a.pid::text) p OFFSET 0) d)`,
		called, strings.Join(passed, ", "), reportCall, acceptable, signalVerdict))
	text = r.complete(query, values)
	switch next := r.at(last + 1); {
	case !r.inFrom(first) && r.returnsSet(name+2, last):
		text = "pg_catalog.unnest(ARRAY" + text + ")"
		if r.at(first-1).Is("select") && (last+1 == limit || next.Is("from") || next.Is(",")) {
			text += " AS " + called
		}
		return text, last
	case !r.inFrom(first):
		return text, last
	case r.aliased(last) || r.at(last+1).Is("with") || r.at(first-1).Is("("):
		return "coalesce(" + text + ")", last
	}
	return "coalesce(" + text + ") AS " + called, last
}

// setFunctions are the built-in functions by which a query makes several process IDs of one value.
var setFunctions = strings.Fields("unnest generate_series generate_subscripts regexp_split_to_table string_to_table " +
	"json_array_elements json_array_elements_text jsonb_array_elements jsonb_array_elements_text")

// returnsSet reports whether the expression in the tokens [from, to) calls one of setFunctions outside a subquery.
func (r *rewriter) returnsSet(from, to int) bool {
	for i := from; i < to; i++ {
		switch t := r.at(i); {
		case t.Is("(") && slices.ContainsFunc(queryWords, r.at(i+1).Is):
			i = r.find(i+1, to, ")")
		case r.at(i+1).Is("(") && slices.ContainsFunc(setFunctions, t.Names):
			return true
		}
	}
	return false
}

// signalQuery judges a call again, since a client can forge the notice that reports it. The session must be able to
// become the role that it names as the caller. The arguments are the function's signature, that role and the target's
// role, the last two in hex, and the name of the right to SET ROLE.
var signalQuery = qualify(`SELECT CASE WHEN has_function_privilege(me.oid, '%s'::text, 'EXECUTE') ` +
	`THEN ` + signalVerdict + ` END FROM pg_catalog.pg_roles me LEFT JOIN pg_catalog.pg_roles target ` +
	`ON target.rolname = convert_from(decode('%[3]x', 'hex'), 'UTF8')::name ` +
	`WHERE me.rolname = convert_from(decode('%[2]x', 'hex'), 'UTF8')::name AND pg_has_role(session_user, me.oid, '%[4]s')`)

// signal carries out a call of a signal function, or returns the error that the client gets for it.
func (o *Overlay) signal(ctx context.Context, c call) error {
	if c.Verdict != "ok" {
		return o.signalRefusal(c.Function, c.Verdict)
	}
	target, found := o.relay.Processes.Find(c.PID)
	if !found { // It has ended by itself since the query was sent.
		return nil
	}
	signature, setRole := "pg_catalog."+c.Function+"(integer)", "MEMBER"
	if c.Function == terminate {
		signature = "pg_catalog." + c.Function + "(integer, bigint)"
	}
	if o.relay.Cluster.MajorVersion() >= 16 {
		setRole = "SET"
	}
	rows, err := o.rights.asClient.query(ctx, fmt.Sprintf(signalQuery, signature, c.Caller, target.Client.Role, setRole))
	switch {
	case err != nil:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot tell whether the role may signal PID %d", c.PID).
			WithDetail("The relay could not ask on a second connection: %v.", err)
	case len(rows) != 1:
		return o.signalRefusal(c.Function, "")
	case rows[0][0] != "ok":
		return o.signalRefusal(c.Function, rows[0][0])
	case c.Function == terminate:
		o.relay.Processes.Terminate(ctx, c.PID, o.client)
	default:
		o.relay.Processes.Cancel(ctx, c.PID)
	}
	return nil
}

// signalRefusal returns the upstream's error for a role that may not send a signal.
func (o *Overlay) signalRefusal(function, verdict string) error {
	verb, participle, object, objects := "cancel", "canceled", "query", "queries"
	if function == terminate {
		verb, participle, object, objects = "terminate", "terminated", "process", "processes"
	}
	denied := func(format string, args ...any) *protocol.Error {
		return protocol.Errorf(protocol.InsufficientPrivilege, format, args...)
	}
	switch old := o.relay.Cluster.MajorVersion() < 16; {
	case old && verdict == "superuser":
		return denied("must be a superuser to %s superuser %s", verb, object)
	case old:
		return denied("must be a member of the role whose %s is being %s or member of pg_signal_backend", object, participle)
	case verdict == "superuser":
		return denied("permission denied to %s %s", verb, object).WithDetail(
			"Only roles with the SUPERUSER attribute may %s %s of roles with the SUPERUSER attribute.", verb, objects)
	}
	return denied("permission denied to %s %s", verb, object).WithDetail(
		`Only roles with privileges of the role whose %s is being %s or with privileges of the "pg_signal_backend" role `+
			`may %s this %[1]s.`, object, participle, verb)
}
