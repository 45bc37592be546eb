package feedback

import (
	"maps"
	"path"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Equal reports whether two policies are the same.
func (p Policy) Equal(other Policy) bool {
	return p.Delay == other.Delay && slices.Equal(p.Hold, other.Hold)
}

// With returns the policy that keeps back all that either of two does.
func (p Policy) With(other Policy) Policy {
	both := Policy{Delay: max(p.Delay, other.Delay), Hold: slices.Clone(p.Hold)}
	for _, hold := range other.Hold {
		if !slices.Contains(both.Hold, hold) {
			both.Hold = append(both.Hold, hold)
		}
	}
	return both
}

// Rule is the policy of a [[slot]] table, with that table's name.
type Rule struct {
	Name string `json:"name"`
	Policy
}

// Equal reports whether two rules are the same.
func (r Rule) Equal(other Rule) bool { return r.Name == other.Name && r.Policy.Equal(other.Policy) }

// Names reports whether a rule's name, which may have the wildcards of path.Match, matches a slot.
func Names(pattern string, slot protocol.SlotName) bool {
	matched, _ := path.Match(pattern, string(slot))
	return matched && slot != ""
}

// Rulebook has the rules that a relay serves under. It goes with its catalog, so that a successor whose settings are
// laxer lets nothing through early. It is immutable.
type Rulebook struct {
	// Lineage and Generation are the relay's. They are zero for a lost relay that only its ledger tells of.
	Lineage    uint64 `json:"lineage,omitzero"`
	Generation uint32 `json:"generation,omitzero"`
	// Own are the rules in its settings, in their order.
	Own []Rule `json:"own,omitempty"`
	// Kept has each slot to which a predecessor gave more than Own does, and that predecessor's rule.
	Kept map[protocol.SlotName]Rule `json:"kept,omitempty"`
}

// Equal reports whether two values are the same.
func (r Rulebook) Equal(other Rulebook) bool {
	return r.Lineage == other.Lineage && r.Generation == other.Generation &&
		slices.EqualFunc(r.Own, other.Own, Rule.Equal) && maps.EqualFunc(r.Kept, other.Kept, Rule.Equal)
}

func (r Rulebook) own(slot protocol.SlotName) Rule {
	if i := slices.IndexFunc(r.Own, func(rule Rule) bool { return Names(rule.Name, slot) }); i >= 0 {
		return r.Own[i]
	}
	return Rule{}
}

// For returns the rule in force for a slot.
func (r Rulebook) For(slot protocol.SlotName) Rule {
	rule := r.own(slot)
	if kept, found := r.Kept[slot]; found {
		return Rule{Name: kept.Name, Policy: rule.With(kept.Policy)}
	}
	return rule
}

// Reloaded returns the same relay's rules once its settings have own. A kept rule ends when an operator changes the
// slot's own rule, and not at a reload for some other reason.
func (r Rulebook) Reloaded(own []Rule) Rulebook {
	next := Rulebook{Lineage: r.Lineage, Generation: r.Generation, Own: own, Kept: maps.Clone(r.Kept)}
	maps.DeleteFunc(next.Kept, func(slot protocol.SlotName, _ Rule) bool { return !next.own(slot).Equal(r.own(slot)) })
	return next
}

// Started returns the rules of a relay that starts in a role, with own in its settings and those logical slots.
func (r Rulebook) Started(role Role, own []Rule, slots []protocol.SlotName) Rulebook {
	if role.Lineage == r.Lineage && role.Generation == r.Generation {
		r = r.Reloaded(own)
	}
	return Rulebook{Lineage: role.Lineage, Generation: role.Generation, Own: own, Kept: r.Beyond(own, slots)}
}

// Beyond returns the rule in force for each of some slots to which the rules in own would give less.
func (r Rulebook) Beyond(own []Rule, slots []protocol.SlotName) map[protocol.SlotName]Rule {
	stricter := map[protocol.SlotName]Rule{}
	for _, slot := range slots {
		theirs, ours := r.For(slot), Rulebook{Own: own}.own(slot).Policy
		if !ours.With(theirs.Policy).Equal(ours) {
			stricter[slot] = theirs
		}
	}
	return stricter
}
