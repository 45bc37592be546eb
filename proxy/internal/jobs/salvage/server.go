package salvage

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// serverSettings configure a standby that cannot reach anything outside its directory: it has no network, no archive
// and no commands. It gets its WAL as files.
const serverSettings = `
listen_addresses = ''
unix_socket_directories = '.'
port = 5432
hot_standby = on
wal_level = logical
archive_mode = off
allow_in_place_tablespaces = on
wal_retrieve_retry_interval = 2ms
max_standby_archive_delay = -1
max_standby_streaming_delay = -1
wal_recycle = off
max_wal_size = 256MB
fsync = off
jit = off
dynamic_shared_memory_type = mmap
log_min_messages = fatal
`

const (
	logName      = "salvage.log"
	pollInterval = 2 * time.Millisecond
	// patience is how long the scratch server may take for any one thing that the salvage waits for.
	patience = 10 * time.Minute
)

// server is the scratch standby.
type server struct {
	major int
	scratch
	process *os.Process
	// ended is closed once the server's process has exited.
	ended chan struct{}
	// root is the open scratch directory. Through /proc/self/fd it gives a path that is short enough for a socket.
	root *os.File
}

// start configures the copy as a standby and starts PostgreSQL on it. limits are the values of walrec.LimitNames that
// the WAL requires.
func (s scratch) start(b backup, limits [5]uint32, wal walSource) (_ *server, err error) {
	settings := serverSettings + fmt.Sprintf("recovery_target_timeline = %d\n", wal.history.Tip())
	for i, name := range walrec.LimitNames {
		settings += fmt.Sprintf("%s = %d\n", name, max(limits[i], 10))
	}
	files := map[string]string{
		"postgresql.conf": settings, "pg_hba.conf": "local all all trust\n", "pg_ident.conf": "", "standby.signal": "",
	}
	for _, timeline := range wal.history[1:] {
		content, err := wal.historyFile(timeline.ID)
		if err != nil {
			return nil, err
		}
		files["pg_wal/"+timeline.ID.HistoryFileName()] = string(content)
	}
	for name, content := range files {
		if err := s.write(name, strings.NewReader(content)); err != nil {
			return nil, err
		}
	}
	log, err := s.create(logName)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	srv := &server{major: b.major, scratch: s, ended: make(chan struct{})}
	if srv.root, err = os.Open(s.dir); err != nil {
		return nil, err
	}
	program := filepath.Join(b.binDir, "postgres")
	cmd := &exec.Cmd{
		Path: program, Args: []string{program, "-D", s.dir}, Dir: s.dir,
		Env: []string{"LC_ALL=C"}, Stdout: log, Stderr: log,
		SysProcAttr: &syscall.SysProcAttr{Credential: s.owner, Pdeathsig: syscall.SIGQUIT, Setpgid: true},
	}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the scratch server: %w", err), srv.root.Close())
	}
	srv.process = cmd.Process
	go func() {
		_ = cmd.Wait() // failure reports the server's log, which says more than its exit status.
		close(srv.ended)
	}()
	return srv, nil
}

// stop shuts the server down in immediate mode, since its data is thrown away, and waits for it to exit.
func (s *server) stop() {
	_ = s.process.Signal(syscall.SIGQUIT) // It may have ended.
	<-s.ended
	_ = s.root.Close()
}

// await polls done until it returns true. It fails if the server exits, or after patience; what says in that error what
// the server did not do.
func (s *server) await(ctx context.Context, what string, done func() (bool, error)) error {
	for began := time.Now(); ; notify.Pause(ctx, min(pollInterval+time.Since(began)/20, time.Second), s.ended) {
		finished, err := done()
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil || finished:
			return s.explain(ctx, err)
		case time.Since(began) > patience:
			return refuse("the scratch server did not %s within %s", what, patience)
		}
		select {
		case <-s.ended:
			return s.failure()
		default:
		}
	}
}

// explain returns err, unless that is a lost connection and the server has exited. Then it returns the end of the
// server's log.
func (s *server) explain(ctx context.Context, err error) error {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); err == nil || refused && refusal.Severity == "ERROR" {
		return err
	}
	notify.Pause(ctx, time.Second, s.ended)
	select {
	case <-s.ended:
		return s.failure()
	default:
		return err
	}
}

func (s *server) failure() error {
	content, _ := os.ReadFile(s.path(logName))
	lines := strings.FieldsFunc(string(content), func(r rune) bool { return r == '\n' })
	lines = slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, "the database system is") })
	return refuse("the scratch server has ended").
		WithDetail("Its log ends: %s", strings.Join(lines[max(0, len(lines)-5):], " | "))
}

// connect makes one attempt to log in. It returns no connection and no error while the server accepts none yet.
func (s *server) connect(
	ctx context.Context, role, database string, settings map[string]string,
) (*pgconn.PgConn, error) {
	// This string and the assignments below override all that the relay's PG* environment variables could add.
	config, err := pgconn.ParseConfig("host=/ sslmode=disable channel_binding=disable target_session_attrs=any")
	if err != nil {
		return nil, err
	}
	config.User, config.Database, config.RuntimeParams = role, database, settings
	config.Password, config.RequireAuth, config.SSLCertMode = "", "", ""
	config.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d/.s.PGSQL.5432", s.root.Fd()))
	}
	conn, err := pgconn.ConnectConfig(ctx, config)
	switch refusal, refused := errors.AsType[*pgconn.PgError](err); {
	case !refused || refusal.Code == string(protocol.CannotConnectNow):
		return conn, nil
	case refusal.Code == string(protocol.InvalidCatalogName):
		return nil, refuse("the database %q did not exist at --from", database)
	default:
		return nil, refuse("the scratch server refuses the login: %s", refusal.Message).
			WithHint("Name a role that could replicate at that time, with --role.")
	}
}

// login waits until the server accepts connections, and returns a session with the given settings.
func (s *server) login(
	ctx context.Context, role, database string, settings map[string]string,
) (conn *pgconn.PgConn, err error) {
	all := map[string]string{
		"search_path": "pg_catalog", "statement_timeout": "0", "idle_session_timeout": "0", "lock_timeout": "1min",
		"default_transaction_isolation": "read committed", "role": "none",
	}
	if s.major >= 17 {
		all["transaction_timeout"] = "0"
	}
	maps.Copy(all, settings)
	err = s.await(ctx, "start", func() (_ bool, err error) {
		conn, err = s.connect(ctx, role, database, all)
		return conn != nil, err
	})
	return conn, err
}
