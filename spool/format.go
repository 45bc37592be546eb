package spool

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	// formatVersion is the format that this release writes. It reads those from oldestFormat on.
	formatVersion = 2
	oldestFormat  = 1

	formatFile = "FORMAT"
	lockFile   = "LOCK"
)

// namesBeforeSetUp may be in a data directory that is still to be set up: a first start that was cut short leaves
// them, or the file system does.
var namesBeforeSetUp = []string{
	formatFile + store.TempSuffix, lockFile, store.BallastDir, store.DamagedDir, store.CatalogDir, store.WALDir,
	store.IncomingDir, "lost+found",
}

// inspectDirectory reports whether dir is still to be set up. It refuses another
// format, and a directory that is in use for something else.
func inspectDirectory(fs vfs.FS, dir string) (fresh bool, err error) {
	names, err := fs.List(dir)
	if err != nil {
		return false, err
	}
	if slices.Contains(names, formatFile) {
		_, err := readFormat(fs, dir)
		return false, err
	}
	used := slices.Contains(names, store.FeedsDir) || slices.Contains(names, "admin.sock")
	if used && slices.Contains(names, store.CatalogDir) {
		return false, fmt.Errorf("a relay has used it, but its %s file is missing", formatFile)
	}
	slices.Sort(names)
	for _, name := range names {
		ours := slices.Contains(namesBeforeSetUp, name)
		if ext := filepath.Ext(name); !ours && ext != ".toml" && ext != ".log" {
			return false, fmt.Errorf("it contains %q and is not a walrelay data directory; name an empty or new one", name)
		}
	}
	return true, nil
}

// readFormat returns a directory's format, and refuses one that this release cannot read.
func readFormat(fs vfs.FS, dir string) (version int, err error) {
	f, err := fs.Open(fs.PathJoin(dir, formatFile))
	if err != nil {
		return 0, err
	}
	content, err := io.ReadAll(io.LimitReader(f, 32))
	if err = errors.Join(err, f.Close()); err != nil {
		return 0, err
	}
	found := strings.TrimSpace(string(content))
	version, err = strconv.Atoi(found)
	if err != nil || version < oldestFormat || version > formatVersion {
		return 0, fmt.Errorf("it has format %q, and this walrelay reads formats %d to %d; "+
			"use the release that wrote it, or a later one", found, oldestFormat, formatVersion)
	}
	return version, nil
}

// writeFormat durably records that a directory has this release's format.
func writeFormat(fs vfs.FS, dir string) error {
	return store.WriteFile(fs, fs.PathJoin(dir, formatFile), fmt.Appendln(nil, formatVersion))
}

// migrate brings a directory of an earlier format to the present one. That is a single durable step, because
// blocks of format 1 are read where they lie. It must come before any write that an earlier release would misread.
func (s *Spool) migrate() error {
	found, err := readFormat(s.fs, s.dir)
	if err != nil {
		return err
	}
	if found == formatVersion {
		// A process that was killed here before may have renamed the file without making that durable.
		return store.SyncDir(s.fs, s.dir)
	}
	if err := writeFormat(s.fs, s.dir); err != nil {
		return fmt.Errorf("migrate it from format %d: %w", found, err)
	}
	s.options.Log.Info("migrated the data directory; earlier releases cannot open it any more",
		zap.Int("from_format", found), zap.Int("format", formatVersion))
	return nil
}
