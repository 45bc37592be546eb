package admin

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// Parallel describes a slot whose subscriber may apply a backlog with several workers.
type Parallel struct {
	Workers int `json:"workers"`
	// State is a fixed word for how transactions are sent now, which docs/parallel.md lists. Cause says the same in a
	// clause.
	State string `json:"state"`
	Cause string `json:"cause"`
	// Transactions counts those that were sent to a worker since the relay's start.
	Transactions uint64 `json:"transactions"`
	// GroupsFromLSN is where the last table copy in the slot's database is known to have ended. It is left out while one
	// may be running.
	GroupsFromLSN protocol.LSN `json:"groups_from_lsn,omitzero"`
}

// String returns a line for the status, which is empty for nil.
func (p *Parallel) String() string {
	if p == nil {
		return ""
	}
	return fmt.Sprintf("it may use %d parallel workers; %s", p.Workers, p.Cause)
}
