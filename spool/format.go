package spool

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

const (
	formatVersion = "1"

	formatFile     = "FORMAT"
	formatTempFile = "FORMAT.new"
	lockFile       = "LOCK"
	catalogDir     = "catalog"
	walDir         = "wal"
	incomingDir    = "incoming"
	feedsDir       = "feeds"
)

// inspectDirectory reports whether dir is still to be set up. It refuses another
// format, and a directory that is in use for something else.
func inspectDirectory(fs vfs.FS, dir string) (fresh bool, err error) {
	names, err := fs.List(dir)
	if err != nil {
		return false, err
	}
	if slices.Contains(names, formatFile) {
		return false, checkFormat(fs, dir)
	}
	slices.Sort(names)
	for _, name := range names {
		ours := slices.Contains([]string{formatTempFile, lockFile, catalogDir, walDir, incomingDir, "lost+found"}, name)
		if ext := filepath.Ext(name); !ours && ext != ".toml" && ext != ".log" {
			return false, fmt.Errorf("it contains %q and is not a walrelay data directory; name an empty or new one", name)
		}
	}
	return true, nil
}

func checkFormat(fs vfs.FS, dir string) error {
	f, err := fs.Open(fs.PathJoin(dir, formatFile))
	if err != nil {
		return err
	}
	content, err := io.ReadAll(io.LimitReader(f, 32))
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	if found := strings.TrimSpace(string(content)); found != formatVersion {
		return fmt.Errorf("it has format %q, and this walrelay reads format %s; use the release that wrote it, or a later one",
			found, formatVersion)
	}
	return nil
}

func writeFormat(fs vfs.FS, dir string) error {
	temp := fs.PathJoin(dir, formatTempFile)
	f, err := fs.Create(temp, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = f.Write([]byte(formatVersion + "\n"))
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := fs.Rename(temp, fs.PathJoin(dir, formatFile)); err != nil {
		return err
	}
	d, err := fs.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}
