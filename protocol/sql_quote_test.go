package protocol

import "testing"

func TestQuoting(t *testing.T) {
	odd := QualifiedName{Schema: `a.\"`, Name: "b\n\\"}
	for _, c := range []struct{ got, want string }{
		{QuoteText(""), `''`},
		{QuoteText("it's\n"), "'it''s\n'"},
		{QuoteText("\xe9\\'"), "E'\xe9\\\\'''"},
		{PrintableText(`é\`), `E'é\\'`},
		{PrintableText("'\\\x1b\u009b"), `E'''\\\u001b\u009b'`},
		{odd.Quoted(), `"a.\"""."b` + "\n" + `\"`},
		{odd.Printable(), `"a.\""".U&"b\000a\\"`},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
