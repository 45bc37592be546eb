package walrec

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// PostgreSQL's resource managers.
const (
	xlogManager       = 0
	xactManager       = 1
	storageManager    = 2
	databaseManager   = 4
	tablespaceManager = 5
	standbyManager    = 8
	heap2Manager      = 9
	btreeManager      = 11
	hashManager       = 12
	gistManager       = 14
	spgistManager     = 16
	messageManager    = 21
)

// The kinds of records. Each name begins with the resource manager that the kind belongs to.
const (
	xlogSwitch, xlogBackupEnd, xlogParameters = 0x40, 0x50, 0x60
	xlogDecoding                              = 0xF0
	storageCreate                             = 0x10
	databaseDrop                              = 0x20
	tablespaceCreate                          = 0x00
	standbyLock, standbyRunning               = 0x00, 0x10
)

// firstUserOID is above the OID of every system catalog.
const firstUserOID = 16384

// Event is what a record means to a salvage: one of this file's types, or a Cleanup.
type Event interface{ event() }

type (
	// Outcome is a commit or an abort.
	Outcome struct {
		Committed bool
		// XIDs has the transaction's ID, and then those of its subtransactions.
		XIDs     []protocol.XID
		Time     time.Time
		Database OID
		// ChangedCatalogs says that the transaction changed its database's catalogs, and ChangedShared that it may have
		// changed the shared ones.
		ChangedCatalogs, ChangedShared bool
		// Hashes has one for each key of each catalog row that it changed in its database, with repeats. Relations are
		// those there whose definitions it may have changed, and DroppedFiles the relfilenodes that it gave up.
		Hashes                  []Hash
		Relations, DroppedFiles []OID
	}
	// Running says that every transaction before Oldest has ended, and none from Next on has begun.
	Running struct {
		Oldest, Next protocol.XID
		// Overflowed says that the record lacks subtransactions, so a standby cannot begin to accept connections at it.
		Overflowed bool
	}
	// CatalogLocks are the transactions that lock a catalog against readers.
	CatalogLocks []protocol.XID
	// NewFile is the creation of a file for a relation.
	NewFile struct{}
	// BackupEnd ends the backup that began at Start.
	BackupEnd struct{ Start protocol.LSN }
	// Parameters are the primary's settings that a standby must match.
	Parameters struct {
		// Limits are in the order of LimitNames.
		Limits [5]uint32
		// Logical says that wal_level is logical. Optional says that it leaves logical decoding to Decoding events.
		Logical, Optional bool
	}
	// Decoding says that the WAL has what logical decoding needs from here on, or no longer has it. PostgreSQL 19 writes
	// it whenever effective_wal_level changes.
	Decoding struct{ Enabled bool }
	// DatabaseDrop is DROP DATABASE.
	DatabaseDrop struct{ Database OID }
	// NewTablespace is the creation of a tablespace outside the data directory.
	NewTablespace struct{}
)

// LimitNames are the settings in Parameters.Limits.
var LimitNames = [5]string{
	"max_connections", "max_worker_processes", "max_wal_senders", "max_prepared_transactions",
	"max_locks_per_transaction",
}

func (Outcome) event()       {}
func (Running) event()       {}
func (CatalogLocks) event()  {}
func (NewFile) event()       {}
func (BackupEnd) event()     {}
func (Parameters) event()    {}
func (Decoding) event()      {}
func (DatabaseDrop) event()  {}
func (NewTablespace) event() {}
func (Cleanup) event()       {}

