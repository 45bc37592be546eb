package bucket

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/walrelay/walrelay/spool/archive"
)

const (
	// lockName is the file whose lock orders conditional writes.
	lockName = "LOCK"
	// A file has tempPrefix while it is being written. After tempAge it is known to be left over from a crash.
	tempPrefix = ".writing-"
	tempAge    = time.Hour
)

// directory is the path of a directory with a file for each object. The directory is never created, since it may be
// a mount that is missing. The files can be read by the group, if the umask allows.
type directory string

// within runs an operation until ctx ends. A network file system can block for as long as its server is down.
func within[T []byte | struct{}](ctx context.Context, operation func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = operation()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

func do(ctx context.Context, operation func() error) error {
	_, err := within(ctx, func() (struct{}, error) { return struct{}{}, operation() })
	// To the spool, a file that does not exist or cannot be read is damage. Here it only says that the store fails.
	if _, is := errors.AsType[syscall.Errno](err); is {
		return errors.New(err.Error())
	}
	return err
}

// checkMounted fails unless the directory is the one that an object belongs in. For an object in a folder, it must have
// the manifest. Otherwise it may be the empty mount point, where a write is lost once the archive is mounted over it.
func (d directory) checkMounted(name string) error {
	sign := string(d)
	if strings.Contains(name, "/") {
		sign = d.path(archive.ManifestName)
	}
	if _, err := os.Stat(sign); err != nil {
		return errors.New(err.Error()) // This is no damage to the object.
	}
	return nil
}

func (d directory) path(name string) string {
	return filepath.Join(string(d), filepath.FromSlash(name))
}

func versionOf(content []byte) archive.Version {
	return archive.Version(fmt.Sprintf("%x", sha256.Sum256(content)))
}

func (d directory) Get(ctx context.Context, name string) (content []byte, version archive.Version, err error) {
	content, err = within(ctx, func() ([]byte, error) { return d.read(name) })
	if err == nil && !strings.Contains(name, "/") { // Only those are ever swapped.
		version = versionOf(content)
	}
	return content, version, err
}

func (d directory) read(name string) ([]byte, error) {
	file, err := os.Open(d.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		err = archive.ErrNotFound
	}
	if err != nil {
		return nil, cmp.Or(d.checkMounted(name), err)
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return readAll(file, info.Size())
}

func (d directory) Put(ctx context.Context, name string, content []byte) error {
	return do(ctx, func() error {
		if err := d.checkMounted(name); err != nil {
			return err
		}
		if err := d.write(name, content); err != nil {
			return err
		}
		return d.checkMounted(name)
	})
}

func (d directory) write(name string, content []byte) error {
	folder := filepath.Dir(d.path(name))
	if folder != string(d) && os.Mkdir(folder, 0o750) == nil {
		if err := syncFolder(string(d)); err != nil {
			return err
		}
	}
	temp, err := os.OpenFile(filepath.Join(folder, tempPrefix+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = temp.Write(content)
	err = errors.Join(err, temp.Sync(), temp.Close())
	if err == nil {
		err = os.Rename(temp.Name(), d.path(name))
	}
	if err != nil {
		return errors.Join(err, os.Remove(temp.Name()))
	}
	return syncFolder(folder)
}

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func (d directory) Swap(
	ctx context.Context, name string, content []byte, old archive.Version,
) (archive.Version, error) {
	return versionOf(content), do(ctx, func() error {
		lock, err := os.OpenFile(d.path(lockName), os.O_RDWR|os.O_CREATE, 0o640)
		if err != nil {
			return err
		}
		defer func() { _ = lock.Close() }()
		if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
			return fmt.Errorf("lock %s: %w", lock.Name(), err)
		}
		var found archive.Version
		switch present, err := d.read(name); {
		case err == nil:
			found = versionOf(present)
		case !errors.Is(err, archive.ErrNotFound):
			return err
		}
		if found != old {
			return archive.ErrChanged
		}
		return d.write(name, content)
	})
}

func (d directory) Delete(ctx context.Context, name string) error {
	return do(ctx, func() error {
		if err := os.Remove(d.path(name)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return d.checkMounted(name)
	})
}

// List also removes the files that a crash has left half written.
func (d directory) List(ctx context.Context, visit func(name string) error) error {
	return do(ctx, func() error {
		return fs.WalkDir(os.DirFS(string(d)), ".", func(name string, entry fs.DirEntry, err error) error {
			switch {
			case errors.Is(err, fs.ErrPermission): // It is not ours, as lost+found is not.
				return fs.SkipDir
			case err != nil || entry.IsDir():
				return errors.Join(err, context.Cause(ctx))
			case !strings.HasPrefix(entry.Name(), tempPrefix):
				return visit(name)
			}
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > tempAge {
				return os.Remove(d.path(name))
			}
			return nil
		})
	})
}
