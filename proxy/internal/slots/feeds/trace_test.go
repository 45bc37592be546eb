package feeds_test

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestAShareIsTracedThroughAFeedThatHasBeenCut(t *testing.T) {
	fork, left := queuetest.End(1), queuetest.End(2)
	for name, c := range map[string]struct {
		first  protocol.XID
		traced bool
		lost   protocol.LSN
	}{
		"whole":   {first: 3, traced: true, lost: queuetest.Position(3)},
		"trimmed": {first: 4, lost: fork},
	} {
		t.Run(name, func(t *testing.T) {
			r := st.Open(t)
			old, next := r.AddFeed("p", fork).Share(0), r.AddFeed("p", queuetest.End(c.first-1)).Share(0)
			r.Commit(next.Feed, c.first, 5, time.Now())
			cut := feedback.Cut{At: fork, End: left, Lost: protocol.MaxLSN}
			st.Must(t, old.NoteHandover(catalog.Handover{To: next.Ref(), Cut: cut}))
			// A slot with a leg on it has been handed on since the cut.
			st.Must(t, old.NoteHandover(catalog.Handover{To: r.AddFeed("p", fork).Share(0).Ref()}))

			trace, err := next.Trace(t.Context(), fork)

			st.Must(t, err)
			st.Equal(t, "it has an origin", trace.Origin != nil, c.traced)
			st.Equal(t, "the first lost item", trace.Lost, c.lost)
		})
	}
}
