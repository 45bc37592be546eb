package problems

import (
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

var (
	errMirror       = errors.New("this relay is a mirror, and is not promoted")
	errNeverReached = errors.New("the relay has never reached its upstream")
	errReplaced     = errors.New("the relay was replaced by its mirror, or cannot tell yet")
)

// MayServe returns an error, in fixed words, if the relay refuses every consumer. The upstream's state does not count,
// since the relay serves its spool without the upstream.
func MayServe(s admin.Status) error {
	switch {
	case s.IsMirror():
		return errMirror
	case s.Spool.SystemID == 0:
		return errNeverReached
	case s.Mirror != nil && s.Mirror.Refusing:
		return errReplaced
	}
	return nil
}

func notServing(f Facts) []admin.Problem {
	err := MayServe(*f.Status)
	if err == nil || f.Status.IsMirror() {
		return nil
	}
	p := admin.Problem{
		Kind: admin.KindNotServing, Level: admin.Failure, Subject: "relay", Cause: "consumers are refused: " + err.Error(),
		Remedy: "Let the relay reach its upstream.",
	}
	if errors.Is(err, errReplaced) {
		p.Remedy = "Let the relay reach its upstream or its mirror. If the mirror was promoted, keep this relay stopped."
	}
	return []admin.Problem{p}
}

const makeRoom = "Let the slot that is furthest behind catch up, drop it, or raise spool.max_size."

func upstreamState(f Facts) []admin.Problem {
	u := f.Status.Upstream
	if u.Connected() && u.Problem == nil {
		return nil
	}
	p := admin.Problem{
		Kind: admin.KindUpstreamDown, Level: admin.Failure, Subject: "upstream", Cause: "the relay is " + u.State,
		Remedy: "Check the upstream, the network and the login. The relay keeps trying, and meanwhile serves what it has.",
	}
	switch {
	case u.State == "halted":
		p.Kind = admin.KindUpstreamHalted
		p.Remedy = "Point the relay at the right server. Or let consumers drain it, and start it on an empty directory."
	case u.State == "paused":
		p.Kind, p.Remedy = admin.KindSpoolFull, makeRoom
	case u.Problem == nil:
		p.Level, p.Cause, p.Remedy = admin.Warning, "the relay is still connecting", "Look again in a moment."
	}
	return []admin.Problem{withError(p, u.Problem)}
}

// AbsentAckSlot words the warning about a name in upstream.ack_slots that is no slot's.
func AbsentAckSlot(name protocol.SlotName) string {
	return fmt.Sprintf("upstream.ack_slots names the slot %q, which the relay does not have", name)
}

func upstreamWarnings(f Facts) (list []admin.Problem) {
	warning := f.Status.Upstream.Warning
	for _, name := range f.AbsentAckSlots {
		list = append(list, admin.Problem{
			Kind: admin.KindUpstreamWarning, Level: admin.Warning, Subject: "slot " + string(name), Cause: AbsentAckSlot(name),
			Remedy: "Create the slot, or take it out of upstream.ack_slots and restart the relay.",
		})
		if warning == AbsentAckSlot(name) {
			warning = ""
		}
	}
	if warning != "" {
		list = append(list, admin.Problem{
			Kind: admin.KindUpstreamWarning, Level: admin.Warning, Subject: "upstream", Cause: warning,
			Remedy: "Remove that cause. Until then the upstream may not be keeping what consumers need.",
		})
	}
	return list
}
