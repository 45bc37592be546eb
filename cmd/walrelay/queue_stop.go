package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// catchUpPoll is how often stop-before --catch-up asks how far the consumer has come.
const catchUpPoll = 100 * time.Millisecond

func (a *app) queueStopBefore() *cobra.Command {
	var stop admin.StopRequest
	command := a.audited(a.onSlot("queue", "stop-before SLOT",
		"Have the slot stop before a transaction, an LSN or a time",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
			outcome, err := relay.StopBefore(command.Context(), slot, stop)
			if err != nil {
				return err
			}
			if !stop.CatchUp {
				return a.showOutcome(command, outcome)
			}
			if !a.json {
				if err := a.showOutcome(command, outcome); err != nil {
					return err
				}
			}
			if outcome.Slot, err = awaitStop(command, relay, outcome.Slot); err != nil {
				return err
			}
			return show(a, command, outcome, fmt.Sprintf("%s: the consumer has applied all before it\n", slot))
		}))
	command.Long = command.Short +
		".\n\nIt stays there until walrelay slot resume. A slot has one stop point.\n" + timeHelp
	selectorFlags(command, &stop.Selector, false)
	command.Flag("lsn").Usage = "the first transaction that commits at this LSN or later"
	command.Flags().BoolVar(&stop.CatchUp, "catch-up", false,
		"send all before it now, despite a delay or a pause, and wait until that is applied")
	command.MarkFlagsOneRequired("xid", "lsn", "time")
	return command
}

// awaitStop waits until a slot's consumer has applied everything before the stop point, and returns the slot as it is
// then.
func awaitStop(command *cobra.Command, relay *adminclient.Client, slot admin.Slot) (admin.Slot, error) {
	ctx, name := command.Context(), slot.Name
	var target protocol.LSN
	if slot.Gate != nil && slot.Gate.Stop != nil {
		target = slot.Gate.Stop.CommitLSN
	}
	for told := false; ; {
		if arrived, err := atStop(slot, target); arrived || err != nil {
			return slot, err
		}
		if !slot.Active && !told {
			told = true
			command.PrintErrln("waiting for the slot's consumer to connect")
		}
		pause(ctx, catchUpPoll)
		status, err := askStatus(ctx, relay)
		if ctx.Err() != nil {
			return slot, errors.New("stopped waiting; the slot goes on to its stop point")
		}
		if err != nil {
			return slot, err
		}
		i := slices.IndexFunc(status.Slots, func(s admin.Slot) bool { return s.Name == name })
		if i < 0 {
			return slot, fmt.Errorf("the slot %q was dropped", name)
		}
		slot = status.Slots[i]
	}
}

// atStop reports whether a slot's consumer has reached the stop point at target. It fails if the consumer cannot get
// there without an operator.
func atStop(slot admin.Slot, target protocol.LSN) (bool, error) {
	switch gate, applied := slot.Gate, max(slot.FlushLSN, slot.ReplayLSN); {
	case gate == nil || gate.Stop == nil || gate.Stop.CommitLSN != target:
		return false, errors.New("the stop point was lifted or moved before the consumer reached it")
	case applied > target:
		return false, fmt.Errorf("the consumer has applied %s, which it had got before the stop point was set",
			gate.Stop)
	case hasAllBefore(gate, applied, target) && (gate.Stop.Reached || gate.Hold != nil && gate.Hold.CommitLSN == target):
		return true, nil
	case gate.Paused,
		gate.Hold != nil && gate.Hold.CommitLSN < target,
		slot.Resent != nil && slot.Resent.CommitLSN < target:
		return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the slot cannot reach its stop point yet").
			WithDetail("%s.", obstacle(slot)).
			WithHint("The stop point stays. Deal with that, and run this again to wait for it.")
	}
	return false, nil
}

// hasAllBefore reports whether a consumer that has applied a position has all before the transaction at target.
func hasAllBefore(gate *admin.Gate, applied, target protocol.LSN) bool {
	next := gate.Next
	return applied == target || next != nil && next.CommitLSN == target && next.FromLSN != 0 && applied >= next.FromLSN
}

// obstacle says what keeps a slot from its stop point.
func obstacle(slot admin.Slot) string {
	causes := gateNotes(slot)
	if hold := slot.Gate.Hold; hold != nil {
		causes = append(causes, fmt.Sprintf("held before %s: %s", hold.Ref, hold.Cause))
	}
	if resent := slot.Resent; resent != nil {
		causes = append(causes, fmt.Sprintf("%s has been resent %d times", resent.Ref, resent.Times))
	}
	return strings.Join(causes, "; ")
}
