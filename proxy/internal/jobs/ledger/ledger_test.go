package ledger

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestALedgerIsReadWholeOrNotAtAll(t *testing.T) {
	written := &Ledger{
		Format: format, Lineage: 1<<63 + 1, Timeline: 2, Keys: []catalog.FeedKey{st.Key(`it's "p"`)},
		Entries: []feedback.LedgerEntry{{Name: "s", Database: "shop", From: 100, Feed: 3, Key: 1}},
	}
	text, err := written.encode()
	st.Must(t, err)
	read, err := Decode(text)
	st.Must(t, err)
	st.Equal(t, "the ledger", read, written)
	st.Equal(t, "it needs quoting", strings.ContainsAny(text, `'" ,:=\`), false)

	written.Format++
	newer, err := written.encode()
	st.Must(t, err)
	written.Format, written.Entries[0].Name = format, "s'"
	misnamed, err := written.encode()
	st.Must(t, err)
	for _, bad := range []string{text[:len(text)-4], text[:20] + "AAAA" + text[24:], "x", newer, misnamed} {
		if _, err := Decode(bad); err == nil {
			t.Errorf("%s was read", bad)
		}
	}
}
