package protocol

import (
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// CatalogSchema is the schema of PostgreSQL's built-in types.
const CatalogSchema = "pg_catalog"

// QualifiedName is the name of a table or a type, with its schema. As a pattern it may lack the schema.
type QualifiedName struct{ Schema, Name string }

var qualifiedName = regexp.MustCompile(`^(?:("(?:[^"]|"")+"|[^".,*]+)\.)?("(?:[^"]|"")+"|[^".,*]+)$`)

// plainName reports whether a name is written without quotes.
func plainName(name string) bool {
	needsQuotes := func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '_' }
	return name != "" && !strings.ContainsFunc(name, needsQuotes)
}

// ParseQualifiedName reads name or schema.name, where each part may stand in double quotes.
func ParseQualifiedName(text string) (QualifiedName, error) {
	if schema, name, _ := strings.Cut(text, "."); plainName(schema) && plainName(name) {
		return QualifiedName{Schema: schema, Name: name}, nil
	}
	match := qualifiedName.FindStringSubmatch(text)
	if match == nil || !utf8.ValidString(text) {
		return QualifiedName{}, fmt.Errorf("invalid table name %q; "+
			"write one name, or schema.name, with double quotes around a part that has . , or *", text)
	}
	unquote := func(part string) string {
		if !strings.HasPrefix(part, `"`) {
			return strings.TrimSpace(part)
		}
		return strings.ReplaceAll(part[1:len(part)-1], `""`, `"`)
	}
	name := QualifiedName{Schema: unquote(match[1]), Name: unquote(match[2])}
	if name.Name == "" {
		return name, fmt.Errorf("invalid table name %q", text)
	}
	return name, nil
}

// String returns the name in the form that ParseQualifiedName reads.
func (n QualifiedName) String() string {
	part := func(text string) string {
		if text == "" || plainName(text) {
			return text
		}
		return quote(text, `"`)
	}
	if n.Schema == "" {
		return part(n.Name)
	}
	return part(n.Schema) + "." + part(n.Name)
}

// MarshalText encodes the name as String does.
func (n QualifiedName) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText decodes a name as ParseQualifiedName does.
func (n *QualifiedName) UnmarshalText(text []byte) (err error) {
	*n, err = ParseQualifiedName(string(text))
	return err
}

// Selects reports whether the pattern n matches a name. The pattern counts both as it is written and in lower case,
// because shells and config files swallow the quotes that SQL would need.
func (n QualifiedName) Selects(name QualifiedName) bool {
	fits := func(pattern, text string) bool { return pattern == text || lowerASCII(pattern) == text }
	return fits(n.Name, name.Name) && (n.Schema == "" || fits(n.Schema, name.Schema))
}
