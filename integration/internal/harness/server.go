package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// baseSettings make a server small and quick. It keeps only the WAL that a slot holds, and writes hardly any
// WAL in the background.
const baseSettings = `
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
shared_buffers = 16MB
max_connections = 40
max_wal_senders = 20
max_replication_slots = 20
autovacuum = off
wal_recycle = off
wal_init_zero = off
max_wal_size = 4GB
max_worker_processes = 24
max_logical_replication_workers = 20
wal_retrieve_retry_interval = 100ms
wal_receiver_status_interval = 1s
log_checkpoints = off
log_replication_commands = on
log_line_prefix = '%m %a: '
`

const baseRules = `
host all         ` + Superuser + ` 127.0.0.1/32 trust
host all         all 127.0.0.1/32 scram-sha-256
host replication all 127.0.0.1/32 scram-sha-256
`

// Server is a PostgreSQL server.
type Server struct {
	// Process is the latest run.
	*Process
	Endpoint
	w   *World
	Dir string
	// database is the database that SQL runs in. Empty means postgres.
	database string
}

// Primary starts a server with 1 MB segments. A setting is a line of postgresql.conf.
func (w *World) Primary(settings ...string) *Server {
	w.t.Helper()
	return w.PrimaryWithSegments(1, settings...)
}

// PrimaryWithSegments starts a server with WAL segments of the given size. Servers of one version and segment
// size are copies of one template, so they have the same system identifier.
func (w *World) PrimaryWithSegments(megabytes int, settings ...string) *Server {
	w.t.Helper()
	dir := w.Path("primary")
	w.CopyDir(w.template(megabytes), dir)
	return w.ServerIn(dir, settings...)
}

// template returns the data directory that new primaries are copied from, and makes it on first use.
func (w *World) template(megabytes int) string {
	w.t.Helper()
	w.templateMu.Lock()
	defer w.templateMu.Unlock()
	template := filepath.Join(w.Site.dir, fmt.Sprintf("template-%d-%d", w.Version, megabytes))
	if _, err := os.Stat(template); err == nil {
		return template
	}
	dir := w.Path("template")
	w.Run("initdb", "--no-sync", "--username", Superuser, "--encoding", "UTF8",
		"--wal-segsize", fmt.Sprint(megabytes), dir)
	w.appendTo(filepath.Join(dir, "postgresql.conf"), baseSettings)
	w.Must(os.WriteFile(filepath.Join(dir, "pg_hba.conf"), []byte(baseRules), 0o600))
	s := w.ServerIn(dir)
	s.Exec(fmt.Sprintf("CREATE ROLE %s LOGIN REPLICATION PASSWORD '%s'; CREATE TABLE t (id serial PRIMARY KEY, v text)",
		Role, Password))
	s.Exec("GRANT pg_read_all_data TO " + Role)
	s.Stop()
	w.Must(os.Rename(dir, template))
	return template
}

// Standby takes a base backup from source, starts it, and waits until it streams from there. Unless slot is
// empty, the standby creates that slot and uses the slot's name as its application_name.
func (w *World) Standby(source Endpoint, slot string, settings ...string) *Server {
	w.t.Helper()
	dir := w.Path("standby")
	args := []string{
		"--dbname", Conninfo(source), "--pgdata", dir, "--checkpoint", "fast", "--no-sync", "--write-recovery-conf",
	}
	if slot != "" {
		args = append(args, "--create-slot", "--slot", slot)
	}
	if w.lacks("pg_basebackup") {
		w.backUpStandby(source, dir, slot)
	} else {
		w.Run("pg_basebackup", args...)
	}
	s := w.ServerIn(dir, append([]string{fmt.Sprintf("cluster_name = '%s'", slot)}, settings...)...)
	s.AwaitLog("started streaming WAL")
	return s
}

// ServerIn starts a server on an existing data directory.
func (w *World) ServerIn(dir string, settings ...string) *Server {
	w.t.Helper()
	s := &Server{w: w, Endpoint: w.Vacant(), Dir: dir}
	s.Configure(settings...)
	s.Start()
	return s
}

