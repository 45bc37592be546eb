package protocol

import (
	"regexp"
	"slices"
	"strings"
)

// space has the characters that PostgreSQL's lexers treat as white space.
const space = " \t\n\r\f\v"

type tokenKind int

const (
	tokenEnd tokenKind = iota
	tokenKeyword
	tokenIdentifier
	tokenString
	tokenNumber
	tokenLSN
	tokenSymbol
	tokenUnterminated
)

type token struct {
	kind tokenKind
	text string
}

// keywords are the words of the replication grammar. They count only in capitals; otherwise they are identifiers.
var keywords = []string{
	"ALTER_REPLICATION_SLOT", "BASE_BACKUP", "CREATE_REPLICATION_SLOT", "DROP_REPLICATION_SLOT",
	"EXPORT_SNAPSHOT", "IDENTIFY_SYSTEM", "LOGICAL", "NOEXPORT_SNAPSHOT", "PHYSICAL",
	"READ_REPLICATION_SLOT", "RESERVE_WAL", "SHOW", "SLOT", "START_REPLICATION", "TEMPORARY",
	"TIMELINE", "TIMELINE_HISTORY", "TWO_PHASE", "UPLOAD_MANIFEST", "USE_SNAPSHOT", "WAIT",
}

var (
	lsnPattern    = regexp.MustCompile(`^[0-9A-Fa-f]+/[0-9A-Fa-f]+`)
	numberPattern = regexp.MustCompile(`^[0-9]+`)
	wordPattern   = regexp.MustCompile(`^[A-Za-z_[:^ascii:]][A-Za-z0-9_$[:^ascii:]]*`)
)

// scanToken splits the first token of a replication command from the rest.
func scanToken(s string) (token, string) {
	s = strings.TrimLeft(s, space)
	if s == "" {
		return token{kind: tokenEnd}, ""
	}
	if s[0] == '\'' || s[0] == '"' {
		return scanQuoted(s)
	}
	if text := lsnPattern.FindString(s); text != "" {
		return token{tokenLSN, text}, s[len(text):]
	}
	if text := numberPattern.FindString(s); text != "" {
		return token{tokenNumber, text}, s[len(text):]
	}
	switch word := wordPattern.FindString(s); {
	case word == "":
		return token{tokenSymbol, s[:1]}, s[1:]
	case slices.Contains(keywords, word):
		return token{tokenKeyword, word}, s[len(word):]
	default:
		return identifier(lowerASCII(word)), s[len(word):]
	}
}

// scanQuoted scans a string or a quoted identifier.
func scanQuoted(s string) (token, string) {
	switch text, rest, closed := unquote(s); {
	case !closed:
		return token{kind: tokenUnterminated}, ""
	case s[0] == '"':
		return identifier(text), rest
	default:
		return token{tokenString, text}, rest
	}
}

// unquote returns the text between the quote that s begins with and the closing one. A doubled quote stands for one.
func unquote(s string) (text, rest string, closed bool) {
	quote := s[:1]
	for i := 1; i < len(s); i++ {
		switch {
		case s[i] != s[0]:
		case strings.HasPrefix(s[i+1:], quote):
			i++
		default:
			return strings.ReplaceAll(s[1:i], quote+quote, quote), s[i+1:], true
		}
	}
	return "", "", false
}

// identifier returns the token for a name, which it truncates as PostgreSQL does.
func identifier(name string) token {
	return token{tokenIdentifier, name[:min(len(name), maxNameLen)]}
}

func lowerASCII(s string) string {
	lower := []byte(s)
	for i, c := range lower {
		if 'A' <= c && c <= 'Z' {
			lower[i] += 'a' - 'A'
		}
	}
	return string(lower)
}
