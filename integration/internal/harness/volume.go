package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// Volume is a small file system of a scenario's own.
type Volume struct {
	w *World
	// Dir is its root.
	Dir string
}

// Volume mounts a tmpfs in a namespace that ends with the scenario. That takes no privilege.
func (w *World) Volume(megabytes int) *Volume {
	w.t.Helper()
	mountPoint := w.Path("volume")
	w.Must(os.Mkdir(mountPoint, 0o700))
	// The holder's working directory leads into its namespace.
	script := fmt.Sprintf(`mount -t tmpfs -o size=%dm none "$0" && cd "$0" && echo mounted && exec sleep infinity`, megabytes)
	args := []string{"--mount", "sh", "-c", script, mountPoint}
	if os.Getuid() != 0 {
		args = append([]string{"--map-root-user"}, args...)
	}
	holder := w.spawn(command("unshare", args...), mountPoint+".log", syscall.SIGKILL)
	holder.AwaitLog("mounted")
	return &Volume{w: w, Dir: fmt.Sprintf("/proc/%d/cwd", holder.PID())}
}

func (v *Volume) filler() string { return filepath.Join(v.Dir, "filler") }

// Fill takes every byte that is free.
func (v *Volume) Fill() {
	v.w.t.Helper()
	f, err := os.OpenFile(v.filler(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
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
