package physical

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestAnOverlapIsTakenOffTheMessagesAndCompared(t *testing.T) {
	for name, c := range map[string]struct {
		messages []string
		// rest is what is left for the spool, and empty if the WAL differs.
		rest string
	}{
		"in one message":         {[]string{"abc\x00\x00new"}, "new"},
		"cut within the data":    {[]string{"a", "bc\x00\x00new"}, "new"},
		"cut within the zeros":   {[]string{"abc\x00", "\x00", "new"}, "new"},
		"other data":             {[]string{"a", "xc\x00\x00new"}, ""},
		"data in place of zeros": {[]string{"abc\x00", "xnew"}, ""},
	} {
		o, pos, rest := overlap{from: 100, end: 105, data: []byte("abc")}, protocol.LSN(100), ""
		for _, text := range c.messages {
			m := protocol.XLogData{Start: pos, Data: []byte(text)}
			pos += protocol.LSN(len(text))
			matches := o.consume(&m)
			if !matches {
				break
			}
			rest += string(m.Data)
			if m.Start+protocol.LSN(len(m.Data)) != pos {
				t.Errorf("%s: what is left of %q starts at %s", name, text, m.Start)
			}
		}
		if rest != c.rest {
			t.Errorf("%s: %q is left, want %q", name, rest, c.rest)
		}
	}
}
