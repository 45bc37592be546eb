package feedback

import (
	"cmp"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Fit says how a backlog that was decoded for some publications serves a consumer that asks for others. It is
// immutable.
type Fit struct {
	// Missing are the tables of which the consumer wants changes that the backlog may lack.
	Missing []protocol.QualifiedName `json:"missing,omitempty"`
	// Unknown says that an added publication may have had further tables at the time.
	Unknown bool `json:"unknown,omitzero"`
	// Tables says what becomes of the changes that the backlog has, and Rest does for the tables that it does not list.
	Tables map[protocol.RelationID]Fate `json:"tables,omitempty"`
	Rest   Fate                         `json:"rest"`
	// Since is where the publications were first known to be as they are. It bounds the fates that rest on that.
	Since protocol.LSN `json:"since,omitzero"`
}

// Fate is what becomes of a table's changes in a backlog.
type Fate string

const (
	// TableWanted changes are sent, whatever the publications were at the time: the consumer wants all of that table.
	TableWanted Fate = "wanted"
	// TableMatching changes are sent, provided that their transaction began at or after Fit.Since.
	TableMatching Fate = "matching"
	// TableUnwanted changes are left out, with the same proviso.
	TableUnwanted Fate = "unwanted"
	// TableDoubted changes hold the slot. They are sent if an operator accepts that.
	TableDoubted Fate = "doubted"
)

// Omits reports whether a table's changes are left out.
func (f *Fit) Omits(table protocol.RelationID) bool {
	return cmp.Or(f.Tables[table], f.Rest) == TableUnwanted
}

// Doubts reports whether a direct slot might send other changes of a table, in a transaction that began at first.
func (f *Fit) Doubts(table protocol.RelationID, first protocol.LSN) bool {
	fate := cmp.Or(f.Tables[table], f.Rest)
	return fate == TableDoubted || fate != TableWanted && first < f.Since
}

// MayDoubt reports whether Doubts can be true of a transaction that began at first.
func (f *Fit) MayDoubt(first protocol.LSN) bool {
	return first < f.Since || f.Rest == TableDoubted ||
		slices.Contains(slices.Collect(maps.Values(f.Tables)), TableDoubted)
}

// Republishing is a change from one set of publications to another.
type Republishing struct {
	Has, Wants []string
	// Today has those of both sets that exist, and Census is the backlog's feed's as of now.
	Today  map[string]protocol.Publication
	Census Census
	// From is where the backlog begins.
	From protocol.LSN
}

// Fit judges the backlog. It is nil if the two sets are the same.
func (r Republishing) Fit() *Fit {
	if slices.Equal(r.Has, r.Wants) {
		return nil
	}
	fit := &Fit{Tables: map[protocol.RelationID]Fate{}, Rest: TableWanted}
	added, dropped := without(r.Wants, r.Has), without(r.Has, r.Wants)
	wanted := r.portions(r.Wants)

	spooled := r.portionsIf(r.Has, func(name string, table protocol.PublishedTable) bool {
		return r.Census.Since(name) <= r.From || r.Census.EndedBy(table.Joined, r.From)
	})
	for id, table := range r.portions(added) {
		if !wanted.underAncestor(id) && !spooled[id].covers(table) {
			fit.Missing = append(fit.Missing, table.name)
		}
	}
	slices.SortFunc(fit.Missing, func(a, b protocol.QualifiedName) int { return cmp.Compare(a.String(), b.String()) })
	// A subscriber ignores the tables that it does not have today, and shows what it is by copying the missing ones.
	fit.Unknown = len(added) > 0 && len(fit.Missing) == 0 && r.Census.WholeSince > r.From

	if len(dropped) > 0 {
		r.narrow(fit, wanted, dropped)
	}
	// The same rows may have been spooled under another partition or root than they are wanted under.
	for id, table := range wanted {
		if wanted.underAncestor(id) {
			continue
		}
		for _, relative := range slices.Concat(table.ancestors, table.partitions) {
			fit.Tables[relative] = TableDoubted
		}
	}
	maps.DeleteFunc(fit.Tables, func(_ protocol.RelationID, fate Fate) bool { return fate == fit.Rest })
	return fit
}

// narrow decides on what the dropped publications may have put into the backlog.
func (r Republishing) narrow(fit *Fit, wanted portions, dropped []string) {
	keptSince, droppedSince := r.wholeSince(without(r.Has, dropped)), r.since(dropped)
	fit.Since = keptSince
	if droppedSince <= r.From {
		fit.Since = max(keptSince, droppedSince)
	}
	fit.Rest = TableUnwanted
	if keptSince > r.From || r.anyOf(r.Wants, func(p protocol.Publication) bool { return p.Open }) {
		fit.Rest = TableDoubted // It may be a table that was wanted, and is gone.
	}
	if slices.ContainsFunc(r.Wants, r.hadEverything) {
		fit.Rest = TableWanted
	}
	extra := r.portions(dropped)
	for id := range extra {
		fit.Tables[id] = TableUnwanted
	}
	for id, table := range wanted {
		switch {
		case table.whole():
			fit.Tables[id] = TableWanted
		case droppedSince <= r.From && table.covers(extra[id]):
			fit.Tables[id] = TableMatching
		default:
			fit.Tables[id] = TableDoubted
		}
	}
}

// hadEverything reports whether a publication has every change of every table, also of those that are gone.
func (r Republishing) hadEverything(name string) bool {
	p := r.Today[name]
	return p.AllTables && p.Actions == protocol.PublishAll && (!p.Reshapable || r.Census.Since(name) <= r.From)
}

// since returns a position from which on all of some publications have been as they are.
func (r Republishing) since(names []string) (since protocol.LSN) {
	for _, name := range names {
		since = max(since, r.Census.Since(name))
	}
	return since
}

// wholeSince returns a position from which on none of some publications has had a table that it lacks today.
func (r Republishing) wholeSince(names []string) (since protocol.LSN) {
	for _, name := range names {
		if known, exists := r.Census.Publications[name]; exists && !r.Today[name].Open {
			since = max(since, known.WholeSince)
		} else {
			since = max(since, r.Census.Since(name))
		}
	}
	return since
}

func (r Republishing) anyOf(names []string, holds func(protocol.Publication) bool) bool {
	return slices.ContainsFunc(names, func(name string) bool { return holds(r.Today[name]) })
}

func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}

