package harness

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// toolPath leaves out the developer's own directories, which the servers' user may not be able to read.
const toolPath = "/usr/sbin:/usr/bin:/sbin:/bin"

// Tool is an installed program, usually another project's. It runs as the servers' user, and finds the site's
// PostgreSQL first.
type Tool struct {
	w    *World
	path string
	args []string
	// root and id are the root directory and the user of a program from Contained. Otherwise they are zero.
	root string
	id   uint32
	// Env applies from the next start.
	Env []string
}

// Need fails the scenario unless a file of a Debian package exists. It returns the path.
func (w *World) Need(path, debianPackage string) string {
	w.t.Helper()
	if _, err := os.Stat(path); err != nil {
		w.t.Fatalf("%s is missing: install the package %s, or run make ecosystem-packages", path, debianPackage)
	}
	return path
}

// Tool returns a program of a Debian package, with the arguments that each run begins with.
func (w *World) Tool(program, debianPackage string, args ...string) *Tool {
	w.t.Helper()
	return &Tool{w: w, path: w.Need(filepath.Join("/usr/bin", program), debianPackage), args: args}
}

// Spawn starts the program. At the scenario's end it gets SIGTERM, so that it can end its own children.
func (t *Tool) Spawn(args ...string) *Process {
	t.w.t.Helper()
	return t.w.spawn(t.command(args), t.w.Path(filepath.Base(t.path)+".log"), syscall.SIGTERM)
}

func (t *Tool) command(args []string) *exec.Cmd {
	cmd := unprivileged(t.path, slices.Concat(t.args, args)...)
	cmd.Env = slices.Concat(cmd.Env, []string{"PATH=" + t.w.binDir + ":" + toolPath, "LC_ALL=C.UTF-8"}, t.Env)
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	if t.root != "" {
		cmd.Env, cmd.SysProcAttr.Chroot, cmd.SysProcAttr.Credential = t.Env, t.root, &syscall.Credential{Uid: t.id, Gid: t.id}
	}
	return cmd
}

// Run runs the program, which must succeed, and returns its output.
func (t *Tool) Run(args ...string) string {
	t.w.t.Helper()
	p := t.Spawn(args...)
	if status := p.Wait(); status != 0 {
		t.w.t.Fatalf("%s %q exited with status %d", filepath.Base(t.path), args, status)
	}
	return p.Log()
}

// Await runs the program until it succeeds, and returns that run's output.
func (t *Tool) Await(args ...string) (output string) {
	t.w.t.Helper()
	var last *Process
	t.w.Until("success of "+filepath.Base(t.path), func() bool {
		if last != nil {
			t.w.Must(os.Remove(last.logPath))
		}
		last = t.Spawn(args...)
		return last.Wait() == 0
	})
	return last.Log()
}

// ToolFile writes a new file that only the user of tools can read, and returns its path.
func (w *World) ToolFile(name, content string) string {
	path := w.File(name, content)
	w.Must(giveAway(path))
	return path
}

// Managed reserves a port and a directory for a server that a tool starts and stops. The harness has no
// process for that server, so only its SQL methods work.
func (w *World) Managed() *Server { return &Server{w: w, Endpoint: w.Vacant(), Dir: w.Path("managed")} }

// ToolUser returns the name of the user that tools run as.
func (w *World) ToolUser() string {
	return strings.TrimSpace(w.Tool("id", "coreutils").Run("--user", "--name"))
}

// Installed returns a Tool for a program that the scenario itself has put at path.
func (w *World) Installed(path string) *Tool { return &Tool{w: w, path: path} }

// Contained returns a Tool that sees only the files under root and its own Env, and runs with id as its user
// and group. The scenario must run as the user root.
func (w *World) Contained(root string, id uint32, path string) *Tool {
	w.t.Helper()
	w.needRoot()
	return &Tool{w: w, path: path, root: root, id: id}
}
