package overlay

import (
	"regexp"
	"strings"
)

var (
	bareOperator = regexp.MustCompile(` (->>|->|\|\||>=|<>|=|~) `)
	functionCall = regexp.MustCompile(`[.\w]+\(`)
	bareType     = regexp.MustCompile(`::(bool|int4|int8|name|pg_lsn|text|void)\b`)
)

// qualify pins the operators, functions and types in the overlay's own SQL to
// pg_catalog. Otherwise anyone who can write to a schema in a client's search_path could
// have code run as that client.
//
// Operators must have spaces around them, and all get the same precedence. Forms that
// only look like functions, such as COALESCE, must be in capitals.
func qualify(sql string) string {
	sql = functionCall.ReplaceAllStringFunc(sql, func(call string) string {
		if strings.Contains(call, ".") || call != strings.ToLower(call) {
			return call
		}
		return "pg_catalog." + call
	})
	return bareType.ReplaceAllString(bareOperator.ReplaceAllString(sql, " OPERATOR(pg_catalog.$1) "), "::pg_catalog.$1")
}
