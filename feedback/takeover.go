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
	// Status is the consumer's last report on this connection; zero before the first.
	Status protocol.StandbyStatus
	// HorizonReported says that hot standby feedback came on this connection.
	HorizonReported bool
	StreamingFor    time.Duration
	SpoolStart      protocol.LSN
}

// Protected reports whether the relay can stand in for the original: the spool has
// the WAL that the consumer needs, and its xmin is known.
func (t Takeover) Protected() bool {
	if t.Status.Flush == 0 || t.Status.Flush < t.SpoolStart {
		return false
	}
	replays := t.Status.Apply != 0
	return t.HorizonReported || !replays || t.StreamingFor >= horizonPatience
}

// Original is what the upstream says of a slot that is being taken over.
type Original struct {
	// Recorded is its position when the takeover began, and Current its position now.
	Recorded, Current protocol.LSN
	// PositionHidden says that the upstream would not tell one of the two.
	PositionHidden bool
	// Synchronized says that synchronized_standby_slots names it.
	Synchronized bool
	// Logical says that the name now belongs to a logical slot.
	Logical bool
}

// ReasonToKeep says why the original must not be dropped, or "" if it may be.
func (o Original) ReasonToKeep() string {
	switch {
	case o.Synchronized:
		return "synchronized_standby_slots names it"
	case o.Logical:
		return "a logical slot has taken its name"
	case o.PositionHidden:
		return "the relay cannot see whether it has moved (on PostgreSQL 14 that takes an SQL login)"
	// A crash of the upstream moves a slot back, and invalidation clears its position.
	case o.Current > o.Recorded:
		return "it has moved since the takeover began, so something else uses it"
	}
	return ""
}
