package walrec

import "github.com/walrelay/walrelay/protocol"

// Cleanup removes or freezes catalog rows that transactions up to Horizon have written or deleted.
// A standby that replays it invalidates each logical slot whose catalog_xmin is not past that.
type Cleanup struct {
	Database OID
	// Horizon leaves out rows that one transaction both wrote and deleted, so it may be zero.
	Horizon protocol.XID
	// Disguise has it pass for the cleanup of an ordinary table.
	Disguise [5]Edit
}

// cleanupShape says where a record's main data has the horizon, and the bits that mark a catalog.
type cleanupShape struct {
	horizonAt, markAt int
	mark              byte
	// located says that the data begins with the relation, since the record has no block.
	located bool
}

type recordKind struct{ manager, info byte }

// cleanupShapes has those of version 16.
var cleanupShapes = map[recordKind]cleanupShape{
	{heap2Manager, 0x10}:  {markAt: 8, mark: 1},                                // prune
	{heap2Manager, 0x30}:  {markAt: 6, mark: 1},                                // freeze
	{heap2Manager, 0x40}:  {markAt: 4, mark: 4},                                // all visible
	{btreeManager, 0x70}:  {markAt: 8, mark: 1},                                // delete
	{btreeManager, 0xD0}:  {horizonAt: 16, markAt: 24, mark: 1, located: true}, // reuse a page
	{hashManager, 0xC0}:   {markAt: 6, mark: 1},                                // vacuum a page
	{gistManager, 0x10}:   {markAt: 6, mark: 1},                                // delete
	{gistManager, 0x20}:   {horizonAt: 16, markAt: 24, mark: 1, located: true}, // reuse a page
	{spgistManager, 0x80}: {horizonAt: 4, markAt: 8, mark: 1},                  // vacuum redirects
}

func (r Record) cleanup(major int) Event {
	shape, found := cleanupShapes[recordKind{r.manager, r.info}]
	// From 17 on one form stands for pruning, vacuuming and freezing. It is too short for a horizon if it has none.
	if major >= 17 && r.manager == heap2Manager && r.info >= 0x10 && r.info <= 0x30 {
		shape, found = cleanupShape{horizonAt: 2, markAt: 1, mark: 2}, true
	}
	if !found || len(r.data) <= shape.markAt || r.data[shape.markAt]&shape.mark == 0 {
		return nil
	}
	c := Cleanup{Database: r.database}
	if len(r.data) >= shape.horizonAt+4 {
		c.Horizon = protocol.XID(le.Uint32(r.data[shape.horizonAt:]))
	}
	if c.Disguise = r.clearing(shape.markAt, shape.mark); shape.located {
		c.Database = OID(le.Uint32(r.data[4:]))
	}
	return c
}

// Precedes orders two transaction IDs that are less than half their circle apart.
func Precedes(a, b protocol.XID) bool { return int32(a-b) < 0 }
