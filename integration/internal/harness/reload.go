package harness

import (
	"strings"
	"syscall"
)

// SetRules replaces pg_hba.conf with a line for the superuser followed by rules, and waits for the server's reload.
func (s *Server) SetRules(rules string) {
	s.w.t.Helper()
	s.WriteFile("pg_hba.conf", []byte("host all "+Superuser+" 127.0.0.1/32 trust\n"+rules))
	s.Expect("SELECT string_agg(error, '; ') FROM pg_hba_file_rules", "")
	before := s.Exec("SELECT pg_conf_load_time()")
	s.Signal(syscall.SIGHUP)
	s.Await("SELECT pg_conf_load_time() > '"+before+"'", "t")
}

// Reload sends SIGHUP, waits for the relay's answer in its log, and reports whether it took the new settings.
func (r *Relay) Reload() (taken bool) {
	r.w.t.Helper()
	const yes, no = "reloaded the settings", "were not reloaded"
	before := len(r.Log())
	r.Signal(syscall.SIGHUP)
	r.w.Until("a reload", func() bool {
		news := r.Log()[before:]
		taken = strings.Contains(news, yes)
		return taken || strings.Contains(news, no)
	})
	return taken
}
