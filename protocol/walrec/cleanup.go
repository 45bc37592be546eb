package walrec

import "github.com/walrelay/walrelay/protocol"

// Cleanup is a record that removes or freezes catalog rows which transactions up to Horizon have written or deleted. A
// standby that replays it invalidates each logical slot whose catalog_xmin is not past Horizon.
type Cleanup struct {
	Database OID
	// Horizon leaves out rows that one transaction both wrote and deleted, so it may be zero.
	Horizon protocol.XID
	// Disguise has the changes to the WAL that make the record pass for the cleanup of an ordinary table.
	Disguise [5]Edit
}

// cleanupShape says where a record's main data has the horizon, and where it has the flag that is set for a catalog.
type cleanupShape struct {
	horizonAt, flagAt int
	flag              byte
	// located says that the data begins with the relation, since the record has no block.
	located bool
}

type recordKind struct{ manager, info byte }

// cleanupShapes has the shape of each kind of cleanup record in PostgreSQL 16.
var cleanupShapes = map[recordKind]cleanupShape{
	{heap2Manager, 0x10}:  {flagAt: 8, flag: 1},                                // prune
	{heap2Manager, 0x30}:  {flagAt: 6, flag: 1},                                // freeze
	{heap2Manager, 0x40}:  {flagAt: 4, flag: 4},                                // all visible
	{btreeManager, 0x70}:  {flagAt: 8, flag: 1},                                // delete
	{btreeManager, 0xD0}:  {horizonAt: 16, flagAt: 24, flag: 1, located: true}, // reuse a page
	{hashManager, 0xC0}:   {flagAt: 6, flag: 1},                                // vacuum a page
	{gistManager, 0x10}:   {flagAt: 6, flag: 1},                                // delete
	{gistManager, 0x20}:   {horizonAt: 16, flagAt: 24, flag: 1, located: true}, // reuse a page
	{spgistManager, 0x80}: {horizonAt: 4, flagAt: 8, flag: 1},                  // vacuum redirects
}

// cleanup returns the record as a Cleanup, or nil unless it cleans up a catalog.
func (r Record) cleanup(major int) Event {
	shape, found := cleanupShapes[recordKind{r.manager, r.info}]
	// From PostgreSQL 17 on, one record stands for pruning, vacuuming and freezing. Its horizon is optional.
	if major >= 17 && r.manager == heap2Manager && r.info >= 0x10 && r.info <= 0x30 {
		shape, found = cleanupShape{horizonAt: 2, flagAt: 1, flag: 2}, true
		if major >= 19 { // The flags have grown over the byte before them.
			shape.flagAt = 0
		}
	}
	if !found || len(r.data) <= shape.flagAt || r.data[shape.flagAt]&shape.flag == 0 {
		return nil
	}
	c := Cleanup{Database: r.database}
	if len(r.data) >= shape.horizonAt+4 {
		c.Horizon = protocol.XID(le.Uint32(r.data[shape.horizonAt:]))
	}
	c.Disguise = r.clearing(shape.flagAt, shape.flag)
	if shape.located {
		c.Database = OID(le.Uint32(r.data[4:]))
	}
	return c
}

// Precedes reports whether transaction a is older than b, as TransactionIdPrecedes does. The two must be less than 2^31
// apart.
func Precedes(a, b protocol.XID) bool { return int32(a-b) < 0 }
