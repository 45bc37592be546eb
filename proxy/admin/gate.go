package admin

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Gate is whatever keeps transactions from a logical slot's consumer.
type Gate struct {
	// State is the first that holds of paused, held, stopped (at its stop point), delayed and open.
	State  string   `json:"state"`
	Delay  Duration `json:"delay_seconds"`
	Paused bool     `json:"paused"`
	Stop   *Stop    `json:"stop,omitempty"`
	Hold   *Hold    `json:"hold,omitempty"`
	// HoldRules are as the config file writes them.
	HoldRules []string `json:"hold_rules,omitempty"`
	// Skips counts the pending transactions that have one.
	Skips int `json:"skips"`
	// Next is set while a stream waits at the gate.
	Next *Next `json:"next,omitempty"`
}

// Ref names a transaction, or without an XID a logical message outside one.
type Ref struct {
	XID       protocol.XID `json:"xid,omitzero"`
	CommitLSN protocol.LSN `json:"commit_lsn,omitzero"`
}

func (r Ref) String() string {
	switch {
	case r.XID == 0:
		return r.CommitLSN.String()
	case r.CommitLSN == 0:
		return fmt.Sprint("transaction ", r.XID)
	}
	return fmt.Sprintf("transaction %d at %s", r.XID, r.CommitLSN)
}

// Stop is a stop point. Until its transaction is spooled it has only the ID, the LSN or the time that was given.
type Stop struct {
	Ref
	Time    time.Time `json:"time,omitzero"`
	CatchUp bool      `json:"catch_up,omitzero"`
	// Reached says that all before it has been sent.
	Reached bool `json:"reached"`
}

func (s Stop) String() string {
	if !s.Time.IsZero() {
		return Point{Time: s.Time}.String()
	}
	return s.Ref.String()
}

// Hold is the transaction that a slot has stopped before by itself.
type Hold struct {
	Ref
	Cause string `json:"cause"`
}

// Next is the transaction that a stream waits for.
type Next struct {
	Ref
	ReleaseTime time.Time `json:"release_time"`
}

// Resent is a transaction that the consumer keeps asking for, and so is likely to fail on.
type Resent struct {
	Ref
	Times int `json:"times"`
}
