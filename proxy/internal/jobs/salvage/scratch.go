package salvage

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// markerName is a symbolic link in the data directory that points to the scratch directory. With it, the next start
	// can remove what a crash left.
	markerName    = "scratch"
	scratchPrefix = "walrelay-salvage-"
	// minFree is the number of bytes that a salvage leaves free on the scratch volume.
	minFree = 64 << 20
	nobody  = 65534
)

// scratch is a private copy of a backup.
type scratch struct {
	dir string
	// owner is the user that runs the scratch server if the relay is root, since PostgreSQL refuses to run as root.
	// Otherwise it is nil.
	owner *syscall.Credential
}

// checkSpace fails unless a directory's volume has needed bytes free, beyond minFree.
func checkSpace(dir string, needed uint64) error {
	var volume syscall.Statfs_t
	if err := syscall.Statfs(dir, &volume); err != nil {
		return fmt.Errorf("the scratch directory %q: %w", dir, err)
	}
	if free := volume.Bavail * uint64(volume.Bsize); free < needed+minFree {
		return protocol.Errorf(protocol.DiskFull, "the scratch server needs %d MB in %q, which has %d MB",
			(needed+minFree)>>20, dir, free>>20).
			WithHint("Name another place with --scratch-dir.")
	}
	return nil
}

// newScratch creates an empty scratch directory under parent, and records it in dataDir for RemoveScratch.
func newScratch(dataDir, parent string, b backup) (s scratch, err error) {
	if os.Geteuid() == 0 {
		s.owner = &syscall.Credential{Uid: nobody, Gid: nobody}
		if info, err := os.Stat(b.dir); err == nil {
			if stat, _ := info.Sys().(*syscall.Stat_t); stat.Uid != 0 {
				s.owner.Uid, s.owner.Gid = stat.Uid, stat.Gid
			}
		}
	}
	s.dir = filepath.Join(parent, scratchPrefix+rand.Text()[:10])
	if err := os.Symlink(s.dir, filepath.Join(dataDir, markerName)); err != nil {
		return s, err
	}
	return s, s.mkdir("")
}

// RemoveScratch removes the scratch directory of a data directory's last salvage, if that is still there.
func RemoveScratch(dataDir string) error {
	marker := filepath.Join(dataDir, markerName)
	dir, err := os.Readlink(marker)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil && strings.HasPrefix(filepath.Base(dir), scratchPrefix) {
		err = os.RemoveAll(dir)
	}
	if err != nil {
		return err
	}
	return os.Remove(marker)
}

func (s scratch) path(name string) string { return filepath.Join(s.dir, name) }

func (s scratch) own(name string) error {
	if s.owner == nil {
		return nil
	}
	return os.Lchown(s.path(name), int(s.owner.Uid), int(s.owner.Gid))
}

func (s scratch) mkdir(name string) error {
	if err := os.Mkdir(s.path(name), 0o700); err != nil {
		return err
	}
	return s.own(name)
}

func (s scratch) create(name string) (*os.File, error) {
	f, err := os.OpenFile(s.path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := s.own(name); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (s scratch) write(name string, content io.Reader) error {
	f, err := s.create(name)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}

// fill copies a backup into the scratch directory. It calls progress with the number of bytes copied so far.
func (s scratch) fill(ctx context.Context, b backup, progress func(uint64)) error {
	var copied uint64
	err := b.walk(ctx, "", func(name string, info fs.FileInfo) error {
		if info.IsDir() {
			return s.mkdir(name)
		}
		original, err := os.Open(filepath.Join(b.dir, name))
		if err != nil {
			return err
		}
		copied += uint64(info.Size())
		defer progress(copied)
		return errors.Join(s.write(name, original), original.Close())
	})
	if err != nil {
		return fmt.Errorf("copy the backup: %w", err)
	}
	if err := s.mkdir("pg_wal"); err != nil {
		return err
	}
	return s.mkdir("pg_replslot")
}
