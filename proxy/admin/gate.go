package admin

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Gate is whatever keeps transactions from a logical slot's consumer.
type Gate struct {
	// State is the first of these that applies: paused, held, stopped (at the stop point), delayed, open.
	State  string   `json:"state"`
	Delay  Duration `json:"delay_seconds"`
	Paused bool     `json:"paused"`
	Stop   *Stop    `json:"stop,omitempty"`
	Hold   *Hold    `json:"hold,omitempty"`
	// HoldRules are the slot's hold rules, as the config file writes them.
	HoldRules []string `json:"hold_rules,omitempty"`
	// Skips counts the pending transactions that have a skip.
	Skips int `json:"skips"`
	// Next is set while the slot's stream waits at the gate.
	Next *Next `json:"next,omitempty"`
}

// Ref names a transaction. With a zero XID it names a logical message outside any transaction.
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
	// Reached says that everything before the stop point has been sent.
	Reached bool `json:"reached"`
}

func (s Stop) String() string {
	if !s.Time.IsZero() {
		return Point{Time: s.Time}.String()
	}
	return s.Ref.String()
}

// Hold names the transaction before which the gate has stopped the slot by itself, as for a hold rule.
type Hold struct {
	Ref
	Cause string `json:"cause"`
}

// Next is the transaction that a stream waits for.
type Next struct {
	Ref
	ReleaseTime time.Time `json:"release_time"`
	// FromLSN is how far the consumer confirms meanwhile, if that is not CommitLSN. It is set for other plugins than
	// pgoutput.
	FromLSN protocol.LSN `json:"from_lsn,omitzero"`
}

// Resent is a transaction that the consumer keeps asking for, and so is likely to fail on.
type Resent struct {
	Ref
	Times int `json:"times"`
}
