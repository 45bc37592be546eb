package check

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/spool"
)

const (
	// lowSpace is the room below which a spool without spool.max_size gets a warning.
	lowSpace = 1 << 30
	// fullSpace is the free space below which no spool can go on.
	fullSpace = 8 << 20
	// mayFill is the mode for access(2) that asks whether files can be listed and created in a directory.
	mayFill = 0o7
	// The file system types of statfs(2) that do not outlast a reboot.
	tmpfs, ramfs = 0x01021994, 0x858458f6
)

// directory describes the data directory, or the volume that it will be created on.
type directory struct {
	err error
	// fresh says that no relay has run in the directory.
	fresh bool
	// refusal says why a relay would not open the directory.
	refusal    error
	used, free uint64
	volatile   bool
}

func inspectDirectory(path string) (d directory) {
	entries, err := os.ReadDir(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return directory{err: err}
	}
	d.fresh = !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == "FORMAT" })
	if err == nil {
		d.refusal = spool.CheckDirectory(path)
	}
	if !d.fresh {
		d.used = sizeOf(path)
	}
	for ; errors.Is(err, fs.ErrNotExist) && path != filepath.Dir(path); _, err = os.Stat(path) {
		path = filepath.Dir(path)
	}
	var volume syscall.Statfs_t
	if err := errors.Join(syscall.Access(path, mayFill), syscall.Statfs(path, &volume)); err != nil {
		d.err = fmt.Errorf("cannot create files in %q: %w", path, err)
	}
	d.free, d.volatile = volume.Bavail*uint64(volume.Bsize), uint32(volume.Type) == tmpfs || uint32(volume.Type) == ramfs
	return d
}

// sizeOf returns the bytes in a directory and below it. It ignores files that vanish meanwhile, as those of a running
// relay do.
func sizeOf(dir string) (bytes uint64) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			if info, err := entry.Info(); err == nil {
				bytes += uint64(info.Size())
			}
		}
		return nil
	})
	return bytes
}

func (f *facts) judgeDirectory() []admin.Finding {
	const topic = admin.TopicDataDirectory
	d, path, limit := f.directory, f.Config.DataDir, f.Config.Spool.MaxSize
	var finding admin.Finding
	switch room := d.free + d.used; {
	case path == "":
		return nil
	case d.err != nil:
		finding = foundError(admin.Failure, topic, d.err,
			"Name a directory that the relay's user owns or can create, and run this as that user.")
	case d.refusal != nil:
		finding = found(admin.Failure, topic, fmt.Sprintf("cannot use %q: %v", path, d.refusal), "Correct data_dir.")
	case !d.fresh && d.free < fullSpace:
		finding = found(admin.Failure, topic, fmt.Sprintf("the volume of %q has only %s free", path, megabytes(d.free)),
			"Drop the slot that is furthest behind, or free or grow the volume.")
	case d.volatile:
		finding = found(admin.Warning, topic,
			fmt.Sprintf("%q is kept in memory, so a reboot loses what the relay has acknowledged", path), "Put it on a disk.")
	case limit > room:
		finding = found(admin.Warning, topic,
			fmt.Sprintf("spool.max_size is %s, and the volume can give only %s", megabytes(limit), megabytes(room)),
			"Lower spool.max_size, or enlarge the volume.")
	case limit == 0 && room < lowSpace:
		finding = found(admin.Warning, topic,
			fmt.Sprintf("the volume of %q can give only %s", path, megabytes(room)), "Enlarge it, or choose another.")
	default:
		finding = passed(topic, "%q can be used, with %s free", path, megabytes(d.free))
	}
	return []admin.Finding{finding}
}

// tryAddresses listens on each address for a moment, and returns the errors.
func tryAddresses(ctx context.Context, addresses ...string) (errs []error) {
	for _, address := range addresses {
		if address == "" {
			continue
		}
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		// The listeners stay open until all are tried, so that an address that is given twice fails.
		defer func() { _ = listener.Close() }()
	}
	return errs
}
