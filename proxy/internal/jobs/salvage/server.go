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

// serverSettings make a standby that has no way out: no network, no archive and no commands. It gets
// its WAL as files. Text is written as a subscriber asks for it.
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
	// patience is how long the server may go without any progress.
	patience = 10 * time.Minute
)

// server is the scratch standby.
type server struct {
	major int
	scratch
	process *os.Process
	// ended is closed once it has.
	ended chan struct{}
	// root leads to its socket by a short path.
	root *os.File
}

func (s scratch) start(b backup, limits [5]uint32, wal walSource) (_ *server, err error) {
	settings := serverSettings + fmt.Sprintf("recovery_target_timeline = %d\n", wal.history.Tip())
	for i, name := range walrec.LimitNames {
		settings += fmt.Sprintf("%s = %d\n", name, max(limits[i], 10))
	}
	files := map[string]string{"postgresql.conf": settings, "pg_hba.conf": "local all all trust\n", "pg_ident.conf": "", "standby.signal": ""}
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
	cmd := &exec.Cmd{
		Path: filepath.Join(b.binDir, "postgres"), Args: []string{filepath.Join(b.binDir, "postgres"), "-D", s.dir}, Dir: s.dir,
		Env: []string{"LC_ALL=C"}, Stdout: log, Stderr: log,
		SysProcAttr: &syscall.SysProcAttr{Credential: s.owner, Pdeathsig: syscall.SIGQUIT, Setpgid: true},
	}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the scratch server: %w", err), srv.root.Close())
	}
	srv.process = cmd.Process
	go func() {
		_ = cmd.Wait() // Its log says more.
		close(srv.ended)
	}()
	return srv, nil
}

// stop does not bother with a checkpoint.
func (s *server) stop() {
	_ = s.process.Signal(syscall.SIGQUIT) // It may have ended.
	<-s.ended
	_ = s.root.Close()
}

// await polls until done, and fails if the server ends.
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

// explain replaces the loss of a connection with what the server said as it ended.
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
	return refuse("the scratch server has ended").WithDetail("Its log ends: %s", strings.Join(lines[max(0, len(lines)-5):], " | "))
}

// connect returns nil while the server takes no connections yet.
func (s *server) connect(ctx context.Context, role, database string, settings map[string]string) (*pgconn.PgConn, error) {
	// All that the relay's environment could add is overridden.
	config, err := pgconn.ParseConfig("host=/ sslmode=disable channel_binding=disable target_session_attrs=any")
	if err != nil {
		return nil, err
	}
	config.User, config.Database, config.Password, config.RequireAuth, config.SSLCertMode, config.RuntimeParams = role, database, "", "", "", settings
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
		return nil, refuse("the scratch server refuses the login: %s", refusal.Message).WithHint("Name a role that could replicate at that time, with --role.")
	}
}

// login waits until the server takes connections.
func (s *server) login(ctx context.Context, role, database string, settings map[string]string) (conn *pgconn.PgConn, err error) {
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
