package overlay

import (
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// queryWords begin a statement that can have WITH before it.
var queryWords = strings.Fields("select with table values insert update delete merge")

// end returns the semicolon that ends the statement at from, or else the end of the tokens.
func (r *rewriter) end(from int) int {
	// The body of a BEGIN ATOMIC has semicolons of its own, and ends as a CASE does.
	brackets, blocks := 0, 0
	for i := from; i < len(r.tokens); i++ {
		t := r.tokens[i]
		label := r.at(i-1).Is("as") || r.at(i-1).Is(".")
		switch brackets += nesting(t); {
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

// statement looks at the tokens [from, to). If they are or have a query that needs a rewrite, it
// returns the tokens [first, last) of that query and their new text. Otherwise the text is empty.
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
		if text = r.query(from+2, last); text != "" && r.prepared { // COPY takes no parameters.
			r.refuse(inCommand, "a prepared COPY")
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

// noteWritten takes each name in the tokens [from, to) that is outside brackets for that of a relation which is written.
func (r *rewriter) noteWritten(from, to int) {
	for i, depth := from, 0; i < to; i++ {
		t := r.tokens[i]
		if depth += nesting(t); depth == 0 && (t.Kind == protocol.SQLWord || t.Kind == protocol.SQLQuotedName) {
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

// create is statement for a CREATE. What the server stores must not have a rewrite.
func (r *rewriter) create(from, to int) (first, last int, text string) {
	kind := from + 1
	for kind < to && slices.ContainsFunc(createOptions, r.at(kind).Is) {
		kind++
	}
	switch t := r.at(kind); {
	case t.Is("table"):
		if first = r.find(kind, to, "as") + 1; first < to && r.isQuery(first) {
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
	head, joint := " WITH ", " "
	if r.at(from).Is("with") {
		if from, joint = from+1, ", "; r.at(from).Is("recursive") {
			head, from = " WITH RECURSIVE ", from+1
		}
	}
	body := r.rewrite(from, to)
	if r.used.needs == (needs{}) {
		return ""
	}
	return head + r.standIns() + joint + body
}

// refuseIfUsed is for a command that runs the tokens [from, to), and cannot take the relay's state.
func (r *rewriter) refuseIfUsed(from, to int, command string) {
	if r.rewrite(from, to); r.used.needs != (needs{}) {
		r.refuse(inCommand, command)
	}
}

// checkBlock looks at the code of a DO. Its strings count too, since it may execute them.
func (r *rewriter) checkBlock(code string) {
	if slotNames.MatchString(code) || changesNames.MatchString(code) {
		r.refuse(inCommand, "DO")
	}
	r.references = append(r.references, referencesIn(code)...)
}

// refuse keeps the first reason.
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
