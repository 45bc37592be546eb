package spool

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// readFile returns a file's content. A missing file counts as an empty one.
func readFile(from vfs.FS, path string) ([]byte, error) {
	f, err := from.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(f)
	return content, errors.Join(err, f.Close())
}

// writeFile durably replaces a file.
func writeFile(to vfs.FS, path string, content []byte) error {
	temp := path + tempSuffix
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
	return syncDir(to, to.PathDir(path))
}

func syncDir(in vfs.FS, dir string) error {
	d, err := in.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// syncAncestors makes the path to a new directory durable. An ancestor that the relay did not create may be
// unreadable, or on a file system that cannot sync, so only an I/O error counts as a failure.
func syncAncestors(in vfs.FS, dir string) error {
	for parent := in.PathDir(dir); parent != dir; dir, parent = parent, in.PathDir(parent) {
		if err := syncDir(in, parent); errors.Is(err, syscall.EIO) {
			return err
		}
	}
	return nil
}
