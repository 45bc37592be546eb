package hba

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// token is a word. One that begins with a quote is never a keyword.
type token struct {
	text   string
	quoted bool
}

func (t token) is(keyword string) bool { return !t.quoted && t.text == keyword }

// field is a list of words that commas join.
type field []token

// record is a line with its continuations.
type record struct {
	// where is a file and a line number.
	where  string
	fields []field
}

// lex splits a file into records, and leaves out comments and empty lines.
func lex(path string, content []byte) (records []record, err error) {
	lines := textfile.Lines(content)
	for i := 0; i < len(lines); i++ {
		r := record{where: fmt.Sprintf("%s:%d", path, i+1)}
		var line strings.Builder
		for ; strings.HasSuffix(lines[i], `\`) && i+1 < len(lines); i++ {
			line.WriteString(strings.TrimSuffix(lines[i], `\`))
		}
		if r.fields, err = lexLine(line.String() + lines[i]); err != nil {
			return nil, fmt.Errorf("%s: %w", r.where, err)
		}
		if len(r.fields) > 0 {
			records = append(records, r)
		}
	}
	return records, nil
}

func lexLine(line string) (fields []field, err error) {
	for listGoesOn := false; ; {
		line = strings.TrimLeft(line, " \t,")
		if line == "" || line[0] == '#' {
			return fields, nil
		}
		var t token
		if t, line, err = lexToken(line); err != nil {
			return nil, err
		}
		if !listGoesOn {
			fields = append(fields, nil)
		}
		fields[len(fields)-1] = append(fields[len(fields)-1], t)
		listGoesOn = strings.HasPrefix(line, ",")
	}
}

func lexToken(line string) (t token, rest string, err error) {
	var text strings.Builder
	inQuotes, end := false, len(line)
	for i, r := range line {
		if !inQuotes && strings.ContainsRune(" \t,#", r) {
			end = i
			break
		}
		switch {
		case r == '"':
			if !inQuotes && i > 0 && line[i-1] == '"' { // Within quotes, a doubled quote stands for one.
				text.WriteByte('"')
			}
			inQuotes = !inQuotes
		// A word processor's quotes and spaces would become part of a name, so a reject rule would match nobody.
		case !inQuotes && unicode.In(r, unicode.Space, unicode.Pi, unicode.Pf, unicode.Cf),
			r == unicode.ReplacementChar, r == 0:
			return t, "", fmt.Errorf("unexpected character %U; use UTF-8, plain spaces and straight double quotes", r)
		default:
			text.WriteRune(r)
		}
	}
	if inQuotes {
		return t, "", errors.New("a double quote is not closed")
	}
	return token{text: text.String(), quoted: line[0] == '"'}, line[end:], nil
}
