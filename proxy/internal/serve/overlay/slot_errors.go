package overlay

import (
	"cmp"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// slotRefusal returns PostgreSQL's error for a call of a slot function whose verdict is not 'ok'.
func (o *Overlay) slotRefusal(c call) error {
	name := c.Name + c.From
	info, _ := o.relay.Slots.Find(name)
	switch {
	case c.Verdict == "exists":
		return slots.Duplicate(c.Name + c.To)
	case c.Verdict == "name":
		return cmp.Or((c.Name + c.To).Validate(), errors.New("invalid slot name"))
	case c.Verdict == "active" && o.relay.Dialer.Owns(name):
		return protocol.Errorf(protocol.ObjectInUse, "replication slot name %q belongs to the relay", name)
	case c.Verdict == "active":
		return slots.ActiveFor(name, c.ActivePID)
	case c.Verdict == "database":
		return slots.OtherDatabase(name)
	case c.Verdict == "type" && (c.Function == copyLogical) != (info.Logical != nil):
		return slots.CopyAsOtherType(name, info.Logical != nil)
	case c.Verdict == "type":
		return slots.ErrCopyOtherPlugin
	case c.Function != advance:
		return slots.ErrCopyUnreserved
	case info.Invalidated:
		return slots.Worded(slots.Invalidated(name), o.relay.Cluster.MajorVersion(), slots.ByAdvance)
	case info.Flushed == 0:
		return slots.CannotAdvance(name)
	}
	return slots.AdvanceBackwards(c.UpToLSN, info.Flushed, o.relay.Cluster.MajorVersion())
}
