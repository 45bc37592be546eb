package store

import (
	"errors"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"
)

const (
	// maxHeadroom is the space that is left free for what is written after the receivers have been told to stop.
	maxHeadroom = 64 << 20
	// measureEvery is how many bytes are written between two looks at the free space.
	measureEvery = 1 << 20
	retryPause   = 50 * time.Millisecond
	// shutdownPatience is how long a write waits for space once the relay is to stop.
	shutdownPatience = 3 * time.Second
)

// Volume is the file system as Pebble gets it. Pebble ends the process when a write fails, so
// it must never see a full disk. Three layers see to that: the volume says that it is cramped
// while there is still headroom; a write that finds no space gets ballast; and after that it waits.
//
// A failed sync does end the process. The kernel may have dropped the pages, and a second sync would succeed.
type Volume struct {
	vfs.FS
	dir string
	log *zap.Logger
	// Allowance bounds what the writers of the logs add between two trims.
	Allowance *Allowance

	ballast ballast
	// maxSize and lean are what SetMaxSize and SetLean have set.
	maxSize atomic.Uint64
	lean    atomic.Bool
	// unmeasured counts the bytes that were written since the last look at the free space.
	unmeasured atomic.Int64
	// cramped says that the free space was below the headroom at the last look.
	cramped atomic.Bool
	// waiting counts the operations that wait for space, and recovering counts the open calls of BeginRecovery.
	waiting, recovering atomic.Int32
	// stopping is closed once the relay is to stop.
	stopping <-chan struct{}
}

// NewVolume returns the volume of the data directory dir. Once stopping is closed, a write that waits for space soon
// ends the process.
func NewVolume(fs vfs.FS, dir string, log *zap.Logger, stopping <-chan struct{}) *Volume {
	return &Volume{FS: fs, dir: dir, log: log, stopping: stopping, Allowance: newAllowance()}
}

// BeginRecovery lets every write use all of the ballast until the matching EndRecovery. The relay must be able to open
// its databases on a full volume, or nobody could drop the slot that filled it.
func (v *Volume) BeginRecovery() { v.recovering.Add(1) }

// EndRecovery undoes one call of BeginRecovery.
func (v *Volume) EndRecovery() { v.recovering.Add(-1) }

// FreeSpace measures the volume, and returns the bytes that the spool may still take. It also brings Cramped up to
// date, and refills the ballast if there is room.
func (v *Volume) FreeSpace() (uint64, error) {
	usage, err := v.GetDiskUsage(v.dir)
	if errors.Is(err, vfs.ErrUnsupported) {
		return math.MaxInt64, nil
	} else if err != nil {
		return 0, err
	}
	headroom := min(maxHeadroom, usage.TotalBytes/8)
	floor := headroom
	if v.cramped.Load() { // Without this margin, the relay would reconnect to its upstream for every write.
		floor += headroom / 2
	}
	v.cramped.Store(usage.AvailBytes < floor)
	if usage.AvailBytes >= floor && v.waiting.Load() == 0 {
		v.ballast.fill(v.FS, v.dir, min(maxBallast, usage.TotalBytes/4, v.limit()/8), usage.AvailBytes-floor)
	}
	return usage.AvailBytes - min(usage.AvailBytes, floor), nil
}

