package harness

import (
	"bytes"
	_ "embed" // For machine.sh.
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

//go:embed machine.sh
var machineScript string

// Machine is a throw-away view of the host with systemd running, for installing a package. It shares the
// host's network, and has its own mounts and processes. Whatever it writes is in memory and ends with the
// scenario.
type Machine struct {
	w    *World
	init *Process
}

// Machine boots a new Machine and waits until its journal runs. It needs root.
func (w *World) Machine() *Machine {
	w.t.Helper()
	w.needRoot()
	w.Need("/lib/systemd/systemd", "systemd")
	cgroup, err := os.Open(w.cgroup())
	w.Must(err)
	defer func() { _ = cgroup.Close() }()
	cmd := command("/bin/sh", "-c", machineScript, "machine.sh", w.Dir())
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWCGROUP
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(cgroup.Fd())
	m := &Machine{w: w, init: w.spawn(cmd, w.Path("machine.log"), syscall.SIGKILL)}
	// Until machine.sh prints this line, the machine's root directory is still the host's.
	w.Until("the machine's own root", func() bool {
		if !m.init.Running() {
			w.t.Fatalf("the machine did not boot")
		}
		return strings.Contains(m.init.Log(), "the machine boots")
	})
	m.Await("systemctl is-active systemd-journald", "active")
	w.t.Cleanup(func() {
		if w.t.Failed() {
			w.t.Logf("--- the journal\n%s", m.Try("journalctl --lines 60").Stdout)
		}
	})
	return m
}

func (w *World) needRoot() {
	w.t.Helper()
	if os.Getuid() != 0 {
		w.t.Fatalf("this scenario needs root")
	}
}

// cgroup makes a control group below this process's, for systemd to manage, and removes it at the end.
func (w *World) cgroup() string {
	w.t.Helper()
	find := func(file, pattern string) string {
		content, err := os.ReadFile(file)
		w.Must(err)
		match := regexp.MustCompile(pattern).FindSubmatch(content)
		if match == nil {
			w.t.Fatalf("this scenario needs version 2 of control groups, which %s does not show", file)
		}
		return string(match[1])
	}
	parent := find("/proc/self/mounts", ` (\S+) cgroup2 `) + find("/proc/self/cgroup", `(?m)^0::(.*)`)
	dir, err := os.MkdirTemp(parent, "walrelay-test-")
	w.Must(err)
	w.t.Cleanup(func() {
		w.Eventually(func() error {
			var groups []string
			err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					groups = append(groups, path)
				}
				return err
			})
			for _, group := range slices.Backward(groups) {
				err = os.Remove(group)
			}
			return err
		})
	})
	return dir
}

// Try runs a shell script as the machine's root. It stops at the first command that fails.
func (m *Machine) Try(script string) Result {
	m.w.t.Helper()
	return m.feed(script, nil)
}

// feed is like Try, and gives the script input as its standard input.
func (m *Machine) feed(script string, input []byte) Result {
	m.w.t.Helper()
	var stdout strings.Builder
	cmd := command("nsenter", "--target", fmt.Sprint(m.init.PID()), "--mount", "--pid", "--uts", "--ipc", "--root",
		"--wd", "/bin/sh", "-ec", script)
	cmd.Env, cmd.Stdin, cmd.Stdout = []string{"PATH=" + toolPath, "HOME=/tmp"}, bytes.NewReader(input), &stdout
	p := m.w.spawn(cmd, m.w.Path("script"), syscall.SIGKILL)
	status := p.Wait()
	return Result{Status: status, Stdout: strings.TrimSpace(stdout.String()), Stderr: p.Log()}
}

// Run is Try for a script that must succeed. It returns the output.
func (m *Machine) Run(script string) string {
	m.w.t.Helper()
	return m.succeeded(script, m.Try(script))
}

func (m *Machine) succeeded(script string, result Result) string {
	m.w.t.Helper()
	if result.Status != 0 {
		m.w.t.Fatalf("%s: %+v", script, result)
	}
	return result.Stdout
}

// Await repeats a script until its output equals want.
func (m *Machine) Await(script, want string) {
	m.w.t.Helper()
	m.w.Eventually(func() error {
		if result := m.Try(script); result.Stdout != want {
			return fmt.Errorf("%s: got %+v, want %q", script, result, want)
		}
		return nil
	})
}

// Upload copies a file to the machine, and returns its path there.
func (m *Machine) Upload(path string) string {
	m.w.t.Helper()
	content, err := os.ReadFile(path)
	m.w.Must(err)
	there := "/tmp/" + filepath.Base(path)
	script := fmt.Sprintf("cat >'%s'", there)
	m.succeeded(script, m.feed(script, content))
	return there
}