// Event returns what the record means to a salvage, or nil if it means nothing, as most records do. major is the
// version of PostgreSQL that wrote it.
func (r Record) Event(major int) Event {
	f := fields{rest: r.data}
	switch {
	case r.manager == xactManager, r.is(standbyManager, standbyRunning):
		return r.TransactionEvent(major)
	case r.is(standbyManager, standbyLock):
		var locks CatalogLocks
		for lock := range slices.Chunk(f.array(12), 12) {
			if le.Uint32(lock[8:]) < firstUserOID {
				locks = append(locks, protocol.XID(le.Uint32(lock)))
			}
		}
		return locks
	case r.is(storageManager, storageCreate):
		return NewFile{}
	case r.is(xlogManager, xlogBackupEnd):
		return BackupEnd{Start: protocol.LSN(le.Uint64(f.take(8)))}
	case r.is(xlogManager, xlogParameters):
		const replica, logical = 1, 2
		limits, level := [5]uint32{f.u32(), f.u32(), f.u32(), f.u32(), f.u32()}, f.u32()
		return Parameters{Limits: limits, Logical: level >= logical, Optional: major >= 19 && level == replica}
	case r.is(xlogManager, xlogDecoding) && major >= 19:
		return Decoding{Enabled: f.u8() != 0}
	case r.is(databaseManager, databaseDrop):
		return DatabaseDrop{Database: OID(f.u32())}
	case r.is(tablespaceManager, tablespaceCreate) && len(r.data) > 5: // Without a path it is an in-place tablespace.
		return NewTablespace{}
	}
	return r.cleanup(major)
}

// TransactionEvent is Event, but returns nothing other than an Outcome or a Running. It suits PostgreSQL 14 too.
func (r Record) TransactionEvent(major int) Event {
	switch {
	case r.manager == xactManager:
		return r.outcome(major)
	case r.is(standbyManager, standbyRunning):
		f := fields{rest: r.data}
		return Running{Overflowed: f.take(12)[8] != 0, Next: protocol.XID(f.u32()), Oldest: protocol.XID(f.u32())}
	}
	return nil
}

// outcome decodes a commit or an abort. It returns nil for the transaction manager's other records.
func (r Record) outcome(major int) Event {
	const (
		// These are the kinds of the transaction manager's records, and the bit for a record that has flags.
		commit, abort, commitPrepared, abortPrepared, hasInfo = 0x00, 0x20, 0x30, 0x40, 0x80

		// These flags say which parts the record has.
		hasDatabase, hasSubtransactions, hasFiles    = 0x01, 0x02, 0x04
		hasInvalidations, wasPrepared, hasStatistics = 0x08, 0x10, 0x100
	)
	kind := r.info &^ hasInfo
	if !slices.Contains([]byte{commit, abort, commitPrepared, abortPrepared}, kind) {
		return nil
	}
	f, info := fields{rest: r.data}, uint32(0)
	o := Outcome{
		Committed: kind == commit || kind == commitPrepared,
		XIDs:      []protocol.XID{r.XID},
		Time:      protocol.Timestamp(int64(le.Uint64(f.take(8)))),
	}
	if r.info&hasInfo != 0 {
		info = f.u32()
	}
	if info&hasDatabase != 0 {
		o.Database = OID(le.Uint32(f.take(8)))
	}
	part := func(flag uint32, size uint64) []byte {
		if info&flag == 0 {
			return nil
		}
		return f.array(size)
	}
	for xid := range slices.Chunk(part(hasSubtransactions, 4), 4) {
		o.XIDs = append(o.XIDs, protocol.XID(le.Uint32(xid)))
	}
	for file := range slices.Chunk(part(hasFiles, 12), 12) {
		o.DroppedFiles = append(o.DroppedFiles, OID(le.Uint32(file[8:])))
	}
	if major >= 18 {
		part(hasStatistics, 16)
	} else {
		part(hasStatistics, 12)
	}
	for message := range slices.Chunk(part(hasInvalidations, 16), 16) {
		o.addInvalidation(message)
	}
	if info&wasPrepared != 0 {
		o.XIDs[0] = protocol.XID(f.u32())
	}
	return o
}

// addInvalidation takes in one of a commit's messages to other backends. One with an ID from zero up is for a cache of
// catalog rows, and database zero means a shared catalog.
func (o *Outcome) addInvalidation(message []byte) {
	const relationCache = -2
	id, database, subject := int8(message[0]), OID(le.Uint32(message[4:])), le.Uint32(message[8:])
	o.ChangedCatalogs = true
	switch {
	case database == 0:
		o.ChangedShared = o.ChangedShared || id >= 0
	case id >= 0:
		o.Hashes = append(o.Hashes, Hash(subject))
	case id == relationCache:
		o.Relations = append(o.Relations, OID(subject))
	}
}
