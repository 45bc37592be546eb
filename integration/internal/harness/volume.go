package harness

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Volume is a small file system of a scenario's own.
type Volume struct {
	w *World
	// Dir is the path at which this process sees the volume's root.
	Dir string
	// holder is the process that keeps a disk mounted. It mounts the disk again for each line written to remount.
	// Both are nil for a tmpfs.
	holder  *Process
	remount io.Writer
}

// Volume mounts a tmpfs in a namespace that ends with the scenario. That takes no privilege.
func (w *World) Volume(megabytes int) *Volume {
	w.t.Helper()
	mountPoint := w.Path("volume")
	w.Must(os.Mkdir(mountPoint, 0o700))
	// The holder's working directory leads into its namespace.
	script := fmt.Sprintf(`mount -t tmpfs -o size=%dm none "$0" && cd "$0" && echo mounted && exec sleep infinity`,
		megabytes)
	args := []string{"--mount", "sh", "-c", script, mountPoint}
	if os.Getuid() != 0 {
		args = append([]string{"--map-root-user"}, args...)
	}
	holder := w.spawn(command("unshare", args...), mountPoint+".log", syscall.SIGKILL)
	holder.AwaitLog("mounted")
	return &Volume{w: w, Dir: fmt.Sprintf("/proc/%d/cwd", holder.PID())}
}

// Disk mounts ext4 on a loop device, in a namespace that ends with the scenario. It needs root.
func (w *World) Disk(megabytes int) *Volume {
	w.t.Helper()
	w.needRoot()
	mountPoint := w.Path("disk")
	w.Must(os.Mkdir(mountPoint, 0o700))
	const script = `"$2" -q -m 0 "$0.img" "$1" && while mount -o loop,noinit_itable "$0.img" "$0" && echo mounted && ` +
		`read -r _; do umount "$0" || exit; done`
	mkfs := w.Need("/sbin/mkfs.ext4", "e2fsprogs")
	cmd := command("unshare", "--mount", "sh", "-c", script, mountPoint, fmt.Sprint(megabytes, "M"), mkfs)
	remount, err := cmd.StdinPipe()
	w.Must(err)
	v := &Volume{w: w, holder: w.spawn(cmd, mountPoint+".log", syscall.SIGKILL), remount: remount}
	v.Dir = fmt.Sprintf("/proc/%d/root%s", v.holder.PID(), mountPoint)
	v.awaitMounts(1)
	return v
}

func (v *Volume) mounts() int { return strings.Count(v.holder.Log(), "mounted\n") }

func (v *Volume) awaitMounts(n int) {
	v.w.t.Helper()
	v.w.Until("a disk is mounted", func() bool {
		if !v.holder.Running() {
			v.w.t.Fatalf("could not mount ext4 on a loop device: %s", lastLines(v.holder.Log(), 3))
		}
		return v.mounts() >= n
	})
}

// CutPower has a volume from Disk lose all writes that were not synced. No process may be using the volume.
func (v *Volume) CutPower() {
	v.w.t.Helper()
	const shutDown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
	root, err := os.Open(v.Dir)
	v.w.Must(err)
	v.w.Must(errors.Join(unix.IoctlSetPointerInt(int(root.Fd()), shutDown, withoutFlush), root.Close()))
	before := v.mounts()
	_, err = fmt.Fprintln(v.remount)
	v.w.Must(err)
	v.awaitMounts(before + 1)
}

func (v *Volume) filler() string { return filepath.Join(v.Dir, "filler") }

// Fill writes a file that takes all of the volume's free space.
func (v *Volume) Fill() {
	v.w.t.Helper()
	f, err := os.OpenFile(v.filler(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	var free unix.Statfs_t
	if err == nil && v.holder != nil && unix.Statfs(v.Dir, &free) == nil {
		_ = unix.Fallocate(int(f.Fd()), 0, 0, int64(free.Bavail)*free.Bsize) // This only saves the time of writing.
	}
	for block := make([]byte, 1<<20); err == nil; {
		_, err = f.Write(block)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		v.w.Must(err)
	}
	v.w.Must(f.Close())
}

// Free gives back what Fill took.
func (v *Volume) Free() { v.w.Must(os.Remove(v.filler())) }
