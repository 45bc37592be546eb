package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/spool/damage"
)

// Database is a Pebble database whose log and MANIFEST are protected by a seal; see sealedFS.
type Database struct {
	*pebble.DB
	seal *sealedFS
	// Volume is the file system that the database lies on.
	Volume *Volume
	// ReadOnly says that the directory was opened only to be verified.
	ReadOnly bool
	// Suspect says that writes or tables may have been missing when the database was opened.
	Suspect bool

	// closeMu is held shared by every read, so that the database is not closed under one.
	closeMu sync.RWMutex
	closed  bool
}

// errClosed is what a reader gets after its feed's log was closed.
var errClosed = fmt.Errorf("%w: the log is closed", damage.ErrMissing)

// OpenDatabase opens a database, and looks for damage before Pebble can delete anything. The database of a WAL log
// or a feed's log opens even if parts are missing, since those can be fetched again.
func (e Environment) OpenDatabase(dir string, options *pebble.Options, isLog bool) (*Database, error) {
	db := &Database{seal: &sealedFS{FS: e.Volume, dir: dir, twinLogs: !isLog}, Volume: e.Volume, ReadOnly: e.ReadOnly}
	if !e.Fresh {
		e.Volume.BeginRecovery()
		defer e.Volume.EndRecovery()
	}
	sealed, err := db.seal.load(e.Log)
	if err == nil && !e.ReadOnly {
		db.Suspect, err = db.seal.repair(e.Path(DamagedDir), e.Log)
		db.Suspect = db.Suspect || !sealed
	}
	if err != nil {
		return nil, errors.Join(err, db.seal.close())
	}
	options.FS, options.ReadOnly = db.seal, e.ReadOnly
	db.DB, err = pebble.Open(dir, options)
	if err != nil && isLog { // Perhaps a table is missing or cut short, which reading it will show.
		options.DisableConsistencyCheck, db.Suspect = true, true
		db.DB, err = pebble.Open(dir, options)
	}
	if err != nil {
		if faults, _ := db.SealFaults(); len(faults) > 0 {
			err = Damagef("%s", faults[0])
		} else if damage.Unreadable(err) || errors.Is(err, pebble.ErrDBDoesNotExist) {
			err = Damagef("%s", firstLine(err)).WithHint(LostHint)
		}
		return nil, errors.Join(err, db.seal.close())
	}
	return db, nil
}

// FlushAndClose closes the database. If the volume has space it flushes first, so that no data is left only in Pebble's
// log, which may have no copy to be repaired from.
func (db *Database) FlushAndClose() (err error) {
	if !db.ReadOnly {
		_, _ = db.Volume.FreeSpace() // If this fails, the last measurement stands.
		if !db.Volume.Cramped() {
			err = db.Flush()
		}
	}
	return errors.Join(err, db.Abandon())
}

// Abandon closes the database without a flush. It is for a database that nothing was written to.
func (db *Database) Abandon() error {
	db.closeMu.Lock()
	defer db.closeMu.Unlock()
	db.closed = true
	return errors.Join(db.Close(), db.seal.close())
}

// WhileOpen runs use and keeps the database open meanwhile, or returns errClosed.
func (db *Database) WhileOpen(use func() error) error {
	db.closeMu.RLock()
	defer db.closeMu.RUnlock()
	if db.closed {
		return errClosed
	}
	return use()
}

// Trim removes the keys in [lowest, to). The log proper begins at from: any keys before it were set aside, or were
// left by a crash in an earlier trim. Excise frees the files at once; a range deletion would wait for a compaction.
func (db *Database) Trim(lowest, from, to []byte) error {
	// Excising keys that are in a memtable waits for its flush, which takes space. Excising one whole table does not.
	if db.Volume.Cramped() {
		whole := slices.DeleteFunc(db.Tables(), func(t TableRange) bool {
			return bytes.Compare(t.First, from) < 0 || bytes.Compare(t.Last, to) >= 0
		})
		for _, table := range whole[:min(len(whole), maxSingleExcisions)] {
			keys := pebble.KeyRange{Start: table.First, End: Successor(table.Last)}
			if err := db.Excise(context.Background(), keys); err != nil {
				return err
			}
		}
	}
	return db.Excise(context.Background(), pebble.KeyRange{Start: lowest, End: to})
}

// maxSingleExcisions bounds the tables that a trim removes one by one. That many tables free far more space than a
// flush needs.
const maxSingleExcisions = 256

// Scan runs visit with an iterator over [lower, upper), and closes it: an open
// iterator pins trimmed files, so none may outlive a call.
func (db *Database) Scan(lower, upper []byte, visit func(*pebble.Iterator) error) error {
	return db.WhileOpen(func() error {
		iter, err := db.NewIter(&pebble.IterOptions{LowerBound: lower, UpperBound: upper})
		if err != nil {
			return err
		}
		err = visit(iter)
		// A failed read looks like the end of the keys to visit, so the iterator's error comes first.
		closeErr := iter.Close()
		if damage.Unreadable(closeErr) {
			hint := RefetchHint
			if db.seal.twinLogs {
				hint = LostHint
			}
			return Damagef("%s", firstLine(closeErr)).WithHint("%s", hint)
		}
		return cmp.Or(closeErr, err)
	})
}

// WriteSeal writes the seal at once if it lags behind the synced log, as a timer would within sealDelay.
func (db *Database) WriteSeal() { db.seal.catchUp() }
