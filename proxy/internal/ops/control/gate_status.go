package control

import (
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
)

// gateStatus returns nil for a gate that does nothing.
func gateStatus(info slots.Info) *admin.Gate {
	if !info.Gated() {
		return nil
	}
	q := info.Queue
	state := q.State()
	delivery, waiting := q.Progress()
	gate := &admin.Gate{
		State: "open", Delay: admin.Duration(q.DelayInForce()), Paused: state.Paused,
		Skips: q.SkipsFrom(delivery.Applied(max(info.Flushed, info.Replayed))),
	}
	for _, rule := range q.Policy().Hold {
		gate.HoldRules = append(gate.HoldRules, rule.String())
	}
	if stop := state.Stop; stop.Set() {
		gate.Stop = &admin.Stop{Ref: admin.Ref{XID: stop.XID, CommitLSN: stop.Position}, Time: stop.Time, CatchUp: stop.CatchUp, Reached: stop.Reached}
	}
	if hold := state.Hold; hold.Position != 0 {
		gate.Hold = &admin.Hold{Ref: admin.Ref{XID: hold.XID, CommitLSN: hold.Position}, Cause: gates.HoldCause(hold)}
	}
	if waiting.Position != 0 {
		gate.Next = &admin.Next{Ref: admin.Ref{XID: waiting.XID, CommitLSN: waiting.Position}, ReleaseTime: state.Release(q.Policy(), waiting.Item)}
	}
	switch {
	case state.Paused:
		gate.State = string(feedback.Paused)
	case gate.Hold != nil:
		gate.State = string(feedback.Held)
	case state.Stop.Reached:
		gate.State = string(feedback.Stopped)
	case gate.Delay > 0:
		gate.State = string(feedback.Delayed)
	}
	return gate
}

// resentStatus returns nil unless the consumer keeps failing on a transaction that is not skipped.
func resentStatus(info slots.Info) *admin.Resent {
	delivery, _ := info.Queue.Progress()
	resent := delivery.Resent
	if !delivery.Suspect(max(info.Flushed, info.Replayed)) || info.Queue.Skip(resent.Position).Whole {
		return nil
	}
	return &admin.Resent{Ref: admin.Ref{XID: resent.XID, CommitLSN: resent.Position}, Times: resent.Times}
}

// netOfDelay takes out of a logical slot's lag what is not due yet. If the spool cannot be
// read, the lag stays whole.
func netOfDelay(p admin.Progress, q *slots.Queue) admin.Progress {
	if q == nil || p.LagBytes == 0 {
		return p
	}
	delay := q.DelayInForce()
	dueBy := clock.Ago(delay)
	source, err := q.Locate(p.FlushLSN)
	if err != nil {
		return p
	}
	received, err := source.Log.ReceivedAt(p.FlushLSN)
	if err != nil {
		return p
	}
	if p.Lag = admin.Duration(max(0, time.Since(clock.Past(received))-delay).Round(time.Millisecond)); delay == 0 {
		return p
	}
	due := p.FlushLSN
	for received.Before(dueBy) {
		reached, err := source.Log.ReceivedBefore(dueBy)
		if err != nil {
			return p
		}
		if due = max(due, min(reached, source.Until)); due < source.Until || source.Until == protocol.MaxLSN {
			break
		}
		if source, err = q.Locate(due); err != nil {
			return p
		}
	}
	lag := min(due.Since(p.FlushLSN), p.LagBytes)
	p.LagBytes, p.DelayedBytes = lag, p.LagBytes-lag
	return p
}