func noSpace(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// persist repeats an operation on a file for as long as it fails for lack of space.
func (v *Volume) persist(path string, operation func() error) (err error) {
	err = operation()
	if !noSpace(err) {
		return err
	}
	waiters := v.waiting.Add(1)
	if waiters == 1 {
		v.log.Warn("the volume is full; using the ballast, and then waiting for space", zap.String("path", path))
	}
	defer v.waiting.Add(-1)
	for waited := time.Duration(0); noSpace(err); err = operation() {
		released := v.ballast.release(v.FS, v.dir, v.priority(path))
		if released {
			continue
		}
		time.Sleep(retryPause)
		select {
		case <-v.stopping:
			waited += retryPause
		default:
		}
		if waited > shutdownPatience {
			v.log.Fatal("the volume is full, so the relay stops without closing the spool; " +
				"nothing that it acknowledged is lost")
		}
	}
	return err
}

// priority says how much of the ballast a write to path may use.
func (v *Volume) priority(path string) priority {
	switch {
	// Opening a database turns its logs into a table, and then deletes them.
	case v.recovering.Load() > 0, v.PathBase(v.PathDir(path)) == CatalogDir:
	case strings.HasSuffix(path, ".sst"):
		return forTable
	case strings.HasSuffix(path, logSuffix):
		return forLog
	}
	return forSurvival
}

// open opens a file or a directory, waiting for space if need be, and wraps it so that its writes wait too.
func (v *Volume) open(path string, open func() (vfs.File, error)) (vfs.File, error) {
	f := &volumeFile{volume: v, path: path}
	err := v.persist(path, func() (err error) {
		f.File, err = open()
		return err
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

// Create implements vfs.FS. It waits for space, as do the writes to the file.
func (v *Volume) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return v.open(name, func() (vfs.File, error) { return v.FS.Create(name, category) })
}

// OpenReadWrite implements vfs.FS. It waits for space, as do the writes to the file.
func (v *Volume) OpenReadWrite(
	name string, category vfs.DiskWriteCategory, options ...vfs.OpenOption,
) (vfs.File, error) {
	return v.open(name, func() (vfs.File, error) { return v.FS.OpenReadWrite(name, category, options...) })
}

// ReuseForWrite implements vfs.FS. It waits for space, as do the writes to the file. As the interface allows, it
// makes a new file if the volume is lean, or if Database.Shed has removed the old one.
func (v *Volume) ReuseForWrite(from, to string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if v.isLeanLog(to) {
		if err := v.Remove(from); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
		return v.Create(to, category)
	}
	f, err := v.open(to, func() (vfs.File, error) { return v.FS.ReuseForWrite(from, to, category) })
	if errors.Is(err, os.ErrNotExist) {
		return v.Create(to, category)
	}
	return f, err
}

// OpenDir implements vfs.FS. A failed sync of the directory ends the process.
func (v *Volume) OpenDir(name string) (vfs.File, error) {
	return v.open(name, func() (vfs.File, error) { return v.FS.OpenDir(name) })
}

// Link implements vfs.FS, and waits for space.
func (v *Volume) Link(from, to string) error {
	return v.persist(v.PathDir(to), func() error { return v.FS.Link(from, to) })
}

// Rename implements vfs.FS, and waits for space.
func (v *Volume) Rename(from, to string) error {
	return v.persist(v.PathDir(to), func() error { return v.FS.Rename(from, to) })
}

// MkdirAll implements vfs.FS, and waits for space.
func (v *Volume) MkdirAll(dir string, mode os.FileMode) error {
	return v.persist(dir, func() error { return v.FS.MkdirAll(dir, mode) })
}

func (v *Volume) Unwrap() vfs.FS { return v.FS }

// volumeFile is a file whose writes wait for space, and whose failed sync ends the process.
type volumeFile struct {
	vfs.File
	volume *Volume
	path   string
}

func (f *volumeFile) Write(p []byte) (n int, err error) {
	unmeasured := f.volume.unmeasured.Add(int64(len(p)))
	if unmeasured >= measureEvery {
		f.volume.unmeasured.Store(0)
		_, _ = f.volume.FreeSpace() // The relay's own calls of FreeSpace report a failure.
	}
	err = f.volume.persist(f.path, func() error {
		written, err := f.File.Write(p[n:])
		n += max(written, 0)
		return err
	})
	return n, err
}

func (f *volumeFile) WriteAt(p []byte, offset int64) (n int, err error) {
	err = f.volume.persist(f.path, func() (err error) {
		n, err = f.File.WriteAt(p, offset)
		return err
	})
	return n, err
}

// Preallocate reserves space for the file. That only saves time, so a lack of space is no error.
func (f *volumeFile) Preallocate(offset, length int64) (err error) {
	switch v := f.volume; {
	case v.isLeanLog(f.path):
	case v.PathBase(v.PathDir(f.path)) == WALDir && strings.HasSuffix(f.path, logSuffix):
		err = f.fillWithZeros(offset + length)
	default:
		err = f.File.Preallocate(offset, length)
	}
	if noSpace(err) {
		return nil
	}
	return err
}

// fillWithZeros extends the file with zeros, as PostgreSQL does a WAL segment. A commit's sync then has no metadata to
// write.
func (f *volumeFile) fillWithZeros(size int64) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if free, err := f.volume.FreeSpace(); err != nil || int64(free) < size-info.Size() {
		return err
	}
	// Larger writes would make larger pages in the kernel's cache, each of which takes longer to sync.
	zeros := make([]byte, 8<<10)
	for at := info.Size(); at < size && err == nil; at += int64(len(zeros)) {
		_, err = f.File.WriteAt(zeros, at)
	}
	return err
}

func (f *volumeFile) Sync() error     { return f.synced(f.File.Sync()) }
func (f *volumeFile) SyncData() error { return f.synced(f.File.SyncData()) }

func (f *volumeFile) SyncTo(length int64) (full bool, err error) {
	full, err = f.File.SyncTo(length)
	return full, f.synced(err)
}

// synced takes the result of a sync, and ends the process if that has failed.
func (f *volumeFile) synced(err error) error {
	if err != nil {
		f.volume.log.Fatal("could not sync a file, so the relay stops without acknowledging what it wrote",
			zap.String("path", f.path), zap.Error(err))
	}
	return err
}

// Cramped reports whether the free space was below the headroom at the last measurement, or a write is waiting for
// space.
func (v *Volume) Cramped() bool { return v.cramped.Load() || v.waiting.Load() > 0 }
