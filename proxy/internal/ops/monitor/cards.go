package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// A spool that will be full within fullSoon gets a warning, as in the alert rules. No forecast goes beyond farOff,
	// because a few minutes of growth say nothing about such a time.
	fullSoon = 4 * time.Hour
	farOff   = 30 * 24 * time.Hour
)

type spoolCard struct {
	Size, Capacity, Needed, Retained, Room string
	// Bound names what limits Capacity: spool.max_size or the volume.
	Bound                      string
	SizePercent, NeededPercent string
	Outlook                    badge
	Growth                     string
}

func newSpoolCard(s admin.Status, past *history) spoolCard {
	used, left := s.Spool.SizeBytes, s.Spool.Room()
	inUse := min(s.Needed(), used)
	percent := func(bytes uint64) string { return fmt.Sprintf("%.1f", 100*float64(bytes)/float64(max(used+left, 1))) }
	card := spoolCard{
		Size: size(used), Capacity: size(used + left), Room: size(left),
		Needed: size(inUse), Retained: size(used - inUse),
		Bound: "spool.max_size", SizePercent: percent(used), NeededPercent: percent(inUse),
	}
	if left == s.Spool.FreeBytes {
		card.Bound = "the volume"
	}
	rate, known := past.growth()
	if rate >= 1 {
		card.Growth = size(uint64(rate)) + "/s"
	}
	// A spool whose data is mostly kept for spool.retain reaches its limit without harm, since that data is trimmed.
	urgency := plain
	if inUse > used/2 || left == s.Spool.FreeBytes {
		urgency = warning
	}
	switch seconds := float64(left) / rate; {
	case isFull(s):
		card.Outlook = badge{"full", bad}
	case left == 0:
		card.Outlook = badge{"at its limit", urgency}
	case !known:
		card.Outlook = badge{"measuring growth", plain}
	case rate < 1:
		card.Outlook = badge{"not growing", good}
	case seconds > farOff.Seconds():
		card.Outlook = badge{"full in over " + span(farOff), good}
	case seconds > fullSoon.Seconds():
		urgency = plain
		fallthrough
	default:
		card.Outlook = badge{"full in " + span(time.Duration(seconds*float64(time.Second))), urgency}
	}
	return card
}

func isFull(s admin.Status) bool {
	return s.Upstream.State == "paused" ||
		slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool { return f.State == "paused" })
}

// claim is a row of the card that shows the oldest xmin, catalog_xmin and WAL. Value is empty if no consumer needs any.
type claim struct{ Name, Value, Holder string }

func claims(o admin.Oldest) []claim {
	list := []claim{
		{Name: "xmin", Holder: o.XminHolder},
		{Name: "catalog_xmin", Holder: o.CatalogXminHolder},
		{Name: "WAL", Holder: o.LSNHolder},
	}
	if o.Xmin != 0 {
		list[0].Value = fmt.Sprint(o.Xmin)
	}
	if o.CatalogXmin != 0 {
		list[1].Value = fmt.Sprint(o.CatalogXmin)
	}
	if o.LSN != 0 {
		list[2].Value = o.LSN.String()
	}
	if o.UpstreamLSN != 0 {
		list = append(list, claim{Name: "WAL on the upstream", Value: o.UpstreamLSN.String(), Holder: o.UpstreamLSNHolder})
	}
	return list
}

type closedGate struct {
	Name   string
	State  badge
	Detail string
}

// closedGates lists the gates that keep transactions back, and the failover guard if it does. Those that wait for an
// operator come first.
func closedGates(now *snapshot) (gates []closedGate) {
	if guard := now.Guard; guard != nil && guard.HeldBytes > 0 {
		detail := fmt.Sprintf("%s waiting for %s", size(guard.HeldBytes), cmp.Or(string(guard.Holder), "a standby"))
		gates = append(gates, closedGate{"failover guard", badge{"waiting", notable}, detail})
	}
	for _, slot := range now.Slots {
		if state, closed := gateBadge(slot.Gate); closed {
			gates = append(gates, closedGate{string(slot.Name), state, gateDetail(slot, now.at)})
		}
	}
	slices.SortStableFunc(gates, func(a, b closedGate) int { return cmp.Compare(b.State.Tone, a.State.Tone) })
	return gates
}

func gateBadge(gate *admin.Gate) (state badge, closed bool) {
	switch {
	case gate == nil || gate.State == "open":
		return badge{}, false
	case gate.State == "delayed":
		return badge{"delayed " + gate.Delay.String(), notable}, true
	}
	return badge{gate.State, warning}, true
}

func gateDetail(slot admin.Slot, now time.Time) string {
	switch gate := slot.Gate; {
	case gate.State == "held" && gate.Hold != nil:
		return fmt.Sprintf("before %s", gate.Hold.Ref)
	case gate.State == "stopped" && gate.Stop != nil:
		return fmt.Sprintf("before %s", gate.Stop)
	case gate.State != "delayed":
		return size(slot.LagBytes+slot.DelayedBytes) + " waiting"
	case gate.Next != nil && gate.Next.ReleaseTime.After(now):
		return fmt.Sprintf("%s not due yet; the next in %s", size(slot.DelayedBytes), span(gate.Next.ReleaseTime.Sub(now)))
	}
	return size(slot.DelayedBytes) + " not due yet"
}
