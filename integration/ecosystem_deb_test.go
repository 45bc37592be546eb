//go:build ecosystem

package integration

import (
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// installDeb builds the Debian package at a version, and returns a script that installs it on the machine.
func installDeb(t *testing.T, w *harness.World, m *harness.Machine, version string) string {
	deb := filepath.Join(makeDist(t, w, "v"+version, runtime.GOARCH),
		fmt.Sprintf("walrelay_%s_%s.deb", version, runtime.GOARCH))
	return "dpkg --install " + m.Upload(deb)
}

func service(properties string) string { return "systemctl show walrelay --property " + properties }

// TestDistDeb takes the package through its life, under systemd.
func TestDistDeb(t *testing.T) {
	w := newWorld(t)
	m, publisher, relay := w.Machine(), w.Publisher(), w.Vacant()
	first, second := installDeb(t, w, m, "1.0.0"), installDeb(t, w, m, "1.1.0")
	const settings, status = "/etc/walrelay/walrelay.toml", "walrelay status --json --config /etc/walrelay/walrelay.toml"

	m.Run(first)
	equal(t, "verify", m.Run("systemd-analyze verify /lib/systemd/system/walrelay.service 2>&1"), "")
	m.Run("systemd-analyze security --offline=true --threshold=15 /lib/systemd/system/walrelay.service")
	equal(t, "after the installation", m.Run(service("ActiveState,UnitFileState")),
		"ActiveState=inactive\nUnitFileState=disabled")

	// Without an upstream the service fails, and systemd does not restart it.
	m.Run("if systemctl start walrelay; then false; fi")
	m.Await(service("ActiveState,ExecMainStatus,NRestarts"), "NRestarts=0\nExecMainStatus=2\nActiveState=failed")

	m.Run(fmt.Sprintf(`sed -i -e 's/^#unix/unix/' -e 's/^#conninfo = "host=db1/conninfo = "host=127.0.0.1 port=%d/' `+
		`-e 's/^#listen.*/listen = "%s"/' %s`,
		publisher.Port(), harness.Address(relay), settings))
	m.Run(strings.ReplaceAll(manualBlock(w, "install.md", "systemctl enable"), "PASSWORD", harness.Password))
	contains(t, m.Run(status), "v1.0.0")
	m.Await(status+" | grep -o streaming", "streaming")
	check := mainJob(w, publisher, relay)
	equal(t, "modes", m.Run("stat -c '%U %a' /var/lib/walrelay /run/walrelay /run/walrelay/.s.PGSQL.*"),
		"walrelay 700\nwalrelay 755\nwalrelay 777")
	contains(t, m.Run("cat /proc/$("+service("MainPID --value")+")/status"), "NoNewPrivs:\t1", "Seccomp:\t2",
		"CapBnd:\t0000000000000000")

	pid := m.Run(service("MainPID"))
	m.Run("echo 'host all,replication all samehost scram-sha-256' >/etc/walrelay/hba.conf; " +
		"sed -i 's/^#hba_file/hba_file/' " + settings)
	m.Run("systemctl reload walrelay")
	m.Await("journalctl --unit walrelay | grep -c 'reloaded the settings'", "1")
	equal(t, "after a reload", m.Run(service("MainPID")), pid)
	w.Connect(relay).Close()

	// Go treats SIGQUIT as it does a panic.
	for i, signal := range []string{"QUIT", "KILL"} {
		m.Run("systemctl kill walrelay --signal " + signal)
		m.Await(service("ActiveState,NRestarts"), fmt.Sprintf("NRestarts=%d\nActiveState=active", i+1))
		check()
	}

	edited := m.Run("cat " + settings)
	m.Run(second)
	contains(t, m.Run(status), "v1.1.0")
	equal(t, "settings after an upgrade", m.Run("cat "+settings), edited)
	check()

	const data = "find /var/lib/walrelay -type f -user walrelay -exec sha256sum {} + | sort"
	contains(t, m.Run("dpkg --remove walrelay"), "keeping /var/lib/walrelay")
	equal(t, "after the removal", m.Run(service("ActiveState")), "ActiveState=inactive")
	kept := m.Run(data)
	contains(t, kept, "MANIFEST")
	m.Run("dpkg --purge walrelay; test ! -e " + settings +
		"; test ! -L /etc/systemd/system/multi-user.target.wants/walrelay.service")
	equal(t, "data after a purge", m.Run(data), kept)

	m.Run(second + "; cp " + m.Upload(w.File("walrelay.toml", edited)) + " " + settings + "; systemctl start walrelay")
	check()
}

func TestDistCompletions(t *testing.T) {
	w := newWorld(t)
	w.Need("/usr/share/bash-completion/bash_completion", "bash-completion")
	w.Need("/usr/bin/zsh", "zsh")
	w.Need("/usr/bin/fish", "fish")
	m := w.Machine()
	m.Run(installDeb(t, w, m, "1.0.0"))

	contains(t, m.Run(`bash -c '. /usr/share/bash-completion/bash_completion; _completion_loader walrelay
		COMP_LINE="walrelay slot rel" COMP_POINT=17 COMP_WORDS=(walrelay slot rel) COMP_CWORD=2; `+
		`__start_walrelay; echo "${COMPREPLY[@]}"'`), "release")
	contains(t, m.Run(`fish -c 'complete --do-complete "walrelay slot rel"'`), "release")
	contains(t,
		m.Run(`zsh -c 'autoload compinit; compinit -D; autoload +X $_comps[walrelay]; functions $_comps[walrelay]'`),
		"__complete")
}
