package protocol

// Actions is the set of operations that a publication publishes.
type Actions uint8

// The operations that a publication can publish.
const (
	PublishInsert Actions = 1 << iota
	PublishUpdate
	PublishDelete
	PublishTruncate

	PublishAll = PublishInsert | PublishUpdate | PublishDelete | PublishTruncate
)

// Publication describes what a publication publishes at one moment.
type Publication struct {
	// Altered is a transaction that is no older than the one that created the publication.
	Altered FullXID
	Actions Actions
	// AllTables says that the publication has every table, without an exception.
	AllTables bool
	// Reshapable says that ALTER PUBLICATION can change AllTables, as it can from PostgreSQL 19 on.
	Reshapable bool
	// Open says that a table can join or leave the publication without ALTER PUBLICATION, because it has all tables, a
	// schema or a partitioned table. One of all sequences counts too, since it may have had all tables.
	Open   bool
	Tables []PublishedTable
}

// PublishedTable is a table under whose name a publication sends changes.
type PublishedTable struct {
	ID   RelationID
	Name QualifiedName
	// Filter is the table's row filter and Columns is its column list, as texts that serve only for comparison. Each is
	// empty if it leaves nothing out.
	Filter, Columns string
	// Joined is a transaction that is no older than the last one that changed how the publication has the table. It is
	// zero if that is not known.
	Joined FullXID
	// Ancestors and Partitions are the table's relatives, under whose names another publication can send the same rows.
	Ancestors, Partitions []RelationID
}
