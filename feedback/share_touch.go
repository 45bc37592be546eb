package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// maxPairs bounds the work of accounting for one commit's rows.
const maxPairs = 1 << 22

// catalogWrites is what an open transaction has done to the catalogs that decide who publishes which table.
type catalogWrites struct {
	// listings counts its writes of rows that put a table or a schema into a publication.
	listings int
	// objects says that it may have created a publication or a schema.
	objects bool
	// inherits says that it has changed a partition tree. unlinks says that it has removed a dependency, as moving a
	// table out of a schema does.
	inherits, unlinks bool
}

type hashSet map[walrec.Hash]bool

// touchFinder tells which publications a commit may have changed.
//
// The commit's record has the hash of each changed row's keys: a publication's OID, or a table's or schema's OID and a
// publication's. A hash that fits by chance only raises doubt. If the hashes do not account for every row that the
// transaction wrote, any publication may have changed.
type touchFinder struct {
	database walrec.OID
	files    CatalogFiles
	// objects has the hashes of all publications and schemas, and some more.
	objects hashSet
	open    map[protocol.XID]catalogWrites
}

func newTouchFinder(inv *Inventory) touchFinder {
	f := touchFinder{database: inv.Database, files: inv.Files, objects: hashSet{}, open: map[protocol.XID]catalogWrites{}}
	for _, oid := range inv.Objects {
		f.objects[walrec.HashOf(oid)] = true
	}
	return f
}

func (f touchFinder) noteWrite(write walrec.CatalogWrite) {
	if write.Database != f.database {
		return
	}
	writes := f.open[write.Top]
	switch write.File {
	case f.files.ListedTables, f.files.ListedSchemas:
		writes.listings++
	case f.files.Publications, f.files.Schemas:
		writes.objects = true
	case f.files.Inherits:
		writes.inherits = true
	case f.files.Depend:
		writes.unlinks = writes.unlinks || write.Removes
	}
	if writes != (catalogWrites{}) {
		f.open[write.Top] = writes
	}
}

// end returns the writes of a transaction that has ended, and forgets them.
func (f touchFinder) end(xid protocol.XID) catalogWrites {
	writes := f.open[xid]
	delete(f.open, xid)
	return writes
}

// find returns a function that reports whether a commit may have changed a publication.
func (f touchFinder) find(commit walrec.Outcome, writes catalogWrites) func(Rules) bool {
	for _, hash := range commit.Hashes {
		if writes.objects && len(f.objects) < maxWatched {
			f.objects[hash] = true
		}
	}
	tables := hashSet{}
	for _, oid := range commit.Relations {
		tables[walrec.HashOf(oid)] = true
	}
	rewrites := slices.ContainsFunc(commit.DroppedFiles, f.files.has)
	if rewrites || writes.listings > 0 && f.listingsIn(commit, tables) < writes.listings {
		return func(Rules) bool { return true }
	}
	return func(r Rules) bool {
		own := walrec.HashOf(r.OID)
		return slices.ContainsFunc(commit.Hashes, func(hash walrec.Hash) bool {
			return hash == own || tables[hash.First(own)] || f.objects[hash.First(own)]
		})
	}
}

// listingsIn counts a commit's hashes that fit one of its tables, or any schema, together with any publication.
func (f touchFinder) listingsIn(commit walrec.Outcome, tables hashSet) (count int) {
	if len(commit.Hashes)*len(f.objects) > maxPairs {
		return 0
	}
	for _, hash := range commit.Hashes {
		for publication := range f.objects {
			if first := hash.First(publication); tables[first] || f.objects[first] {
				count++
				break
			}
		}
	}
	return count
}

// leavesCatalog reports whether a commit may have moved a table out of pg_catalog. That removes no dependency, since
// none is recorded on that schema. The commit has a hash of the table's name together with each of the two schemas.
func (f touchFinder) leavesCatalog(commit walrec.Outcome) bool {
	const catalogSchema = 11
	if len(commit.Hashes)*len(f.objects) > maxPairs {
		return true
	}
	from, names := walrec.HashOf(catalogSchema), hashSet{}
	for _, hash := range commit.Hashes {
		names[hash.First(from)] = true
	}
	for schema := range f.objects {
		arrives := func(hash walrec.Hash) bool { return names[hash.First(schema)] }
		if schema != from && slices.ContainsFunc(commit.Hashes, arrives) {
			return true
		}
	}
	return false
}

func (c CatalogFiles) has(file walrec.OID) bool {
	return slices.Contains(
		[]walrec.OID{c.Publications, c.Schemas, c.ListedTables, c.ListedSchemas, c.Inherits, c.Depend}, file)
}
