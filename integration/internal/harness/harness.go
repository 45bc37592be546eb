// Package harness starts real PostgreSQL servers, relays and clients for a scenario,
// on loopback, and ends them afterwards. It needs Linux.
//
// Whatever goes wrong fails the scenario, with the end of each process's log.
package harness

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Role and Password are the replication login that every server has. Superuser needs no password.
const (
	Role      = "replicator"
	Password  = "s3cret-w0rd"
	Superuser = "postgres"
)

const (
	// Patience is how long anything may take before its scenario fails.
	Patience = 90 * time.Second
	// minPoll and maxPoll bound the pause between two checks of a condition. A check can cost a new session, so
	// the pause grows with the wait.
	minPoll, maxPoll = 20 * time.Millisecond, 250 * time.Millisecond
)

// T is the part of testing.TB that the harness needs.
type T interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Site holds what all scenarios of one run share: PostgreSQL's programs, the relay's program and the template
// data directories.
type Site struct {
	// Version is PostgreSQL's major version.
	Version int
	binDir  string
	dir     string
	// program, if set, takes the place of the relay that NewSite has built.
	program string

	templateMu *sync.Mutex
}

// NewSite finds or installs PostgreSQL, and builds the relay unless WALRELAY_TEST_RELAY names one.
func NewSite() (_ *Site, err error) {
	s := &Site{templateMu: new(sync.Mutex)}
	if s.Version, s.binDir, err = findPostgres(os.Getenv("WALRELAY_TEST_PG")); err != nil {
		return nil, err
	}
	if s.dir, err = makeDir("", "walrelay-"); err != nil {
		return nil, err
	}
	if err := provideRelay(s.relayProgram()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Site) relayProgram() string { return cmp.Or(s.program, filepath.Join(s.dir, "walrelay")) }

// Close removes the site's files.
func (s *Site) Close() error { return os.RemoveAll(s.dir) }

// World is one scenario's servers and files.
type World struct {
	*Site
	t     T
	dir   string
	names *atomic.Int32
	// lastOID is the OID of the newest subscription on any of the servers.
	lastOID *atomic.Uint32
}

// NewWorld returns an empty world that is removed when t ends. If t has failed, it gets the end of each log.
func (s *Site) NewWorld(t T) *World {
	w := &World{Site: s, t: t, names: new(atomic.Int32), lastOID: new(atomic.Uint32)}
	var err error
	w.dir, err = makeDir(s.dir, "")
	w.Must(err)
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(w.dir, "*.log"))
		for _, path := range logs {
			if keep := os.Getenv("WALRELAY_TEST_LOGS"); keep != "" && t.Failed() {
				w.CopyDir(path, filepath.Join(keep, filepath.Base(w.dir)+"-"+filepath.Base(path)))
			}
			if content, _ := os.ReadFile(path); t.Failed() {
				t.Logf("--- %s\n%s", filepath.Base(path), lastLines(string(content), 30))
			}
		}
		w.Must(os.RemoveAll(w.dir))
	})
	return w
}

// WithVersion returns the same world, for starting servers of another major version.
func (w *World) WithVersion(version string) *World {
	w.templateMu.Lock()
	defer w.templateMu.Unlock()
	site, other := *w.Site, *w
	var err error
	site.Version, site.binDir, err = findPostgres(version)
	w.Must(err)
	other.Site = &site
	return &other
}

// Must fails the scenario on an error.
func (w *World) Must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("%v", err)
	}
}

// Path returns a new path in the world's directory, with a name that ends in kind. Nothing exists there yet.
func (w *World) Path(kind string) string {
	return filepath.Join(w.dir, fmt.Sprintf("%02d-%s", w.names.Add(1), kind))
}

// Dir returns a new directory that PostgreSQL's programs can write to.
func (w *World) Dir() string {
	dir, err := makeDir(w.dir, "")
	w.Must(err)
	return dir
}

// File writes a new file that only this process's user can read, and returns its path.
func (w *World) File(name, content string) string {
	path := w.Path(name)
	w.Must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// Until waits for a condition, and fails the scenario after Patience. what names the condition in that failure.
func (w *World) Until(what string, holds func() bool) {
	w.t.Helper()
	w.Eventually(func() error {
		if !holds() {
			return errors.New(what)
		}
		return nil
	})
}

// Eventually repeats check until it returns nil, and fails the scenario with its last error after Patience.
func (w *World) Eventually(check func() error) {
	w.t.Helper()
	for began := time.Now(); ; time.Sleep(min(minPoll+time.Since(began)/8, maxPoll)) {
		err := check()
		if err == nil {
			return
		}
		if time.Since(began) > Patience {
			w.t.Fatalf("gave up waiting: %v", err)
		}
	}
}

// Endpoint is a server, a relay or a link to one.
type Endpoint interface{ Port() int }

// Conninfo returns a connection string that logs in to an endpoint as Role. If the endpoint has a method
// Options, its result is appended.
func Conninfo(e Endpoint) string {
	conninfo := fmt.Sprintf("host=127.0.0.1 port=%d user=%s password=%s", e.Port(), Role, Password)
	if particular, is := e.(interface{ Options() string }); is {
		return conninfo + particular.Options()
	}
	return conninfo
}

// Address returns an endpoint's host and port.
func Address(e Endpoint) string { return fmt.Sprint("127.0.0.1:", e.Port()) }

// port is an Endpoint that is only a port number. It stays reserved across a server's restarts.
type port int

func (p port) Port() int { return int(p) }

var portsTried atomic.Int32

// Vacant returns an endpoint where nothing listens. Its port lies below those that the
// kernel hands out, and holding the UDP port of that number keeps other runs off it.
func (w *World) Vacant() Endpoint {
	const first, count = 20000, 12000
	for range count {
		p := port(first + (os.Getpid()*97+int(portsTried.Add(1)))%count)
		lock, err := net.ListenPacket("udp", Address(p))
		if err != nil {
			continue
		}
		w.t.Cleanup(func() { _ = lock.Close() })
		if !portTaken(p) {
			return p
		}
	}
	w.t.Fatalf("no free port")
	return nil
}

// portTaken reports whether a TCP port is in use. It binds without listening: a child that is being started
// could inherit a listening socket for a moment, and keep the port from its server.
func portTaken(p port) bool {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer func() { _ = syscall.Close(fd) }()
	return syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) != nil ||
		syscall.Bind(fd, &syscall.SockaddrInet4{Port: int(p), Addr: [4]byte{127, 0, 0, 1}}) != nil
}
