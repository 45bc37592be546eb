package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// horizonPatience is how long a consumer that replays WAL may stream without hot
// standby feedback before it counts as having none, as with hot_standby = off.
const horizonPatience = 30 * time.Second

// Takeover is the state of a physical slot whose original is still upstream.
type Takeover struct {
	// Status is the consumer's last report on this connection. It is zero before the first report.
	Status protocol.StandbyStatus
	// HorizonReported says that hot standby feedback came on this connection.
	HorizonReported bool
	StreamingFor    time.Duration
	SpoolStart      protocol.LSN
}

// Protected reports whether the relay can stand in for the original: the spool has the WAL that the consumer needs, and
// the consumer's xmin is known.
func (t Takeover) Protected() bool {
	if t.Status.Flush == 0 || t.Status.Flush < t.SpoolStart {
		return false
	}
	replays := t.Status.Apply != 0
	return t.HorizonReported || !replays || t.StreamingFor >= horizonPatience
}
