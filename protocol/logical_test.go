package protocol

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pglogrepl"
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
	f.Add("a /* /* */ */ 'b\\'' -- c\n 'd' $x$ $$ $x$ \"e\"\"f\"::é := 1 => $", false)
	f.Fuzz(func(t *testing.T, sql string, standardStrings bool) {
		tokens, _ := LexSQL(sql, standardStrings)
		end := 0
		for _, token := range tokens {
			if token.Start < end || token.End <= token.Start || token.End > len(sql) {
				t.Fatalf("token %+v after %d", token, end)
			}
			// A token is the same by itself, and the text between tokens has none.
			alone, _ := LexSQL(sql[token.Start:token.End], standardStrings)
			equal(t, "alone", alone, []SQLToken{{Kind: token.Kind, Text: token.Text, End: token.End - token.Start}})
			if between, complete := LexSQL(sql[end:token.Start], standardStrings); len(between) > 0 || !complete {
				t.Fatalf("%q was left out", sql[end:token.Start])
			}
			end = token.End
		}
	})
}

func TestAPublicationsNameIsClippedBetweenCharacters(t *testing.T) {
	names, err := parseNames(strings.Repeat("A", 70) + `, "` + strings.Repeat("é", 70) + `"`)
	equal(t, "error", err, nil)
	equal(t, "names", names, []string{strings.Repeat("a", 63), strings.Repeat("é", 63)})
}

// Whatever a client's publications are called, the feed asks for the same ones.
func FuzzPublicationNames(f *testing.F) {
	f.Add(` B, "a'""), binary 'x" ,b`)
	f.Fuzz(func(t *testing.T, list string) {
		given := []Option{{"proto_version", "1", true}, {"publication_names", list, true}, {Name: "messages"}}
		options, err := ParseOutputOptions(given, 18)
		if err != nil {
			return
		}
		command, err := ParseCommand("START_REPLICATION SLOT s LOGICAL 0/0 " + options.List())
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
	for _, data := range NoticeTransaction(7, 40, 48, time.UnixMicro(postgresEpoch), "prefix", "text") {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ParseOutput(data)
		switch {
		case err != nil:
			equal(t, "code", CodeOf(err), ProtocolViolation)
		case m.Kind == OutTruncate:
			equal(t, "a Truncate", WithTruncatedRelations(data, TruncatedRelations(data)), data)
		case m.End != 0 && m.End <= m.Position:
			t.Errorf("%+v ends before it begins", m)
		case m.Kind == OutBegin:
			var theirs pglogrepl.BeginMessage
			xid, _ := ParseBegin(data)
			equal(t, "error", theirs.Decode(data[1:]), nil)
			want := []uint64{uint64(theirs.FinalLSN), uint64(theirs.Xid)}
			equal(t, "a Begin", []uint64{uint64(m.Position), uint64(xid)}, want)
		case m.Kind == OutCommit:
			var theirs pglogrepl.CommitMessage
			equal(t, "error", theirs.Decode(data[1:]), nil)
			equal(t, "a Commit", m.End, LSN(theirs.TransactionEndLSN))
		}
	})
}
