package upkeep

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

func TestAJobWaitsOnlyForOneWhoseFeedItCouldJoin(t *testing.T) {
	var c Creator
	begin := func(publication string, pos protocol.LSN) error {
		end, err := c.AwaitTurn(st.Impatient(), st.Key(publication), pos)
		if err == nil {
			end()
		}
		return err
	}
	endFirst, err := c.AwaitTurn(t.Context(), st.Key("p"), 200)
	st.Must(t, err)

	st.Is(t, "with another key", begin("q", 300), nil)
	st.Is(t, "at an earlier position", begin("p", 100), nil)
	st.Is(t, "at the same position", begin("p", 200), st.ErrWouldWait)
	st.Is(t, "at a later position", begin("p", 300), st.ErrWouldWait)
	endFirst()
	st.Is(t, "after the first, and those that gave up", begin("p", 300), nil)
}
