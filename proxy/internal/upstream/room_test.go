package upstream

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestOnlyTheLimitOnWalsendersAsksForRoom(t *testing.T) {
	for message, want := range map[string]bool{
		`number of requested standby connections exceeds "max_wal_senders" (currently 4)`: true,
		`too many connections for role "replicator"`:                                      false,
		"sorry, too many clients already":                                                 false,
	} {
		if got := outOfWalsenders(protocol.Fatalf(protocol.TooManyConnections, "%s", message)); got != want {
			t.Errorf("%s: got %t", message, got)
		}
	}
}
