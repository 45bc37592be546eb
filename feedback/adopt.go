package feedback

import (
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// WhyNotAdopt returns a clause that says why a slot of the upstream's cannot be taken over in its consumer's absence.
// It returns "" if the slot can be.
func WhyNotAdopt(slot ServerSlot) string {
	switch {
	case slot.Active:
		return "it is active on the upstream"
	case slot.Invalidated:
		return "the upstream has invalidated it"
	case slot.Temporary:
		return "it is temporary"
	case slot.Synced:
		return "it is synchronized from another server"
	case slot.hasUnknownPlugin():
		return fmt.Sprintf("the relay does not know its output plugin %q", slot.Plugin)
	case slot.isOpaqueTwoPhase():
		return stayCauses[StayTwoPhase]
	}
	return ""
}

// Adopting is what is known of the publications that an absent consumer is going to ask for.
type Adopting struct {
	// Named are those that the operator has named, and Existing those of the slot's database.
	Named, Existing []string
	// Last are those of the slot's last tunnelled stream, if any. The consumer may have added others since.
	Last []string
}

// Selection returns what to decode for the consumer. Whatever that leaves out cannot be decoded later, so nothing is
// left out on a guess: the publications must be named unless there is no choice, and every option that adds changes is
// on. The relay can take those changes out again exactly, and a consumer that asks for binary values must take text.
func (a Adopting) Selection() (protocol.Selection, error) {
	publications := slices.Compact(slices.Sorted(slices.Values(a.Named)))
	switch {
	case len(publications) > 0:
	case len(a.Existing) == 1:
		publications = a.Existing
	case len(a.Existing) == 0:
		return protocol.Selection{}, protocol.Errorf(protocol.UndefinedObject, "the slot's database has no publication")
	default:
		return protocol.Selection{}, protocol.Errorf(protocol.InvalidParameterValue,
			"the relay cannot tell which publications the slot's consumer asks for").
			WithDetail("The database has %s.", protocol.Selection{Publications: a.Existing}.PublicationNames()).
			WithHint("Name every one that it asks for with --publication. A subscriber has them in pg_subscription.")
	}
	for _, name := range a.Last {
		if slices.Contains(a.Existing, name) && !slices.Contains(publications, name) {
			return protocol.Selection{}, protocol.Errorf(protocol.InvalidParameterValue,
				"the slot's consumer last asked for the publication %q, which is not among those named", name).
				WithHint("Name it too.")
		}
	}
	return protocol.Selection{Publications: publications, Messages: true}, nil
}

// AdoptingOpaque is what is known of the options that the absent consumer of an opaque plugin is going to ask for.
type AdoptingOpaque struct {
	Plugin protocol.Plugin
	// Named are those that the operator has named. Defaults says that the consumer gives none.
	Named    []protocol.Option
	Defaults bool
	// Last is the selection of the slot's last tunnelled stream, or zero.
	Last protocol.Selection
}

// Selection returns what to decode for the consumer. A backlog is of no use under other options, so none are guessed.
func (a AdoptingOpaque) Selection() (protocol.Selection, error) {
	switch {
	case len(a.Named) > 0 || a.Defaults:
		selection, _, err := protocol.ParsePluginOptions(a.Plugin, a.Named, 0)
		return selection, err
	case a.Last.Plugin == a.Plugin:
		return a.Last, nil
	}
	return protocol.Selection{}, protocol.Errorf(protocol.InvalidParameterValue,
		"the relay cannot tell which options the slot's consumer gives %s", a.Plugin).
		WithHint("Name every one with --option, or say that there are none with --no-options.")
}
