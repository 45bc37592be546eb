package protocol

import (
	"regexp"
	"strings"
)

// SQLKind classifies a token of SQL.
type SQLKind int

// The kinds of token. A constant is a string or a number.
const (
	SQLWord SQLKind = iota + 1
	SQLQuotedName
	SQLConstant
	SQLParameter
	SQLSymbol
)

// SQLToken is text[Start:End] of the SQL that it came from.
type SQLToken struct {
	Kind SQLKind
	// Text is a word in lower case, a quoted name without its quotes, a parameter's
	// number, or a symbol. It is empty for a constant.
	Text       string
	Start, End int
}

// Is reports whether the token is that unquoted word, in lower case, or that symbol.
func (t SQLToken) Is(text string) bool {
	return (t.Kind == SQLWord || t.Kind == SQLSymbol) && t.Text == text
}

// Names reports whether the token is that identifier, quoted or not.
func (t SQLToken) Names(name string) bool {
	return (t.Kind == SQLWord || t.Kind == SQLQuotedName) && t.Text == name
}

var (
	dollarQuotePattern = regexp.MustCompile(`^\$([A-Za-z_[:^ascii:]][A-Za-z0-9_[:^ascii:]]*)?\$`)
	// continuationPattern joins two strings into one.
	continuationPattern = regexp.MustCompile(`^[ \t\f]*(--[^\n\r]*)?[\n\r](\s|--[^\n\r]*[\n\r])*'`)
)

// LexSQL splits SQL into tokens, without comments. An operator comes as its single
// characters, except for "::", ":=" and "=>". standardStrings is the session's
// standard_conforming_strings. It reports false if a quote or a comment is left open.
func LexSQL(text string, standardStrings bool) (tokens []SQLToken, complete bool) {
	for at := 0; at < len(text); {
		token, n := lexSQLToken(text[at:], standardStrings)
		if n <= 0 {
			return nil, false
		}
		token.Start, token.End = at, at+n
		if token.Kind != 0 {
			tokens = append(tokens, token)
		}
		at += n
	}
	return tokens, true
}

// lexSQLToken returns the first token, which is zero for a space or a comment, and
// its length, which is zero if it does not end.
func lexSQLToken(s string, standardStrings bool) (SQLToken, int) {
	switch two := s[:min(2, len(s))]; {
	case strings.IndexByte(space, s[0]) >= 0:
		return SQLToken{}, 1
	case two == "--":
		if end := strings.IndexAny(s, "\n\r"); end >= 0 {
			return SQLToken{}, end
		}
		return SQLToken{}, len(s)
	case two == "/*":
		return SQLToken{}, commentLen(s)
	case s[0] == '\'':
		return SQLToken{Kind: SQLConstant}, stringLen(s, 1, !standardStrings)
	case two == "e'" || two == "E'":
		return SQLToken{Kind: SQLConstant}, stringLen(s, 2, true)
	case s[0] == '"':
		name, rest := scanQuoted(s)
		if name.kind == tokenUnterminated {
			return SQLToken{}, 0
		}
		return SQLToken{Kind: SQLQuotedName, Text: name.text}, len(s) - len(rest)
	case s[0] == '$':
		return lexDollar(s)
	case two == "::" || two == ":=" || two == "=>":
		return SQLToken{Kind: SQLSymbol, Text: two}, 2
	}
	if word := wordPattern.FindString(s); word != "" {
		return SQLToken{Kind: SQLWord, Text: lowerASCII(word)}, len(word)
	}
	if digits := numberPattern.FindString(s); digits != "" {
		return SQLToken{Kind: SQLConstant}, len(digits)
	}
	return SQLToken{Kind: SQLSymbol, Text: s[:1]}, 1
}

// lexDollar is lexSQLToken for text that begins with a dollar sign: a parameter, a dollar-quoted string or a symbol.
func lexDollar(s string) (SQLToken, int) {
	if digits := numberPattern.FindString(s[1:]); digits != "" {
		return SQLToken{Kind: SQLParameter, Text: digits}, 1 + len(digits)
	}
	tag := dollarQuotePattern.FindString(s)
	if tag == "" {
		return SQLToken{Kind: SQLSymbol, Text: "$"}, 1
	}
	if end := strings.Index(s[len(tag):], tag); end >= 0 {
		return SQLToken{Kind: SQLConstant}, end + 2*len(tag)
	}
	return SQLToken{}, 0
}

// commentLen returns the length of the block comment that s begins with, or zero if it does not end. Comments nest.
func commentLen(s string) int {
	for i, depth := 0, 0; i+1 < len(s); i++ {
		switch s[i : i+2] {
		case "/*":
			depth, i = depth+1, i+1
		case "*/":
			depth, i = depth-1, i+1
			if depth == 0 {
				return i + 1
			}
		}
	}
	return 0
}

// stringLen returns the length of the string constant that s begins with, or zero if it does not end. Its content
// begins at i.
func stringLen(s string, i int, backslashEscapes bool) int {
	for ; i < len(s); i++ {
		switch {
		case s[i] == '\\' && backslashEscapes, strings.HasPrefix(s[i:], "''"):
			i++
		case s[i] == '\'':
			more := continuationPattern.FindString(s[i+1:])
			if more == "" {
				return i + 1
			}
			i += len(more)
		}
	}
	return 0
}
