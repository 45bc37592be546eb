package feedback

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Unite returns what to ask of pgoutput for several selections that differ at most in publications, messages and
// origins.
func Unite(selections ...protocol.Selection) protocol.Selection {
	union := selections[0]
	for _, s := range selections[1:] {
		union.Publications = slices.Concat(union.Publications, s.Publications)
		union.Messages, union.NoOrigin = union.Messages || s.Messages, union.NoOrigin && s.NoOrigin
	}
	union.Publications = slices.Compact(slices.Sorted(slices.Values(union.Publications)))
	return union
}

// outcome is what pgoutput does with a table's changes under some publications.
type outcome struct {
	// publications counts those that have the table.
	publications int
	actions      protocol.Actions
	// level is that of the ancestor whose name the changes go under.
	level int
	// narrowed says that the publications choose rows or columns, or disagree on generated columns.
	narrowed bool
}

func (inv *Inventory) outcome(publications []string, line lineage) (o outcome) {
	var generated string
	for _, name := range publications {
		rules := inv.Publications[name]
		level, found := rules.reach(line)
		if !found {
			continue
		}
		o.narrowed = o.narrowed || has(rules.Narrowed, line[level].ID) || o.publications > 0 && rules.Generated != generated
		o.publications, o.actions, o.level = o.publications+1, o.actions|rules.Actions, max(o.level, level)
		generated = rules.Generated
	}
	return o
}

// grant returns the kinds of a table's changes that a key gets from a stream of a union, whose outcome is given. Or it
// says why that stream does not have them as a direct slot would. types are those of the table's columns.
func (inv *Inventory) grant(key, union Asking, all outcome, line lineage, types []uint32) (protocol.Actions, Apart) {
	own := inv.outcome(key.Publications, line)
	if all.level > 0 {
		// The stream does not tell from which partition a row comes.
		root := inv.outcome(key.Publications, line[all.level:])
		if own.publications > 0 && own.level != all.level || own.actions != root.actions {
			return 0, ApartRoot.Because("another publication sends the changes of %s as those of %s",
				line[0].Name, line[all.level].Name)
		}
	}
	switch {
	case own.publications == 0:
		return 0, Apart{}
	case own.publications < all.publications && all.narrowed:
		return 0, ApartNarrowed.Because("%s is in several consumers' publications, "+
			"and one has a row filter, a column list or other generated columns for it", line[0].Name)
	}
	for _, setting := range protocol.OtherText(union.Settings, key.Settings) {
		if own.actions&^protocol.PublishTruncate != 0 && inv.shapes(setting, types) {
			return 0, ApartSettings.Because("%s has a column that is written otherwise under %s %q than under %q",
				line[0].Name, setting, key.Settings[setting], union.Settings[setting])
		}
	}
	if all.narrowed { // A row filter turns updates into inserts and deletes.
		return protocol.PublishAll, Apart{}
	}
	return own.actions, Apart{}
}

// shapes reports whether a setting can change how a value of one of some types is written.
func (inv *Inventory) shapes(setting string, types []uint32) bool {
	return slices.ContainsFunc(types, func(oid uint32) bool {
		for base, known := inv.BaseTypes[oid]; known; base, known = inv.BaseTypes[oid] {
			oid = base
		}
		return protocol.Shapes(setting, oid)
	})
}

// Combine returns what to ask of pgoutput so that each of some keys can be served exactly, as the tables are now. Or it
// says why there is no such stream. The inventory must have the tables' types if the keys' settings differ.
func (inv *Inventory) Combine(keys []Asking) (union Asking, _ Apart) {
	selections := make([]protocol.Selection, len(keys))
	for i, key := range keys {
		selections[i] = key.Selection
	}
	union.Selection = Unite(selections...)
	if inv.ByTrigger && slices.ContainsFunc(keys, func(key Asking) bool { return key.NoOrigin }) {
		return union, ApartNoEvidence.Because("origin = none would leave out the event trigger's messages too, " +
			"and only the WAL shows which changes have an origin")
	}
	for _, name := range union.Publications {
		if _, exists := inv.Publications[name]; !exists {
			return union, ApartMissing.Because("the publication %q does not exist", name)
		}
	}
	tables := slices.Sorted(maps.Keys(inv.Tables))
	union.Settings = inv.settingsFor(keys, tables)
	for _, id := range tables {
		line, _ := inv.lineage(id)
		all := inv.outcome(union.Publications, line)
		for i := 0; i < len(keys) && all.publications > 0; i++ {
			if _, apart := inv.grant(keys[i], union, all, line, line[0].Types); apart.Set() {
				return union, apart
			}
		}
	}
	return union, Apart{}
}

// settingsFor gives each setting the value of the first key with a column that depends on it, or else the first key's.
func (inv *Inventory) settingsFor(keys []Asking, tables []protocol.RelationID) map[string]string {
	var contested []string
	for _, key := range keys[1:] {
		contested = append(contested, protocol.OtherText(keys[0].Settings, key.Settings)...)
	}
	settings := maps.Clone(keys[0].Settings)
	for _, setting := range slices.Compact(slices.Sorted(slices.Values(contested))) {
		first := len(keys)
		for _, id := range tables {
			if line, _ := inv.lineage(id); inv.shapes(setting, line[0].Types) {
				publishes := func(key Asking) bool {
					return inv.outcome(key.Publications, line).actions&^protocol.PublishTruncate != 0
				}
				if i := slices.IndexFunc(keys[:first], publishes); i >= 0 {
					first, settings[setting] = i, keys[i].Settings[setting]
				}
			}
		}
	}
	return settings
}