// portion is what some publications have of one table. pgoutput sends a change if any of its parts asks for it.
type portion struct {
	name                  protocol.QualifiedName
	ancestors, partitions []protocol.RelationID
	parts                 []part
}

// part is what one publication has of a table.
type part struct {
	actions         protocol.Actions
	filter, columns string
}

type portions map[protocol.RelationID]portion

func (r Republishing) portions(names []string) portions {
	return r.portionsIf(names, func(string, protocol.PublishedTable) bool { return true })
}

// portionsIf returns what some publications have today of the tables that count.
func (r Republishing) portionsIf(
	names []string, counts func(publication string, table protocol.PublishedTable) bool,
) portions {
	all := portions{}
	for _, name := range names {
		publication := r.Today[name]
		for _, table := range publication.Tables {
			if !counts(name, table) {
				continue
			}
			s := all[table.ID]
			s.name, s.ancestors, s.partitions = table.Name, table.Ancestors, table.Partitions
			s.parts = append(s.parts, part{actions: publication.Actions, filter: table.Filter, columns: table.Columns})
			all[table.ID] = s
		}
	}
	return all
}

// underAncestor reports whether a table's changes go under the name of a partitioned table above it.
func (s portions) underAncestor(table protocol.RelationID) bool {
	published := func(ancestor protocol.RelationID) bool { return s[ancestor].parts != nil }
	return slices.ContainsFunc(s[table].ancestors, published)
}

func (s portion) whole() bool {
	return s.covers(portion{parts: []part{{actions: protocol.PublishAll}}})
}

// covers reports whether s has every change that another portion has, with the same columns.
func (s portion) covers(other portion) bool {
	for _, theirs := range other.parts {
		lacking := theirs.actions
		for _, ours := range s.parts {
			if ours.columns == theirs.columns && (ours.filter == "" || ours.filter == theirs.filter) {
				lacking &^= ours.actions
			}
		}
		if lacking != 0 {
			return false
		}
	}
	return true
}
