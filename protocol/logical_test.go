package protocol

import (
	"slices"
	"strings"
	"testing"
)

func TestLexSQL(t *testing.T) {
	// Tokens are joined by spaces, and a constant shows as an empty one.
	for sql, want := range map[string]string{
		`SELECT "A""b".c::D, $12 -- x`:         `select A"b . c :: d , 12`,
		"a /* b /* c */ d */ e -- f\n g":       "a e g",
		`'a''b' c 'd\' e`:                      " c  e",
		`E'a\'b' c e'\\' d`:                    " c  d",
		"E'a' -- x\n '\\' b' c":                " c",
		"$$ a $x$ $$ b $x$ $$ $x$ c a$b$ d$$e": " b  c a$b$ d$$e",
		"f(a := 1, b=>é)":                      "f ( a :=  , b => é )",
	} {
		tokens, complete := LexSQL(sql, true)
		var texts []string
		for _, token := range tokens {
			texts = append(texts, token.Text)
		}
		equal(t, sql, strings.Join(texts, " "), want)
		equal(t, sql, complete, true)
	}
	for _, sql := range []string{"'a", `"a`, "/* /* */", "$a$ $b$", `'a\'`} {
		if _, complete := LexSQL(sql, false); complete {
			t.Errorf("%s is complete", sql)
		}
	}
}

func FuzzLexSQL(f *testing.F) {
	f.Add("SELECT e'\\'' /* */ $a$ $a$, \"x\" FROM $1 --", true)
	f.Fuzz(func(t *testing.T, sql string, standardStrings bool) {
		tokens, _ := LexSQL(sql, standardStrings)
		end := 0
		for _, token := range tokens {
			if token.Start < end || token.End <= token.Start || token.End > len(sql) {
				t.Fatalf("token %+v after %d", token, end)
			}
			end = token.End
		}
	})
}

// Whatever a client's publications are called, the feed asks for the same ones.
func FuzzPublicationNames(f *testing.F) {
	f.Add(` B, "a'""), binary 'x" ,b`)
	f.Fuzz(func(t *testing.T, list string) {
		options, err := ParseOutputOptions([]Option{{"proto_version", "1", true}, {"publication_names", list, true}, {Name: "messages"}}, 18)
		if err != nil {
			return
		}
		command, err := ParseCommand("START_REPLICATION SLOT s LOGICAL 0/0 " + options.Options())
		if err != nil {
			t.Fatal(err)
		}
		again, err := ParseOutputOptions(command.(StartLogical).Options, 18)
		if err != nil || !again.Equal(options.Selection) || !slices.IsSorted(again.Publications) {
			t.Errorf("%+v became %+v, %v", options, again, err)
		}
	})
}

func FuzzParseOutput(f *testing.F) {
	f.Add([]byte("T\x00\x00\x00\x02\x01\x00\x00\x00\x07\x00\x00\x00\x09"))
	f.Add([]byte("M\x00\x00\x00\x00\x00\x00\x00\x00\x28x\x00\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ParseOutput(data)
		switch {
		case err != nil:
			equal(t, "code", CodeOf(err), ProtocolViolation)
		case m.Kind == OutTruncate:
			equal(t, "a Truncate", WithTruncatedRelations(data, TruncatedRelations(data)), data)
		case m.End != 0 && m.End <= m.Position:
			t.Errorf("%+v ends before it begins", m)
		}
	})
}
