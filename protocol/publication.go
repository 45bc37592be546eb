package protocol

// Actions is the set of operations that a publication publishes.
type Actions uint8

// The operations.
const (
	PublishInsert Actions = 1 << iota
	PublishUpdate
	PublishDelete
	PublishTruncate

	PublishAll = PublishInsert | PublishUpdate | PublishDelete | PublishTruncate
)

// Publication is what a publication has at one moment.
type Publication struct {
	// Altered is no older than the transaction that created it.
	Altered   FullXID
	Actions   Actions
	AllTables bool
	// Open says that a table can join or leave it without ALTER PUBLICATION: it has all tables, a schema or a partitioned table.
	Open   bool
	Tables []PublishedTable
}

// PublishedTable is a table under whose name a publication sends changes.
type PublishedTable struct {
	ID   RelationID
	Name QualifiedName
	// Filter is its row filter and Columns its column list, as texts that are good for comparing. Each is empty for all.
	Filter, Columns string
	// Joined is no older than the last transaction that changed how the publication has the table. It is zero if that is not known.
	Joined FullXID
	// Another publication can send the same rows under one of its Ancestors or Partitions.
	Ancestors, Partitions []RelationID
}
