package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// nobody is the user and group that run PostgreSQL when this process is root's, since PostgreSQL refuses root.
const nobody = 65534

// command prepares a program that ends with this process and sees none of its
// settings for PostgreSQL, the relay or an object store.
func command(path string, args ...string) *exec.Cmd {
	cmd := exec.Command(path, args...)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "PG") || strings.HasPrefix(v, "AWS_") ||
			strings.HasPrefix(v, "WALRELAY_") && !strings.HasPrefix(v, profileVariable)
	})
	cmd.Env = append(cmd.Env, "PGDATABASE=postgres", "LC_ALL=C", "HOME=/nonexistent", "GORACE=atexit_sleep_ms=0")
	cmd.Env = append(cmd.Env, storeEnv...)
	return cmd
}

// unprivileged is like command, but the program runs as the servers' user: nobody under root, else this process's.
func unprivileged(path string, args ...string) *exec.Cmd {
	cmd := command(path, args...)
	if os.Getuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

// giveAway makes the servers' user the owner of a file.
func giveAway(path string) error {
	if os.Getuid() != 0 {
		return nil
	}
	return os.Chown(path, nobody, nobody)
}

func makeDir(parent, prefix string) (string, error) {
	dir, err := os.MkdirTemp(parent, prefix)
	if err != nil {
		return "", err
	}
	return dir, giveAway(dir)
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}

// Process is a running program whose output goes to a log.
type Process struct {
	w       *World
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
}

// Spawn starts one of PostgreSQL's programs.
func (w *World) Spawn(program string, args ...string) *Process {
	w.t.Helper()
	return w.spawn(unprivileged(w.program(program), args...), w.Path(program+".log"), syscall.SIGKILL)
}

// Run runs one of PostgreSQL's programs, which must succeed, and returns its output.
func (w *World) Run(program string, args ...string) string {
	w.t.Helper()
	p := w.Spawn(program, args...)
	if status := p.Wait(); status != 0 {
		w.t.Fatalf("%s exited with status %d", program, status)
	}
	return p.Log()
}

// spawn starts cmd with its output appended to logPath. When the scenario is over, the process gets the signal last.
func (w *World) spawn(cmd *exec.Cmd, logPath string, last syscall.Signal) *Process {
	w.t.Helper()
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	w.Must(err)
	cmd.Stderr = log
	if cmd.Stdout == nil {
		cmd.Stdout = log
	}
	w.Must(errors.Join(cmd.Start(), log.Close()))
	p := &Process{w: w, cmd: cmd, logPath: logPath, done: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Wait reports the status.
		close(p.done)
	}()
	w.t.Cleanup(func() {
		defer p.Signal(syscall.SIGKILL)
		p.Signal(last)
		p.Wait()
	})
	return p
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal to the process. It does nothing if the process has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Running reports whether the process has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Wait waits for the process to end, and returns its exit status, or -1 if a signal killed it.
func (p *Process) Wait() int {
	p.w.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.w.t.Fatalf("gave up waiting for the end of %s", filepath.Base(p.logPath))
	}
	return p.cmd.ProcessState.ExitCode()
}

// Log returns the process's output so far, after that of earlier runs of the same server or relay.
func (p *Process) Log() string {
	content, err := os.ReadFile(p.logPath)
	p.w.Must(err)
	return string(content)
}

// AwaitLog waits until the log contains text.
func (p *Process) AwaitLog(text string) {
	p.w.t.Helper()
	p.w.Until(fmt.Sprintf("%q in %s", text, filepath.Base(p.logPath)), func() bool {
		return strings.Contains(p.Log(), text)
	})
}

// PeakMemory returns the most bytes that the running process has had resident.
func (p *Process) PeakMemory() uint64 { return p.w.PeakMemory(p.PID()) }

// PeakMemory returns the most bytes that any running process, such as a server's child, has had resident.
func (w *World) PeakMemory(pid int) (bytes uint64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	w.Must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &bytes)
	w.Must(err)
	return bytes << 10
}

// CopyDir copies a directory with its owners and modes.
func (w *World) CopyDir(from, to string) {
	w.t.Helper()
	if out, err := exec.Command("cp", "-a", from, to).CombinedOutput(); err != nil {
		w.t.Fatalf("copy %s: %v: %s", from, err, out)
	}
}
