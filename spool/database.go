package spool

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"
)

// database is a Pebble database whose log and MANIFEST are protected by a seal; see sealedFS.
type database struct {
	*pebble.DB
	seal     *sealedFS
	volume   *volume
	readOnly bool
	// suspect says that writes or tables may have been missing when the database was opened.
	suspect bool

	// closeMu is held shared by every read, so that the database is not closed under one.
	closeMu sync.RWMutex
	closed  bool
}

// errClosed is what a reader gets after its feed was deleted.
var errClosed = fmt.Errorf("%w: the log is closed", ErrMissing)

// openDatabase opens a database, and looks for damage before Pebble can delete anything. The database of a WAL log
// or a feed's log opens even if parts are missing, since those can be fetched again.
func (e environment) openDatabase(dir string, options *pebble.Options, isLog bool) (*database, error) {
	db := &database{seal: &sealedFS{FS: e.fs, dir: dir, twinLogs: !isLog}, volume: e.fs, readOnly: e.readOnly}
	if !e.fresh {
		e.fs.opening.Add(1)
		defer e.fs.opening.Add(-1)
	}
	sealed, err := db.seal.load(e.log)
	if err == nil && !e.readOnly {
		db.suspect, err = db.seal.mend(e.path(damagedDir), e.log)
		db.suspect = db.suspect || !sealed
	}
	if err != nil {
		return nil, errors.Join(err, db.seal.close())
	}
	options.FS, options.ReadOnly = db.seal, e.readOnly
	db.DB, err = pebble.Open(dir, options)
	if err != nil && isLog { // Perhaps a table is missing or cut short, which reading it will show.
		options.DisableConsistencyCheck, db.suspect = true, true
		db.DB, err = pebble.Open(dir, options)
	}
	if err != nil {
		if faults, _ := db.sealFaults(); len(faults) > 0 {
			err = damaged("%s", faults[0])
		} else if unreadable(err) || errors.Is(err, pebble.ErrDBDoesNotExist) {
			err = damaged("%s", firstLine(err)).WithHint(lostHint)
		}
		return nil, errors.Join(err, db.seal.close())
	}
	return db, nil
}

// close closes the database. If the volume has space it flushes first, so that no data is left only in Pebble's log,
// which may have no copy to be repaired from.
func (db *database) close() (err error) {
	if !db.readOnly {
		_, _ = db.volume.measure() // If this fails, the last measurement stands.
		if !db.volume.isCramped() {
			err = db.Flush()
		}
	}
	return errors.Join(err, db.abandon())
}

// abandon closes a database that nothing was written to.
func (db *database) abandon() error {
	db.closeMu.Lock()
	defer db.closeMu.Unlock()
	db.closed = true
	return errors.Join(db.Close(), db.seal.close())
}

// whileOpen runs use and keeps the database open meanwhile, or returns errClosed.
func (db *database) whileOpen(use func() error) error {
	db.closeMu.RLock()
	defer db.closeMu.RUnlock()
	if db.closed {
		return errClosed
	}
	return use()
}

// trim removes the keys in [lowest, to). The log proper begins at from: any keys before it were set aside, or were
// left by a crash in an earlier trim. Excise frees the files at once; a range deletion would wait for a compaction.
func (db *database) trim(lowest, from, to []byte) error {
	// Excising keys that are in a memtable waits for its flush, which takes space. Excising one whole table does not.
	if db.volume.isCramped() {
		whole := slices.DeleteFunc(db.tables(), func(t keyRange) bool {
			return bytes.Compare(t.first, from) < 0 || bytes.Compare(t.last, to) >= 0
		})
		for _, table := range whole[:min(len(whole), maxSingleExcisions)] {
			keys := pebble.KeyRange{Start: table.first, End: successor(table.last)}
			if err := db.Excise(context.Background(), keys); err != nil {
				return err
			}
		}
	}
	return db.Excise(context.Background(), pebble.KeyRange{Start: lowest, End: to})
}

// maxSingleExcisions bounds the tables that a trim removes one by one. So many free far more than a flush needs.
const maxSingleExcisions = 256

// size returns the bytes that the database takes on disk, without the tables that are about to be deleted.
func (db *database) size() (bytes uint64) {
	_ = db.whileOpen(func() error {
		m := db.Metrics()
		bytes = m.Table.Local.LiveSize + max(m.WAL.PhysicalSize, m.WAL.Size) + m.WAL.ObsoletePhysicalSize
		return nil
	})
	return bytes
}

// scan runs visit with an iterator over [lower, upper), and closes it: an open
// iterator pins trimmed files, so none may outlive a call.
func (db *database) scan(lower, upper []byte, visit func(*pebble.Iterator) error) error {
	return db.whileOpen(func() error {
		iter, err := db.NewIter(&pebble.IterOptions{LowerBound: lower, UpperBound: upper})
		if err != nil {
			return err
		}
		err = visit(iter)
		// A failed read looks like the end of the keys to visit, so the iterator's error comes first.
		closeErr := iter.Close()
		if unreadable(closeErr) {
			hint := refetchHint
			if db.seal.twinLogs {
				hint = lostHint
			}
			return damaged("%s", firstLine(closeErr)).WithHint("%s", hint)
		}
		return cmp.Or(closeErr, err)
	})
}