func (w *World) appendTo(path, text string) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	w.Must(err)
	_, err = f.WriteString(text + "\n")
	w.Must(errors.Join(err, f.Close()))
}

// Configure appends settings to postgresql.auto.conf. It signals a running server, but does not wait for the reload.
func (s *Server) Configure(settings ...string) {
	s.w.appendTo(filepath.Join(s.Dir, "postgresql.auto.conf"), strings.Join(settings, "\n"))
	if s.Process != nil {
		s.Signal(syscall.SIGHUP)
	}
}

// WriteFile replaces a file in the data directory.
func (s *Server) WriteFile(name string, content []byte) {
	path := filepath.Join(s.Dir, name)
	s.w.Must(errors.Join(os.WriteFile(path, content, 0o600), giveAway(path)))
}

// Start starts the server and waits until it takes queries.
func (s *Server) Start() {
	s.w.t.Helper()
	cmd := unprivileged(filepath.Join(s.w.binDir, "postgres"), "-D", s.Dir, "-p", fmt.Sprint(s.Port()))
	cmd.SysProcAttr.Pdeathsig = syscall.SIGQUIT
	s.Process = s.w.spawn(cmd, s.Dir+".log", syscall.SIGQUIT)
	s.w.Eventually(func() error {
		if !s.Running() {
			s.w.t.Fatalf("%s did not start", filepath.Base(s.Dir))
		}
		_, err := s.Try("SELECT")
		return err
	})
}

// Stop does a fast shutdown, which waits for consumers to confirm all WAL.
func (s *Server) Stop() {
	s.w.t.Helper()
	s.Signal(syscall.SIGINT)
	if status := s.Wait(); status != 0 {
		s.w.t.Fatalf("%s exited with status %d", filepath.Base(s.Dir), status)
	}
}

// Kill does an immediate shutdown: there is no checkpoint, and consumers are not waited for.
func (s *Server) Kill() {
	s.w.t.Helper()
	s.Signal(syscall.SIGQUIT)
	s.Wait()
}

// KillAll sends SIGKILL to the server and its children. It waits until all have ended, since a new server does
// not start while one of them has the old shared memory.
func (s *Server) KillAll() {
	s.w.t.Helper()
	children := s.halt()
	for _, pid := range children {
		_ = syscall.Kill(pid, syscall.SIGKILL) // A stopped parent cannot have reaped it, so the ID is still its own.
	}
	s.w.Until("the end of a server's children", func() bool {
		return !slices.ContainsFunc(children, func(pid int) bool { return state(pid) != "Z" })
	})
	s.Signal(syscall.SIGKILL)
	s.Wait()
}

// Follow points a standby's primary_conninfo at source. The standby keeps its primary_slot_name.
func (s *Server) Follow(source Endpoint) {
	s.Configure(fmt.Sprintf("primary_conninfo = '%s'", Conninfo(source)))
}

// AwaitStreaming waits until a standby streams from source.
func (s *Server) AwaitStreaming(source Endpoint) {
	s.w.t.Helper()
	s.Await("SELECT status, sender_port FROM pg_stat_wal_receiver", fmt.Sprint("streaming|", source.Port()))
}

// Promote makes a standby a primary.
func (s *Server) Promote() {
	s.w.t.Helper()
	s.Exec("SELECT pg_promote(false)")
	s.Await("SELECT pg_is_in_recovery()", "f")
}

// Backup takes a base backup without its WAL, and returns its directory.
func (s *Server) Backup() string {
	s.w.t.Helper()
	dir := s.w.Path("backup")
	if s.w.lacks("pg_basebackup") {
		s.w.backUp(s, dir, false)
		return dir
	}
	s.w.Run("pg_basebackup", "--dbname", Conninfo(s), "--pgdata", dir, "--checkpoint", "fast", "--no-sync",
		"--wal-method", "none", "--no-manifest")
	return dir
}

// BinDir returns the directory of PostgreSQL's programs.
func (s *Site) BinDir() string { return s.binDir }
