package feedback

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// Inventory is what one snapshot of a database's catalog says about who publishes which table. It is immutable.
type Inventory struct {
	Snapshot protocol.Snapshot `json:"-"`
	// Position is at or past the commit of all that the snapshot has.
	Position protocol.LSN
	Database walrec.OID
	// Synchronous says that commits may wait for standbys, and so be invisible long after they are in the WAL.
	Synchronous bool
	// Publications has those that were asked for and exist.
	Publications map[string]Rules
	// Tables has every table that a publication can have.
	Tables map[protocol.RelationID]Table
	// BaseTypes maps an enum, a domain, a range or an array to another type whose text depends on the same settings.
	BaseTypes map[uint32]uint32
	// Objects are the OIDs of all publications and schemas.
	Objects []walrec.OID
	Files   CatalogFiles

	// ByTrigger says that the event trigger is the evidence, and not the WAL. The rest is set only then.
	ByTrigger bool
	// Trigger stands for the trigger's catalog rows, and is empty unless it is installed. Commands is its count.
	Trigger  string
	Commands int64
	// Places stands for the schema and the parent of every table.
	Places string
}

// CatalogFiles are the relfilenodes of the catalogs that decide who publishes which table.
type CatalogFiles struct {
	Publications, Schemas       walrec.OID
	ListedTables, ListedSchemas walrec.OID
	Inherits, Depend            walrec.OID
}

// Rules is a publication's own rows in the catalog.
type Rules struct {
	OID walrec.OID
	// Digest changes with each of those rows, even if the change is undone.
	Digest             string
	Actions            protocol.Actions
	AllTables, ViaRoot bool
	// Generated is publish_generated_columns, as a text that serves only for comparison.
	Generated string
	// Listed are the tables that it names. With AllTables those are its exceptions.
	Listed  []protocol.RelationID
	Schemas []walrec.OID
	// Narrowed are the listed tables that have a row filter or a column list. Both lists are sorted.
	Narrowed []protocol.RelationID
	// ListsPartitioned says that a listed table is partitioned.
	ListsPartitioned bool
}

// Table is a table's place in its database.
type Table struct {
	ID     protocol.RelationID
	Name   string
	Schema walrec.OID
	// Parent is zero unless the table is a partition. Between the two commits of DETACH PARTITION CONCURRENTLY it is
	// zero too, and Leaving is the former parent.
	Parent, Leaving protocol.RelationID
	Partitioned     bool
	// Types are those of its columns, if they were asked for.
	Types []uint32
}

// flat reports whether a table's OID alone decides what the publication has of it.
func (r Rules) flat() bool {
	if r.AllTables {
		return !r.ViaRoot && len(r.Listed) == 0
	}
	return len(r.Schemas) == 0 && !r.ListsPartitioned
}

// rooted reports whether the publication can send a partition's changes under another table's name.
func (r Rules) rooted() bool { return r.ViaRoot && !r.flat() }

func has(sorted []protocol.RelationID, table protocol.RelationID) bool {
	_, found := slices.BinarySearch(sorted, table)
	return found
}

// lineage is a table, and then its ancestors up to the root.
type lineage []Table

// reach reports whether the publication has a table, and the level of the ancestor whose name its changes go under.
func (r Rules) reach(line lineage) (level int, found bool) {
	level = len(line) - 1
	if r.AllTables {
		found = !has(r.Listed, line[level].ID)
	}
	for !r.AllTables && !found && level >= 0 {
		found = has(r.Listed, line[level].ID) || slices.Contains(r.Schemas, line[level].Schema)
		if !found {
			level--
		}
	}
	if !r.ViaRoot {
		return 0, found && !line[0].Partitioned
	}
	return level, found
}

// lineage returns that of a table, and whether the inventory has the table. If not, the lineage has just its OID.
func (inv *Inventory) lineage(id protocol.RelationID) (line lineage, known bool) {
	for table, found := inv.Tables[id]; found && len(line) <= len(inv.Tables); table, found = inv.Tables[table.Parent] {
		line = append(line, table)
	}
	if line == nil {
		return unplaced(id), false
	}
	return line, true
}

func unplaced(id protocol.RelationID) lineage {
	return lineage{{ID: id, Name: fmt.Sprint("the table with the OID ", id)}}
}

// anyOf reports whether something holds of one of some publications.
func (inv *Inventory) anyOf(publications []string, holds func(Rules) bool) bool {
	return slices.ContainsFunc(publications, func(name string) bool { return holds(inv.Publications[name]) })
}

// Flat reports whether a table's OID alone decides what some publications have of it.
func (inv *Inventory) Flat(publications []string) bool {
	return !inv.anyOf(publications, func(r Rules) bool { return !r.flat() })
}

// Narrows reports whether one of some publications has a row filter or a column list.
func (inv *Inventory) Narrows(publications []string) bool {
	return inv.anyOf(publications, func(r Rules) bool { return len(r.Narrowed) > 0 })
}

// Digest stands for some publications' rows, and for all that the evidence of changes to them rests on.
func (inv *Inventory) Digest(publications []string) string {
	sum := sha256.New()
	_, _ = fmt.Fprint(sum, inv.Database, inv.Files, inv.ByTrigger, inv.Trigger)
	if !inv.Flat(publications) {
		_, _ = fmt.Fprint(sum, inv.Places)
	}
	for _, name := range publications {
		_, _ = fmt.Fprintf(sum, "%q", inv.Publications[name].Digest)
	}
	return base64.RawStdEncoding.EncodeToString(sum.Sum(nil)[:18])
}
