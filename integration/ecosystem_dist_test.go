//go:build ecosystem

package integration

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// shell runs a script as the developer would, and returns its output. Builds take as long as they need.
func shell(t *testing.T, dir, script string, env ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "/bin/sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// makeDist runs make dist, and returns the directory with its output.
func makeDist(t *testing.T, w *harness.World, version, architectures string) string {
	dir := w.Dir()
	shell(t, "..", "make dist", "VERSION="+version, "ARCHS="+architectures, "DIST="+dir)
	return dir
}

// mainJob has a standby and a subscriber follow a publisher through a relay. It returns a function that checks
// that they still do.
func mainJob(w *harness.World, publisher *harness.Server, relay harness.Endpoint) (check func()) {
	standby, subscriber := w.Standby(relay, "standby"), w.Subscriber(relay, "s")
	check = func() {
		publisher.Insert(1000)
		standby.AwaitEqual(publisher)
		subscriber.AwaitEqual(publisher)
		publisher.Await(slotNames, "walrelay,walrelay_f1")
	}
	check()
	return check
}

// runInstalled runs mainJob through an installed walrelay. dataDir are the flags that give it a data directory.
func runInstalled(t *testing.T, w *harness.World, program *harness.Tool, dataDir ...string) {
	publisher, relay := w.Publisher(), w.Vacant()
	args := []string{"run", "--upstream", harness.Conninfo(publisher), "--listen", harness.Address(relay)}
	program.Spawn(append(args, dataDir...)...).AwaitLog("streaming from the upstream")
	mainJob(w, publisher, relay)
	contains(t, program.Run(append([]string{"slot", "list"}, dataDir...)...), "standby")
}

func TestDistGoInstall(t *testing.T) {
	w := newWorld(t)
	clone, bin := w.Path("clone"), w.Dir()
	shell(t, "..", `git clone --quiet . "$CLONE"`, "CLONE="+clone)
	commit := shell(t, clone, "git rev-parse --short=12 HEAD")
	// The version is the commit's only if that has no tag.
	shell(t, clone, "git tag --list | xargs git tag --delete; go install ./cmd/walrelay",
		"GOBIN="+bin, "GOFLAGS=-buildvcs=auto")
	w.Must(os.RemoveAll(clone))

	program := w.Installed(filepath.Join(bin, "walrelay"))
	contains(t, program.Run("version"), commit)
	runInstalled(t, w, program, "--data-dir", w.Path("relay"))
}

func TestDistArchives(t *testing.T) {
	w := newWorld(t)
	w.Need("/usr/bin/lintian", "lintian")
	dist := makeDist(t, w, "v1.2.0-rc.1", "")
	equal(t, "checksums", shell(t, dist, "sha256sum --check SHA256SUMS"), "walrelay_1.2.0-rc.1_linux_amd64.tar.gz: OK\n"+
		"walrelay_1.2.0-rc.1_linux_arm64.tar.gz: OK\nwalrelay_1.2.0~rc.1_amd64.deb: OK\nwalrelay_1.2.0~rc.1_arm64.deb: OK")
	shell(t, makeDist(t, w, "v1.2.0-rc.1", ""), `cmp SHA256SUMS "$FIRST/SHA256SUMS"`, "FIRST="+dist)
	shell(t, dist, "lintian --allow-root --fail-on error *.deb")

	for architecture, machine := range map[string]struct {
		elf  elf.Machine
		qemu string
	}{"amd64": {elf.EM_X86_64, "qemu-x86_64"}, "arm64": {elf.EM_AARCH64, "qemu-aarch64"}} {
		dir := filepath.Join(dist, "walrelay_1.2.0-rc.1_linux_"+architecture)
		shell(t, "..", `tar -C "$DIST" -xf "$DIR.tar.gz"; dpkg-deb --extract "$DIST"/*_$ARCH.deb "$DIR.deb"
			cmp "$DIR/walrelay" "$DIR.deb/usr/bin/walrelay"
			diff -r docs "$DIR/docs"; diff -r docs "$DIR.deb/usr/share/doc/walrelay/docs"
			for name in prometheus grafana; do
				diff -r packaging/$name "$DIR/monitoring/$name"; diff -r packaging/$name "$DIR.deb/usr/share/walrelay/$name"
			done`, "DIST="+dist, "DIR="+dir, "ARCH="+architecture)
		contains(t, shell(t, dir, "grep ==== third-party-licenses.txt"), "Go: LICENSE",
			"pebble/v2: LICENSE", "pgx/v5: LICENSE")

		path := filepath.Join(dir, "walrelay")
		file, err := elf.Open(path)
		w.Must(err)
		equal(t, "machine", file.Machine, machine.elf)
		equal(t, "is static", file.Section(".interp") == nil, true)
		w.Must(file.Close())

		program := w.Installed(path)
		if architecture != runtime.GOARCH {
			program = w.Tool(machine.qemu, "qemu-user", path)
		}
		contains(t, program.Run("version"), "walrelay v1.2.0-rc.1 ")
		runInstalled(t, w, program, "--data-dir", w.Path("relay"))
	}
}

func TestDistVersion(t *testing.T) {
	w := newWorld(t)
	repository := w.Path("repository")
	shell(t, "..", `install -D -t "$DIR/packaging" packaging/version.sh packaging/dist.sh`, "DIR="+repository)
	const commit = "git -c user.name=test -c user.email=test@walrelay.invalid commit --quiet " +
		"--allow-empty --message=change"
	previous := "0~"
	for _, step := range []struct{ script, want string }{
		{"git init --quiet; git add .; " + commit, "v0.0.0+1.gHEAD"},
		{"git tag v1.0.0-rc.1", "v1.0.0-rc.1"},
		{commit, "v1.0.0-rc.1+1.gHEAD"},
		{commit + "; git tag v1.0.0", "v1.0.0"},
		{"touch new", "v1.0.0+0.gHEAD.dirty"},
		{"git add .; " + commit, "v1.0.0+1.gHEAD"},
	} {
		shell(t, repository, step.script)
		version := shell(t, repository, "packaging/version.sh")
		equal(t, step.script, version,
			strings.ReplaceAll(step.want, "HEAD", shell(t, repository, "git rev-parse --short HEAD")))
		debian := strings.ReplaceAll(version[1:], "-", "~")
		shell(t, repository, "dpkg --compare-versions "+previous+" lt "+debian)
		previous = debian
	}
	contains(t, shell(t, repository, "! VERSION=latest packaging/dist.sh"), "write it as v1.2.0")
	contains(t, shell(t, repository, "! ARCHS=386 packaging/dist.sh"), "use amd64 and arm64")
}
