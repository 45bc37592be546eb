package overlay

import (
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// queryWords begin a statement that can have WITH before it.
var queryWords = strings.Fields("select with table values insert update delete merge")

// end returns the index of the semicolon that ends the statement at from, or else the number of tokens.
func (r *rewriter) end(from int) int {
	// The body of a BEGIN ATOMIC has semicolons of its own, and ends as a CASE does.
	brackets, blocks := 0, 0
	for i := from; i < len(r.tokens); i++ {
		t := r.tokens[i]
		label := r.at(i-1).Is("as") || r.at(i-1).Is(".")
		brackets += nesting(t)
		switch {
		case t.Is(";") && brackets <= 0 && blocks == 0:
			return i
		case t.Is("atomic") && r.at(i-1).Is("begin") && r.at(from).Is("create"), blocks > 0 && !label && t.Is("case"):
			blocks++
		case blocks > 0 && !label && t.Is("end"):
			blocks--
		}
	}
	return len(r.tokens)
}

// isQuery reports whether a query begins at that token.
func (r *rewriter) isQuery(from int) bool {
	for r.at(from).Is("(") {
		from++
	}
	return slices.ContainsFunc(queryWords, r.at(from).Is)
}

// statement examines the statement in the tokens [from, to). If it is or contains a query that needs a rewrite,
// statement returns the tokens [first, last) of that query and their new text. Otherwise the text is empty.
func (r *rewriter) statement(from, to int) (first, last int, text string) {
	if r.at(from).Is("explain") {
		from = r.explained(from+1, to)
	}
	switch t := r.at(from); {
	case from >= to:
	case r.isQuery(from):
		return from, to, r.query(from, to)
	case t.Is("declare"):
		first = r.find(from, to, "for") + 1
		return first, to, r.query(first, to)
	case t.Is("copy") && r.at(from+1).Is("("):
		last = r.find(from+2, to, ")")
		text = r.query(from+2, last)
		if r.prepared { // COPY takes no parameters.
			text = ""
			r.refuseIfEssential("a prepared COPY")
		}
		return from + 2, last, text
	case t.Is("truncate"), t.Is("refresh"), t.Is("copy") && r.find(from, to, "from") < to:
		r.noteWritten(from+1, to)
	case t.Is("create"):
		return r.create(from, to)
	case t.Is("prepare"), t.Is("execute"), t.Is("call"):
		r.refuseIfUsed(from+1, to, strings.ToUpper(t.Text))
	case t.Is("do"):
		r.checkBlock(r.sql[t.End:r.tokens[to-1].End])
	}
	return from, to, ""
}

// noteWritten records each name in the tokens [from, to) that is outside brackets as a relation that is written.
func (r *rewriter) noteWritten(from, to int) {
	for i, depth := from, 0; i < to; i++ {
		t := r.tokens[i]
		depth += nesting(t)
		if depth == 0 && (t.Kind == protocol.SQLWord || t.Kind == protocol.SQLQuotedName) {
			r.references = append(r.references, object{name: t.Text, kind: kindWritten})
		}
	}
}

// explained returns the token at which the statement after EXPLAIN's options begins.
func (r *rewriter) explained(from, to int) int {
	if r.at(from).Is("(") && !r.isQuery(from) {
		return r.find(from+1, to, ")") + 1
	}
	for r.at(from).Is("analyze") || r.at(from).Is("analyse") || r.at(from).Is("verbose") {
		from++
	}
	return from
}

// createOptions are the words that can stand between CREATE and the kind of object.
var createOptions = strings.Fields("or replace global local temp temporary unlogged recursive")

// create does the work of statement for a CREATE. Only the query of CREATE TABLE AS is rewritten: the server stores
// the other definitions, and the relay's state must not be stored with them.
func (r *rewriter) create(from, to int) (first, last int, text string) {
	kind := from + 1
	for kind < to && slices.ContainsFunc(createOptions, r.at(kind).Is) {
		kind++
	}
	switch t := r.at(kind); {
	case t.Is("table"):
		first = r.find(kind, to, "as") + 1
		if first < to && r.isQuery(first) {
			return first, to, r.query(first, to)
		}
	case t.Is("materialized"):
		r.refuseIfUsed(r.find(kind, to, "as")+1, to, "a materialized view")
	case t.Is("function"), t.Is("procedure"), t.Is("view"):
		name := kind + 1
		for r.at(name + 1).Is(".") {
			name += 2
		}
		if name < to {
			defined := object{name: r.at(name).Text, kind: kindCalled}
			if t.Is("view") {
				defined.kind = kindRead
			}
			r.definitions = append(r.definitions, definition{object: defined, body: r.sql[r.at(name).End:r.tokens[to-1].End]})
		}
	}
	return from, to, ""
}

// query returns the new text of the query in the tokens [from, to), or "" if it needs none.
func (r *rewriter) query(from, to int) string {
	if from >= to || !r.isQuery(from) {
		return ""
	}
	// A query in brackets cannot have a WITH both inside and outside them, unless it is one of a set operation.
	if r.at(from).Is("(") && r.at(from+1).Is("with") &&
		!slices.ContainsFunc([]string{"union", "intersect", "except"}, r.at(r.find(from+1, to, ")")+1).Is) {
		if inner := r.query(from+1, to); inner != "" {
			return "(" + inner
		}
		return ""
	}
	head, joint := " WITH ", " "
	if r.at(from).Is("with") {
		from, joint = from+1, ", "
		if r.at(from).Is("recursive") {
			head, from = " WITH RECURSIVE ", from+1
		}
	}
	body := r.rewrite(from, to)
	if r.used.needs == (needs{}) {
		return ""
	}
	return head + r.viewsSQL() + joint + body
}

// refuseIfUsed refuses a command if the tokens [from, to), which it runs, need the relay's state. It is for commands
// that cannot be given that state.
func (r *rewriter) refuseIfUsed(from, to int, command string) {
	r.rewrite(from, to) // This fills in r.used.
	r.refuseIfEssential(command)
}

// refuseIfEssential refuses a command that cannot be given the relay's state, unless the present statement may do
// without that. One that concerns only processes may: it finds no process with the ID of a session in the relay.
func (r *rewriter) refuseIfEssential(command string) {
	if r.used.slots || r.used.senders {
		r.refuse(inCommand, command)
	}
	r.used.activity, r.used.signals = false, false
}

// checkBlock refuses the code of a DO if it names a slot view or function, and records what else it refers to. String
// constants count too, since the code may execute them.
func (r *rewriter) checkBlock(code string) {
	if slotNames.MatchString(code) || changesNames.MatchString(code) {
		r.refuse(inCommand, "DO")
	}
	r.references = append(r.references, referencesIn(code)...)
}

// refuse records why the text is refused, unless a reason has been recorded already.
func (r *rewriter) refuse(why reason, subject string) {
	if r.refusal == (refusal{}) {
		r.refusal = refusal{reason: why, subject: subject}
	}
}

// deallocated returns the prepared statement that a lone DEALLOCATE names.
func deallocated(tokens []protocol.SQLToken) (name string, found bool) {
	if n := len(tokens); n > 0 && tokens[n-1].Is(";") {
		tokens = tokens[:n-1]
	}
	if len(tokens) < 2 || len(tokens) > 3 || !tokens[0].Is("deallocate") {
		return "", false
	}
	return tokens[len(tokens)-1].Text, true
}
