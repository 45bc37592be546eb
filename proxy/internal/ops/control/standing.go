package control

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

const (
	// settleTimeout is how long a consumer gets to say what became of an item that is in flight.
	settleTimeout = 2 * time.Second
	settlePoll    = 10 * time.Millisecond
)

// settle waits a moment for an item that is in flight to be applied, or for its stream to end.
func (r *reading) settle(ctx context.Context, item feedback.Item) {
	deadline := time.Now().Add(settleTimeout)
	for asked := false; time.Now().Before(deadline) && ctx.Err() == nil; asked = true {
		err := r.refresh()
		if err != nil || r.delivery.Standing(item, r.Reported) != feedback.InFlight {
			return
		}
		if !asked {
			r.gate.Wake() // The stream then asks its consumer for a reply.
		}
		notify.Pause(ctx, settlePoll, nil)
	}
}

// checkAhead refuses to decide about an item that the gate can no longer keep from the consumer, and warns if the
// consumer may have the item already. The verb says what the operator is trying to do.
func (r *reading) checkAhead(st steering, item feedback.Item, verb string) error {
	if err := r.refresh(); err != nil {
		return err
	}
	name := audit.Item(item.XID, item.Position)
	switch st.Delivery.GateReach(item, st.Skip(item.Position), r.Reported) {
	case feedback.GoneSkipped:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot %s %s: it was skipped, and the slot has passed it", verb, name).
			WithHint("Get its changes with walrelay queue show --sql, or go back with walrelay slot rewind.")
	case feedback.GoneApplied:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot %s %s: the consumer has already applied it", verb, name).
			WithDetail("It has reported all before %s.", r.applied).
			WithHint("To keep later transactions from it, run walrelay slot pause.")
	case feedback.GoneInFlight:
		return protocol.Errorf(protocol.ObjectInUse,
			"cannot %s %s: it has been sent, and the consumer may be applying it", verb, name).
			WithHint("Run walrelay slot pause, stop the consumer (ALTER SUBSCRIPTION ... DISABLE), and try again.")
	case feedback.InReachIfResent:
		st.warn("%s was sent before, or may have been; "+
			"this counts if the consumer has not applied it, and asks for it again", name)
	case feedback.InReach:
	}
	return nil
}
