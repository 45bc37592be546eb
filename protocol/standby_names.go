package protocol

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// StandbyNames is a value of synchronous_standby_names.
type StandbyNames struct {
	// Count is how many standbys a commit waits for. It is zero if there are no names.
	Count int
	// Names are the standbys that are named one by one, and Wildcard says that * is among them.
	Names    []string
	Wildcard bool
}

// standbyToken matches a quoted name, a bare one, or a parenthesis.
var standbyToken = regexp.MustCompile(`"(?:[^"]|"")*"|[^\s",()]+|\(`)

// ParseStandbyNames reads a value that the server has accepted: "a, b", "2 (a, b)", "FIRST 1 (a)" or "ANY 2 (*)".
func ParseStandbyNames(text string) (list StandbyNames) {
	tokens := standbyToken.FindAllString(text, -1)
	list.Count = min(len(tokens), 1)
	if open := slices.Index(tokens, "("); open > 0 {
		list.Count, _ = strconv.Atoi(tokens[open-1])
		tokens = tokens[open+1:]
	}
	for _, name := range tokens {
		if name[0] == '"' {
			name = strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
		}
		if name == "*" { // Quotes make no difference to PostgreSQL.
			list.Wildcard = true
		} else {
			list.Names = append(list.Names, name)
		}
	}
	return list
}

// Has reports whether an application_name is one of the Names, whatever its case.
func (l StandbyNames) Has(applicationName string) bool {
	return slices.ContainsFunc(l.Names, func(name string) bool { return strings.EqualFold(name, applicationName) })
}
