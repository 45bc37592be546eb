package control

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
)

// gateStatus describes a logical slot's gate. It returns nil for a gate that does nothing.
func gateStatus(info slots.Info) *admin.Gate {
	if !info.Gated() {
		return nil
	}
	q := info.Queue
	state, policy := q.State(), q.Policy()
	delivery, waiting := q.Progress()
	gate := &admin.Gate{
		State: "open", Delay: admin.Duration(state.DelayUnder(policy)), Paused: state.Paused,
		Skips: q.SkipsFrom(delivery.Applied(max(info.Flushed, info.Replayed))),
	}
	for _, rule := range policy.Hold {
		gate.HoldRules = append(gate.HoldRules, rule.String())
	}
	if stop := state.Stop; stop.Set() {
		gate.Stop = &admin.Stop{
			Ref:  admin.Ref{XID: stop.XID, CommitLSN: stop.Position},
			Time: stop.Time, CatchUp: stop.CatchUp, Reached: stop.Reached,
		}
	}
	if hold := state.Hold; hold.Set() {
		gate.Hold = &admin.Hold{Ref: admin.Ref{XID: hold.XID, CommitLSN: hold.Position}, Cause: gates.HoldCause(hold)}
	}
	if waiting.Position != 0 {
		gate.Next = &admin.Next{
			Ref:         admin.Ref{XID: waiting.XID, CommitLSN: waiting.Position},
			ReleaseTime: state.Release(policy, waiting.Item), FromLSN: waiting.From,
		}
	}
	if restraint := state.Restraint(policy); restraint.Closed() {
		gate.State = string(restraint)
	}
	return gate
}

// resentStatus names the transaction that the consumer keeps failing on. It returns nil if there is no such
// transaction, or if it is skipped.
func resentStatus(info slots.Info) *admin.Resent {
	delivery, _ := info.Queue.Progress()
	resent := delivery.Resent
	if !info.Failing() {
		return nil
	}
	return &admin.Resent{Ref: admin.Ref{XID: resent.XID, CommitLSN: resent.Position}, Times: resent.Times}
}

// netOfDelay returns a logical slot's progress without the lag that is due to its delay, which goes into DelayedBytes.
// If the spool cannot be read, LagBytes stays as it is.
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
	p.Lag = admin.Duration(max(0, time.Since(clock.Past(received))-delay).Round(time.Millisecond))
	if delay == 0 {
		return p
	}
	due := p.FlushLSN
	for received.Before(dueBy) {
		reached, err := source.Log.ReceivedBefore(dueBy)
		if err != nil {
			return p
		}
		due = max(due, min(reached, source.Until))
		if due < source.Until || source.Until == protocol.MaxLSN {
			break
		}
		source, err = q.Locate(due)
		if err != nil {
			return p
		}
	}
	lag := min(due.Since(p.FlushLSN), p.LagBytes)
	p.LagBytes, p.DelayedBytes = lag, p.LagBytes-lag
	return p
}
