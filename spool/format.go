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

	formatFile  = "FORMAT"
	tempSuffix  = ".new"
	lockFile    = "LOCK"
	catalogDir  = "catalog"
	walDir      = "wal"
	incomingDir = "incoming"
	ballastDir  = "ballast"
	damagedDir  = "damaged"
	feedsDir    = "feeds"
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
	if slices.Contains(names, catalogDir) && (slices.Contains(names, feedsDir) || slices.Contains(names, "admin.sock")) {
		return false, fmt.Errorf("a relay has used it, but its %s file is missing", formatFile)
	}
	slices.Sort(names)
	for _, name := range names {
		ours := slices.Contains([]string{formatFile + tempSuffix, lockFile, ballastDir, damagedDir, catalogDir, walDir, incomingDir, "lost+found"}, name)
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
	return writeFile(fs, fs.PathJoin(dir, formatFile), []byte(formatVersion+"\n"))
}
