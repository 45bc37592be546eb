package protocol

import (
	"fmt"
	"strings"
	"unicode"
)

// QuoteText returns a string constant that means the same whatever standard_conforming_strings says. The bytes of the
// text may be in any encoding that a database can have.
func QuoteText(text string) string {
	if !strings.Contains(text, `\`) {
		return quote(text, "'")
	}
	return "E" + quote(strings.ReplaceAll(text, `\`, `\\`), "'")
}

// QuoteIdentifier returns a name in double quotes.
func QuoteIdentifier(name string) string { return quote(name, `"`) }

// Quoted returns the name as a statement has it, and as the type regclass reads it.
func (n QualifiedName) Quoted() string {
	return QuoteIdentifier(n.Schema) + "." + QuoteIdentifier(n.Name)
}

// PrintableText is QuoteText for SQL that a person reads. The text must be UTF-8, and its control characters are
// escaped.
func PrintableText(text string) string {
	if !strings.ContainsFunc(text, unicode.IsControl) {
		return QuoteText(text)
	}
	return "E" + quote(escapeControls(text, `\u%04x`), "'")
}

// PrintableIdentifier is QuoteIdentifier for SQL that a person reads.
func PrintableIdentifier(name string) string {
	if !strings.ContainsFunc(name, unicode.IsControl) {
		return QuoteIdentifier(name)
	}
	return "U&" + QuoteIdentifier(escapeControls(name, `\%04x`))
}

// Printable is Quoted for SQL that a person reads. The type regclass does not know its escapes.
func (n QualifiedName) Printable() string {
	return PrintableIdentifier(n.Schema) + "." + PrintableIdentifier(n.Name)
}

// escapeControls doubles backslashes, and writes each control character by a fmt format.
func escapeControls(text, format string) string {
	var out strings.Builder
	for _, r := range text {
		switch {
		case r == '\\':
			out.WriteString(`\\`)
		case unicode.IsControl(r):
			fmt.Fprintf(&out, format, r)
		default:
			out.WriteRune(r)
		}
	}
	return out.String()
}

// quote encloses text in the quote character q, and doubles each q within the text.
func quote(text, q string) string { return q + strings.ReplaceAll(text, q, q+q) + q }
