package harness

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/walrelay/walrelay/proxy/admin"
)

// Hosts returns a connection string that lists several endpoints, for a client to try in order as Role.
func Hosts(endpoints ...Endpoint) string {
	var hosts, ports []string
	for _, e := range endpoints {
		hosts, ports = append(hosts, "127.0.0.1"), append(ports, fmt.Sprint(e.Port()))
	}
	return fmt.Sprintf("host=%s port=%s user=%s password=%s",
		strings.Join(hosts, ","), strings.Join(ports, ","), Role, Password)
}

// Reserve returns a server that has only its port and the name of its directory. Rebuild starts it.
func (w *World) Reserve() *Server { return &Server{w: w, Endpoint: w.Vacant(), Dir: w.Path("standby")} }

// Rebuild replaces a stopped server's files with a base backup of source, and starts it as a standby of
// source. The slot must exist.
func (s *Server) Rebuild(source Endpoint, slot string, settings ...string) {
	s.w.t.Helper()
	s.w.Must(os.RemoveAll(s.Dir))
	if s.w.lacks("pg_basebackup") {
		s.w.backUp(source, s.Dir, true)
	} else {
		s.w.Run("pg_basebackup", "--dbname", Conninfo(source), "--pgdata", s.Dir, "--checkpoint", "fast",
			"--no-sync", "--slot", slot)
	}
	s.Rejoin(source, slot, settings...)
}

// Rejoin starts a stopped server as a standby of source. The server keeps its files, and so its own slots.
func (s *Server) Rejoin(source Endpoint, slot string, settings ...string) {
	s.w.t.Helper()
	s.Process = nil
	s.WriteFile("standby.signal", nil)
	follow := fmt.Sprintf("primary_conninfo = '%s'\nprimary_slot_name = '%s'", DatabaseConninfo(source), slot)
	s.Configure(append([]string{follow}, settings...)...)
	s.Start()
	s.AwaitStreaming(source)
}

// CloneInto stops a primary, copies its files to other's directory, and starts the primary again. Unlike a
// base backup, the copy has the primary's slots, as Patroni's standbys do.
func (s *Server) CloneInto(other *Server) {
	s.w.t.Helper()
	s.Stop()
	s.w.CopyDir(s.Dir, other.Dir)
	s.Start()
}

// Detach clears a standby's primary_conninfo, and waits until its WAL receiver is gone.
func (s *Server) Detach() {
	s.w.t.Helper()
	s.Configure("primary_conninfo = ''")
	s.Await("SELECT count(*) FROM pg_stat_wal_receiver", "0")
}

// Load has pgbench write to the table t until stop is called or the server ends, for two minutes at most.
func (s *Server) Load() (stop func()) {
	s.w.t.Helper()
	script := s.w.File("load.sql",
		"INSERT INTO t (v) VALUES (md5(random()::text));\nUPDATE t SET v = v || '.' WHERE id = lastval() - 3;")
	s.w.Must(giveAway(script))
	p := s.w.Spawn("pgbench",
		append(s.ClientArgs(), "--no-vacuum", "--client", "2", "--rate", "300", "--time", "120", "--file", script)...)
	return func() {
		p.Signal(syscall.SIGKILL)
		p.Wait()
	}
}

// Readiness runs walrelay failover ready and returns its report. The exit status must agree with the report.
func (r *Relay) Readiness(args ...string) (readiness admin.Readiness) {
	r.w.t.Helper()
	result := r.Try(append([]string{"failover", "ready", "--json"}, args...)...)
	if err := json.Unmarshal([]byte(result.Stdout), &readiness); err != nil || readiness.Ready != (result.Status == 0) {
		r.w.t.Fatalf("failover ready: %+v", result)
	}
	return readiness
}

// AwaitReady waits until walrelay failover ready gives no reason against a failover, other than tolerated.
func (r *Relay) AwaitReady(tolerated admin.ReasonCode, args ...string) {
	r.w.t.Helper()
	r.w.Eventually(func() error {
		readiness := r.Readiness(args...)
		reasons := readiness.Reasons
		for _, c := range readiness.Candidates {
			reasons = append(reasons, c.Reasons...)
		}
		for _, reason := range reasons {
			if reason.Code != tolerated {
				return fmt.Errorf("not ready: %+v", readiness)
			}
		}
		return nil
	})
}

// AwaitCopy waits until the relay reports that a standby's copy of a slot is in state, with a note that contains note.
func (r *Relay) AwaitCopy(standby Endpoint, slot, state, note string) {
	r.w.t.Helper()
	r.Await(fmt.Sprintf("the copy of %s is %s: %s", slot, state, note), func(s admin.Status) bool {
		for _, server := range s.Standbys {
			for _, c := range server.Slots {
				if server.Address == Address(standby) && string(c.Name) == slot && c.State == state &&
					strings.Contains(c.Note, note) {
					return true
				}
			}
		}
		return false
	})
}

// Mirror starts a mirror of a relay, and waits until it has caught up.
func (w *World) Mirror(first *Relay, name string, flags ...string) *Relay {
	w.t.Helper()
	m := w.NewRelay(first, append([]string{"--name", name, "--mirror-of", Conninfo(first)}, flags...)...)
	m.Conninfo = first.Conninfo
	m.Start()
	m.Await("has caught up", func(s admin.Status) bool { return s.Mirror.Complete })
	return m
}
