package salvage

import (
	"errors"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

func TestNothingIsReplayedForASlotThatIsGone(t *testing.T) {
	read := func(pos protocol.LSN) ([]byte, error) {
		t.Errorf("the WAL at %s was read for replay", pos)
		return nil, errors.New("no WAL")
	}
	j := &job{
		Salvager: &Salvager{Slots: &slots.Table{}}, name: "gone",
		feeder: &feeder{wal: walSource{size: 1 << 20}, read: read, pos: 8},
	}
	if err := j.decodeTo(t.Context(), 16); err == nil || !strings.Contains(err.Error(), "dropped or invalidated") {
		t.Errorf("got %v", err)
	}
}
