package store

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// The subdirectories of a data directory. Package spool says what each is for.
const (
	CatalogDir  = "catalog"
	WALDir      = "wal"
	IncomingDir = "incoming"
	BallastDir  = "ballast"
	DamagedDir  = "damaged"
	FeedsDir    = "feeds"
)

// TempSuffix ends the name under which WriteFile prepares a file.
const TempSuffix = ".new"

// ReadFile returns a file's content. A missing file counts as an empty one.
func ReadFile(from vfs.FS, path string) ([]byte, error) {
	f, err := from.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(f)
	return content, errors.Join(err, f.Close())
}

// WriteFile durably replaces a file.
func WriteFile(to vfs.FS, path string, content []byte) error {
	temp := path + TempSuffix
	f, err := to.Create(temp, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = f.Write(bytes.Clone(content))
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := to.Rename(temp, path); err != nil {
		return err
	}
	return SyncDir(to, to.PathDir(path))
}

// SyncDir makes the entries of a directory durable.
func SyncDir(in vfs.FS, dir string) error {
	d, err := in.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// SyncAncestors makes the path to a new directory durable. An ancestor that the relay did not create may be
// unreadable, or on a file system that cannot sync, so only an I/O error counts as a failure.
func SyncAncestors(in vfs.FS, dir string) error {
	for parent := in.PathDir(dir); parent != dir; dir, parent = parent, in.PathDir(parent) {
		if err := SyncDir(in, parent); errors.Is(err, syscall.EIO) {
			return err
		}
	}
	return nil
}
