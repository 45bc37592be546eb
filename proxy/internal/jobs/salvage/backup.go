package salvage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// Salvage supports the PostgreSQL versions that can decode on a standby, and whose WAL records package walrec knows.
const oldestMajor, newestMajor = 16, 19

// backup describes a base backup, or a copy of a stopped server.
type backup struct {
	walrec.Layout
	walrec.Parameters
	dir, binDir string
	major       int
	// Replay of the backup begins at the LSN start, on timeline.
	start    protocol.LSN
	timeline protocol.TimelineID
	// startedBy is a time that is later than every commit before start.
	startedBy time.Time
	// end is where the backup becomes consistent. For a backup from a primary it is zero, until the survey finds the WAL
	// record that ends the backup.
	end protocol.LSN
}

// inspectBackup reads a backup's version, control file and label, and finds PostgreSQL's programs of that version.
func inspectBackup(ctx context.Context, dir, binDir string) (b backup, err error) {
	version, err := os.ReadFile(filepath.Join(dir, "PG_VERSION"))
	if err != nil {
		return b, refuse("%q is not a base backup: %v", dir, err).
			WithHint("Name a plain one that the relay's user can read. Unpack one in tar format first.")
	}
	b.dir = dir
	versionText := strings.TrimSpace(string(version))
	b.major, err = strconv.Atoi(versionText)
	if err != nil {
		return b, refuse("the backup's PG_VERSION is %.20q, and salvage needs PostgreSQL %d to %d",
			versionText, oldestMajor, newestMajor)
	}
	if b.major < oldestMajor || b.major > newestMajor {
		return b, refuse("the backup is of PostgreSQL %d, and salvage needs %d to %d", b.major, oldestMajor, newestMajor)
	}
	if _, err := os.Stat(filepath.Join(dir, "postmaster.pid")); err == nil {
		return b, refuse("%q is the data directory of a server that is running, or has crashed", dir).
			WithHint("Name a base backup.")
	}
	if b.binDir, err = findBinaries(ctx, b.major, binDir); err != nil {
		return b, err
	}
	control, err := readControl(dir)
	if err != nil {
		return b, refuse("%q is not a base backup: %v", dir, err)
	}
	if err := b.parseControl(control); err != nil {
		return b, err
	}
	label, err := os.ReadFile(filepath.Join(dir, "backup_label"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return b, err
	}
	err = b.parseLabel(string(label))
	return b, err
}

// readControl returns a data directory's control file, or the beginning of one that is too long.
func readControl(dir string) ([]byte, error) {
	file, err := os.Open(filepath.Join(dir, "global", "pg_control"))
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return io.ReadAll(io.LimitReader(file, controlFileSize+1))
}

// parseLabel takes in the file backup_label, which overrides the control file. The copy of a stopped server has none.
func (b *backup) parseLabel(text string) error {
	values := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, ":")
		if words := strings.Fields(value); len(words) > 0 {
			values[name] = words[0]
		}
	}
	if values["START WAL LOCATION"] != "" {
		start, startErr := protocol.ParseLSN(values["START WAL LOCATION"])
		timeline, timelineErr := strconv.ParseUint(values["START TIMELINE"], 10, 32)
		if startErr != nil || timelineErr != nil {
			return refuse("the backup's backup_label cannot be read")
		}
		b.start, b.timeline = start, protocol.TimelineID(timeline)
	}
	if values["BACKUP FROM"] == "primary" {
		b.end = 0
	}
	if values["INCREMENTAL FROM LSN"] != "" {
		return refuse("the backup is incremental").WithHint("Make a full one of it with pg_combinebackup.")
	}
	return nil
}

// levelSetting names the setting that says whether the backup's server writes what logical decoding needs.
func (b backup) levelSetting() string {
	if b.major >= 19 {
		return "effective_wal_level"
	}
	return "wal_level"
}

var reportedMajor = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

// findBinaries returns the directory that has PostgreSQL's programs of a major version. It looks only in the given
// directory, or in the usual places if none is given.
func findBinaries(ctx context.Context, major int, given string) (string, error) {
	candidates := []string{given}
	if given == "" {
		onPath, _ := exec.LookPath("postgres")
		candidates = []string{
			fmt.Sprintf("/usr/lib/postgresql/%d/bin", major), fmt.Sprintf("/usr/pgsql-%d/bin", major),
			filepath.Dir(onPath),
		}
	}
	for _, dir := range candidates {
		if !filepath.IsAbs(dir) {
			continue
		}
		out, _ := exec.CommandContext(ctx, filepath.Join(dir, "postgres"), "--version").Output()
		if match := reportedMajor.FindSubmatch(out); match != nil && string(match[1]) == strconv.Itoa(major) {
			return dir, nil
		}
	}
	return "", refuse("the backup is of PostgreSQL %d, and its program postgres is not in %s",
		major, cmp.Or(given, "the usual places")).
		WithHint("Install that version on the relay's machine, and name its directory with --bin-dir.")
}

// notCopied are the backup's settings, slots, WAL and logs. With the first three, the scratch server could act on its
// own or connect to other servers.
var notCopied = []string{
	"postgresql.conf", "postgresql.auto.conf", "pg_hba.conf", "pg_ident.conf", "postmaster.opts", "recovery.signal",
	"standby.signal", "tablespace_map", "pg_wal", "pg_replslot", "log",
}

// walk visits the files and directories of a backup that are to be copied, each directory before its contents. It
// follows symbolic links, such as those to tablespaces.
func (b backup) walk(ctx context.Context, path string, visit func(path string, info fs.FileInfo) error) error {
	const maxDepth = 16
	entries, err := os.ReadDir(filepath.Join(b.dir, path))
	if strings.Count(path, "/") > maxDepth {
		return refuse("the backup's links go in a circle at %q", path)
	}
	for _, entry := range entries {
		if name := filepath.Join(path, entry.Name()); err == nil && !slices.Contains(notCopied, name) {
			var info fs.FileInfo
			info, err = os.Stat(filepath.Join(b.dir, name))
			if err == nil && (info.IsDir() || info.Mode().IsRegular()) {
				if ctx.Err() != nil {
					return context.Cause(ctx)
				}
				err = visit(name, info)
			}
			if err == nil && info.IsDir() {
				err = b.walk(ctx, name, visit)
			}
		}
	}
	return err
}

func (b backup) size(ctx context.Context) (bytes uint64, err error) {
	err = b.walk(ctx, "", func(_ string, info fs.FileInfo) error { bytes += uint64(info.Size()); return nil })
	return bytes, err
}
