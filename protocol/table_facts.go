package protocol

import "slices"

// TableFacts is what a publisher's catalog says of a table, as far as that matters for writing to it.
type TableFacts struct {
	TableRef
	// Columns are in the order of the stream.
	Columns []ColumnFacts
	// Key names the columns of the replica identity's index, or else of another one that identifies a row.
	Key []string
	// MixedIdentity says that a partition has another kind of replica identity than the table.
	MixedIdentity bool
	// PartitionsAltered is a transaction that is no older than the last one that set a partition's replica identity.
	PartitionsAltered FullXID
	// Siblings are the other partitions of the tree that the table is a part of, which an update can move a row to.
	Siblings []RelationID
	// Deferrable names a deferrable unique or exclusion constraint, if there is one.
	Deferrable string
	// Each of the next three names a trigger or a rule, if there is one that is enabled in that way.
	OnOrigin, OnReplica, Always string
	// References are the table's foreign keys, and Referenced those that lead to it. Both include those of its partitions
	// and its ancestors.
	References, Referenced []ForeignKey
	// HiddenSibling says that a slot does not get all changes to the Siblings. DoubtfulIdentity says that a partition may
	// have had another replica identity at the time of the slot's changes.
	HiddenSibling, DoubtfulIdentity bool
}

// TableRef identifies a table.
type TableRef struct {
	ID          RelationID
	Name        QualifiedName
	Partitioned bool
}

// ColumnFacts describes a column.
type ColumnFacts struct {
	Name string
	Type uint32
	// TypeSQL is the type as SQL writes it, with its modifier, and its schema unless it is built in.
	TypeSQL string
	// EqualityIn is the schema of the type's = operator, if that is not CatalogSchema.
	EqualityIn string
	// Generated says that it is computed. AlwaysIdentity says that only an INSERT can override its value.
	Generated, AlwaysIdentity bool
	// Unique says that it is in a unique index of the table or of a partition.
	Unique bool
	// Missing has the values that stand for it in the rows that are older than it, over all partitions.
	Missing []string `json:",omitempty"`
	// Sequence is the one that the column owns, if any.
	Sequence QualifiedName `json:",omitzero"`
}

// ForeignKey describes a foreign key that is enforced.
type ForeignKey struct {
	Name                        string
	Child, Parent               TableRef
	ChildColumns, ParentColumns []string
	// ChildLeaves are the tables that have the child's rows.
	ChildLeaves []RelationID
	// ActsOnDelete and ActsOnUpdate say that such a change to the parent changes the child.
	ActsOnDelete, ActsOnUpdate bool
	// Temporal says that it has a PERIOD.
	Temporal bool
	// Hidden says that a slot does not get all changes to the child's rows, and HiddenTruncate that it does not get the
	// child's TRUNCATE.
	Hidden, HiddenTruncate bool
}

// Column returns the place of a column in Columns, or -1.
func (t *TableFacts) Column(name string) int {
	return slices.IndexFunc(t.Columns, func(c ColumnFacts) bool { return c.Name == name })
}
