package feedback

import (
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// maxNamedTables is how many tables a cause names.
const maxNamedTables = 20

// Asking is the part of a feed's key that a consumer chooses.
type Asking struct {
	protocol.Selection
	Settings map[string]string
}

// Mismatch is all that can make a leg differ from what a direct slot would send its consumer.
type Mismatch struct {
	// Tables are those whose changes the leg may be without, and Lacks names all else that it may be without.
	Tables []protocol.QualifiedName
	Lacks  []string
	// Binary says that the leg's values are binary and wanted as text.
	Binary bool
	// Settings are those under which the leg's text was written otherwise than it is wanted.
	Settings []string
	Fit      *Fit
}

// Compare judges a leg of a feed that has one key, for a consumer that wants another and has copied some tables.
// Messages and origins that are no longer wanted can be left out exactly. A consumer that asks for binary values
// must take text too.
func Compare(has, wants Asking, leg Leg, copied Copied) Mismatch {
	if has.Plugin.Opaque() {
		return compareOpaque(has, wants)
	}
	m := Mismatch{
		Tables: copied.Lacking(leg.Fit, leg.Until), Binary: has.Binary && !wants.Binary,
		Settings: protocol.OtherText(has.Settings, wants.Settings), Fit: leg.Fit,
	}
	if leg.Fit != nil && leg.Fit.Unknown || leg.Fit == nil && has.PublicationNames() != wants.PublicationNames() {
		m.Lacks = append(m.Lacks, "changes to tables that the publications "+wants.PublicationNames()+" had at the time")
	}
	if wants.Messages && !has.Messages {
		m.Lacks = append(m.Lacks, "logical messages")
	}
	if has.NoOrigin && !wants.NoOrigin {
		m.Lacks = append(m.Lacks, "changes that have an origin")
	}
	return m
}

// compareOpaque is Compare for a plugin whose rows are not read, so that any difference counts for the whole leg.
func compareOpaque(has, wants Asking) (m Mismatch) {
	if !has.Equal(wants.Selection) {
		m.Lacks = append(m.Lacks, fmt.Sprintf("the output of %s, as it has that of %s",
			wants.PluginAndOptions(), has.PluginAndOptions()))
	}
	for _, name := range protocol.OtherText(has.Settings, wants.Settings) {
		m.Lacks = append(m.Lacks,
			fmt.Sprintf("values under %s %q, as it has them under %q", name, wants.Settings[name], has.Settings[name]))
	}
	return m
}

// Missing names for an operator all that the leg may be without.
func (m Mismatch) Missing() []string {
	if len(m.Tables) == 0 {
		return m.Lacks
	}
	return append([]string{"changes to " + NameTables(m.Tables)}, m.Lacks...)
}

// CountFlaws counts the different things for which the legs of a route may hold its slot. A table that several legs
// are missing counts once, since one copy of it makes up for them all.
func CountFlaws(legs []Mismatch) int {
	tables, others := map[protocol.QualifiedName]bool{}, map[string]bool{}
	for _, leg := range legs {
		for _, table := range leg.Tables {
			tables[table] = true
		}
		for _, flaw := range slices.Concat(leg.Lacks, leg.Reservations()) {
			others[flaw] = true
		}
	}
	return len(tables) + len(others)
}

// Reservations names what may be wrong in single items of the leg. Whoever accepts the leg accepts those too.
func (m Mismatch) Reservations() (all []string) {
	if m.Fit != nil && m.Fit.MayDoubt(m.Fit.Since) {
		all = append(all, "tables, rows or columns that are no longer published")
	}
	if m.Binary {
		all = append(all, "binary values")
	}
	for _, setting := range m.Settings {
		all = append(all, "values under another "+setting)
	}
	return all
}

// MayDoubt reports whether Doubt can find anything in a transaction that began at first.
func (m Mismatch) MayDoubt(first protocol.LSN) bool {
	return m.Binary || len(m.Settings) > 0 || m.Fit != nil && m.Fit.MayDoubt(first)
}

// Doubt says why a direct slot might send a table's changes otherwise, in a transaction that began at first.
// The types are those of the values that the changes have. The result is empty if there is no doubt.
func (m Mismatch) Doubt(table protocol.RelationID, types []uint32, first protocol.LSN) string {
	switch {
	case m.Fit != nil && m.Fit.Doubts(table, first):
		return "were chosen by other publications, which may have had other tables, rows or columns"
	case m.Fit != nil && m.Fit.Omits(table):
		return ""
	case m.Binary && len(types) > 0:
		return "have binary values"
	}
	for _, setting := range m.Settings {
		for _, typeOID := range types {
			if protocol.Shapes(setting, typeOID) {
				return "were written under another " + setting
			}
		}
	}
	return ""
}

// NameTables lists some tables for an operator.
func NameTables(tables []protocol.QualifiedName) string {
	var names []string
	for _, table := range tables[:min(len(tables), maxNamedTables)] {
		names = append(names, table.String())
	}
	if more := len(tables) - len(names); more > 0 {
		return fmt.Sprintf("%s and %d more tables", strings.Join(names, ", "), more)
	}
	return strings.Join(names, ", ")
}
