package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// gateCell describes a slot's gate in a word or two, for the GATE column.
func gateCell(slot admin.Slot) string {
	switch gate := slot.Gate; {
	case gate == nil:
		return "-"
	case gate.State == "delayed":
		return fmt.Sprint("delayed ", gate.Delay)
	default:
		return gate.State
	}
}

// gateNotes returns sentences that say what keeps transactions from a slot's consumer, and what to do about it.
// A hold is among the problems instead.
func gateNotes(slot admin.Slot) (notes []string) {
	add := func(format string, args ...any) { notes = append(notes, fmt.Sprintf(format, args...)) }
	gate := slot.Gate
	if gate == nil {
		return notes
	}
	if gate.Paused {
		add("paused until walrelay slot resume %s", slot.Name)
	}
	if stop := gate.Stop; stop != nil && stop.Reached {
		add("stopped before %s until walrelay slot resume %s", stop, slot.Name)
	} else if stop != nil {
		add("will stop before %s", stop)
	}
	if gate.State == "delayed" && gate.Next != nil {
		due := gate.Next.ReleaseTime.Local().Format(time.DateTime)
		add("the delay keeps %s; %s is due at %s", size(slot.DelayedBytes), gate.Next.Ref, due)
	} else if gate.State != "delayed" && gate.Delay > 0 {
		add("its delay is %s", gate.Delay)
	}
	if gate.Skips > 0 {
		add("pending transactions with a skip: %d", gate.Skips)
	}
	if len(gate.HoldRules) > 0 && gate.Hold == nil {
		add("its hold rules are %s", strings.Join(gate.HoldRules, ", "))
	}
	return notes
}
