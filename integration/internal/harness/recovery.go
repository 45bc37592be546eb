package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// StartUnprivileged starts the relay as the servers' user, so that their restore_command can reach it.
func (r *Relay) StartUnprivileged() {
	r.w.t.Helper()
	r.w.Must(os.Chmod(r.w.relayProgram(), 0o755))
	args := append([]string{"run", "--data-dir", r.Dir, "--listen", Address(r), "--upstream", r.Conninfo}, r.Flags...)
	r.Process = r.w.spawn(unprivileged(r.w.relayProgram(), args...), r.Dir+".log", syscall.SIGTERM)
	r.w.Eventually(func() error {
		_, err := r.TryStatus()
		return err
	})
}

// Program returns the path of the walrelay program under test.
func (w *World) Program() string { return w.relayProgram() }

// Script writes a shell script that the servers' user can run, and returns its path.
func (w *World) Script(content string) string {
	path := w.File("script", content)
	w.Must(os.Chmod(path, 0o755))
	return path
}

// Backup takes a base backup of source without WAL, and returns its directory.
func (w *World) Backup(source Endpoint) (dir string) {
	w.t.Helper()
	dir = w.Path("backup")
	if w.lacks("pg_basebackup") {
		w.backUp(source, dir, false)
		return dir
	}
	w.Run("pg_basebackup", "--dbname", Conninfo(source), "--pgdata", dir, "--checkpoint", "fast",
		"--no-sync", "--wal-method", "none")
	return dir
}

// Restore copies a backup, and returns a server on the copy that is not started yet. signal names the file
// that selects the kind of recovery: recovery.signal or standby.signal.
func (w *World) Restore(backup, signal string, settings ...string) *Server {
	w.t.Helper()
	s := &Server{w: w, Endpoint: w.Vacant(), Dir: w.Path("restored")}
	w.CopyDir(backup, s.Dir)
	s.WriteFile(signal, nil)
	s.Configure(settings...)
	return s
}

// FailToStart runs a server that must exit with an error, and returns its log.
func (s *Server) FailToStart() string {
	s.w.t.Helper()
	p := s.w.Spawn("postgres", "-D", s.Dir, "-p", fmt.Sprint(s.Port()))
	if p.Wait() == 0 {
		s.w.t.Fatalf("%s ended in good order", filepath.Base(s.Dir))
	}
	return p.Log()
}

// Upgrade runs pg_upgrade from a stopped primary to the world's version, and starts the new server on the same port.
func (w *World) Upgrade(old *Server, settings ...string) *Server {
	w.t.Helper()
	s := &Server{w: w, Endpoint: old.Endpoint, Dir: w.Path("upgraded")}
	args := []string{"--no-sync", "--username", Superuser, "--encoding", "UTF8", "--wal-segsize", "1", s.Dir}
	if w.Version >= 18 && old.w.Version < 18 {
		args = append(args, "--no-data-checksums")
	}
	w.Run("initdb", args...)
	w.appendTo(filepath.Join(s.Dir, "postgresql.conf"), baseSettings+strings.Join(settings, "\n"))
	cmd := unprivileged(w.program("pg_upgrade"), "--username", Superuser,
		"--old-bindir", old.w.binDir, "--old-datadir", old.Dir, "--new-bindir", w.binDir, "--new-datadir", s.Dir)
	cmd.Dir = w.Dir() // pg_upgrade puts its sockets in the working directory.
	old.WriteFile("pg_hba.conf", []byte(baseRules+"local all all trust\n"))
	if status := w.spawn(cmd, w.Path("pg_upgrade.log"), syscall.SIGKILL).Wait(); status != 0 {
		w.t.Fatalf("pg_upgrade exited with status %d", status)
	}
	s.WriteFile("pg_hba.conf", []byte(baseRules))
	s.Start()
	return s
}
