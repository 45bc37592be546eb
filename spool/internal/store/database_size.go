package store

import (
	"errors"
	"io/fs"
	"strings"
	"syscall"
)

const (
	// diskBlock is the most that a common file system wastes at the end of a file.
	diskBlock = 4 << 10
	// smallFiles is what a database's directory, its seal, its options and its markers take.
	smallFiles = 8 * diskBlock
)

// allocated returns the bytes that a file takes as du counts them, with what was preallocated. A missing file takes
// none.
func allocated(info fs.FileInfo, err error) uint64 {
	if err != nil {
		return 0
	}
	if stat, onDisk := info.Sys().(*syscall.Stat_t); onDisk {
		return uint64(stat.Blocks) * 512
	}
	return uint64(info.Size())
}

// Size returns the bytes that the database takes on disk, without the tables that are about to be deleted.
func (db *Database) Size() (bytes uint64) {
	_ = db.WhileOpen(func() error {
		tables := db.Metrics().Table.Local
		bytes = smallFiles + tables.LiveSize + tables.LiveCount*diskBlock
		for _, name := range db.seal.names() {
			bytes += db.fileSize(name)
			if db.seal.hasTwin(name) {
				bytes += db.fileSize(TwinPrefix + name)
			}
		}
		return nil
	})
	return bytes
}

// SizeOf returns about how many bytes the keys in [lower, upper] take in tables. A table that cannot be read makes
// that zero.
func (db *Database) SizeOf(lower, upper []byte) (bytes uint64) {
	_ = db.WhileOpen(func() (err error) {
		bytes, err = db.EstimateDiskUsage(lower, upper)
		return err
	})
	return bytes
}

// LogFilesSize returns the bytes that Pebble's log files take on disk.
func (db *Database) LogFilesSize() uint64 {
	_, size := db.logFiles()
	return size
}

func (db *Database) logFiles() (names []string, size uint64) {
	for _, name := range db.seal.names() {
		if strings.HasSuffix(name, logSuffix) {
			names, size = append(names, name), size+db.fileSize(name)
		}
	}
	return names, size
}

func (db *Database) fileSize(name string) uint64 { return allocated(db.seal.Stat(db.seal.path(name))) }

// Shed frees Pebble's log files if they take more than allowed bytes: it flushes their content to a table, and removes
// them. Pebble itself would keep several for reuse for as long as the database is open. Shed does nothing on a cramped
// volume, since a flush takes space first.
func (db *Database) Shed(allowed uint64) error {
	err := db.WhileOpen(func() error {
		logs, size := db.logFiles()
		if size <= allowed || db.Volume.Cramped() {
			return nil
		}
		// A flush begins a new log file, and returns once the MANIFEST durably says that no earlier one is needed.
		if err := db.Flush(); err != nil {
			return err
		}
		for _, name := range logs {
			// Pebble may have removed or reused the file already.
			if err := db.seal.Remove(db.seal.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, errClosed) {
		return nil
	}
	return err
}
