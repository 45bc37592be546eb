package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhenAFeedTakesInOpenTransactions(t *testing.T) {
	for facts, want := range map[Staging]protocol.Streaming{
		{Major: 14}:               protocol.StreamingOff,
		{Major: 15}:               protocol.StreamingOn,
		{Major: 16}:               protocol.StreamingParallel,
		{Major: 18, Opaque: true}: protocol.StreamingOff,
		{Major: 18, Parked: true}: protocol.StreamingOff,
		{Major: 18, Failed: true}: protocol.StreamingOff,
	} {
		if got := facts.Streaming(); got != want {
			t.Errorf("%+v: got %d, want %d", facts, got, want)
		}
	}
}
