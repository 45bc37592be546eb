package control

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// steering is an edit of a gate in progress, with the outcome that the operator will get.
type steering struct {
	*gates.Draft
	outcome *admin.Outcome
}

// did records an action with the same words in the audit log and in the outcome.
func (st steering) did(action audit.Action, format string, args ...any) {
	st.Record(action, format, args...)
	st.outcome.Done = append(st.outcome.Done, fmt.Sprintf(format, args...))
}

func (st steering) warn(format string, args ...any) {
	st.outcome.Warnings = append(st.outcome.Warnings, fmt.Sprintf(format, args...))
}

// steer runs edit on a slot's gate, stores the result, and returns what to tell the operator.
func (s *Server) steer(
	ctx context.Context, q *slots.Queue, actor audit.Actor, edit func(steering) error,
) (admin.Outcome, error) {
	outcome := admin.Outcome{Done: []string{}}
	if q.SetAside() {
		return outcome, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"%q is a feed that was set aside, and can only be read", q.Slot)
	}
	ctx, receipt := commit.WithReceipt(ctx)
	err := q.Edit(ctx, actor, func(d *gates.Draft) error { return edit(steering{Draft: d, outcome: &outcome}) })
	if err != nil {
		return admin.Outcome{}, err
	}
	if warning := receipt.Warning(); warning != "" && !outcome.DryRun {
		outcome.Warnings = append(outcome.Warnings, warning)
	}
	s.Ledger.Await(ctx)
	outcome.Slot = s.slotNamed(q.Slot)
	if outcome.State == admin.Tunnelled {
		outcome.Warnings = append(outcome.Warnings,
			"the slot is still on the upstream; this counts once its consumer streams through the relay")
	}
	return outcome, nil
}

func (s *Server) setDelay(ctx context.Context, c command[*admin.Duration]) (admin.Outcome, error) {
	q, err := s.Slots.Queue(c.name)
	if err == nil && c.args != nil && (*c.args < 0 || time.Duration(*c.args) > units.MaxDelay) {
		err = protocol.Errorf(protocol.InvalidParameterValue, "a delay is from 0 to %s", admin.Duration(units.MaxDelay))
	}
	if err != nil {
		return admin.Outcome{}, err
	}
	defer s.Baselines.Take(ctx, c.name)
	return s.steer(ctx, q, c.actor, func(st steering) error {
		before, whose := st.DelayUnder(q.Policy()), ", its default"
		st.OwnDelay, st.Delay = c.args != nil, 0
		if st.OwnDelay {
			st.Delay, whose = time.Duration(*c.args), ""
		}
		st.did(audit.Set, "set the delay to %s%s; it was %s",
			admin.Duration(st.DelayUnder(q.Policy())), whose, admin.Duration(before))
		return nil
	})
}

func (s *Server) pause(ctx context.Context, c command[adminsock.None]) (admin.Outcome, error) {
	q, err := s.Slots.Queue(c.name)
	if err != nil {
		return admin.Outcome{}, err
	}
	defer s.Baselines.Take(ctx, c.name)
	return s.steer(ctx, q, c.actor, func(st steering) error {
		if next := st.Pause(); next != st.Gate {
			text := "paused the slot"
			if st.Stepped > max(st.Delivery.Passed, st.Delivery.Offered) {
				text += ", and took back the steps that its consumer has not had yet"
			}
			st.Gate = next
			st.did(audit.Pause, "%s", text)
		} else {
			st.warn("the slot was paused already")
		}
		return nil
	})
}

func (s *Server) resume(ctx context.Context, c command[adminsock.None]) (admin.Outcome, error) {
	q, err := s.Slots.Queue(c.name)
	if err != nil {
		return admin.Outcome{}, err
	}
	return s.steer(ctx, q, c.actor, func(st steering) error {
		before := st.Gate
		var lifted feedback.Action
		st.Gate, lifted = before.Resume()
		switch lifted {
		case feedback.Paused:
			st.did(audit.Resume, "ended the pause")
		case feedback.Held:
			if gap := before.Hold.Gap; gap.Set() {
				st.did(audit.Resume, "accepted the backlog up to %s as it was spooled, although %s", gap.Until, gap.Cause)
				break
			}
			if before.Hold.ForStaleSkip() {
				st.dropStale(feedback.Item{Position: before.Hold.Position, XID: before.Hold.XID, Numbering: before.Hold.Numbering})
			}
			st.did(audit.Resume, "lifted the hold before %s%s",
				audit.Item(before.Hold.XID, before.Hold.Position), st.fate(before.Hold.Position))
		case feedback.Stopped:
			st.did(audit.Resume, "lifted the stop point before %s%s", stopText(before.Stop), st.fate(before.Stop.Position))
		default:
			st.warn("the slot was not paused, held or stopped")
		}
		if st.Hold.Position != 0 {
			st.warn("the slot is still held before %s; another resume lifts that", audit.Item(st.Hold.XID, st.Hold.Position))
		} else if st.Stop.Set() {
			st.warn("the slot still stops before %s; another resume lifts that", stopText(st.Stop))
		}
		return nil
	})
}

// dropStale removes an item's skip if that skip is stale, and so no longer applies.
func (st steering) dropStale(item feedback.Item) {
	if st.Skip(item.Position).Stale(item.Numbering) {
		st.SetSkip(feedback.Skip{Position: item.Position})
		st.did(audit.Unskip, "removed the skip of %s, which no longer applied", audit.Item(item.XID, item.Position))
	}
}

// fate says whether the item at pos is skipped, as a clause that ends a sentence.
func (st steering) fate(pos protocol.LSN) string {
	switch skip := st.Skip(pos); {
	case skip.Whole:
		return ", which is skipped"
	case skip.Partial():
		return ", part of which is skipped"
	case pos != 0:
		return ", which is not skipped"
	}
	return ""
}

func stopText(stop feedback.Stop) string {
	return admin.Stop{Ref: admin.Ref{XID: stop.XID, CommitLSN: stop.Position}, Time: stop.Time}.String()
}
