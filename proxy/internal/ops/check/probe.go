package check

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// setting is the name of one of a server's settings.
type setting string

const (
	walLevel         setting = "wal_level"
	maxSlots         setting = "max_replication_slots"
	maxSenders       setting = "max_wal_senders"
	keepSize         setting = "max_slot_wal_keep_size"
	synchronousNames setting = "synchronous_standby_names"
	idleTimeout      setting = "idle_replication_slot_timeout"
)

// login is an attempt at a replication connection. A physical one has no database.
type login struct {
	database string
	err      error
}

// server is what one host has told, which is as much as it lets the relay's role see.
type server struct {
	address, role string
	whyNoPassword string
	// down is why no login could be tried.
	down   error
	logins []login

	// version is empty, and the rest zero, if there was no session of any kind.
	version   string
	transport upstream.Transport
	identity  upstream.Identity
	settings  map[setting]string
	// usage is nil, and slots are not known, without a session that takes SQL.
	usage *upstream.Usage
	slots upstream.ServerSlots
	// unread is the first failure of a command.
	unread error
}

func (s Subject) probeHosts(ctx context.Context) []server {
	hosts := s.Dialer.Hosts()
	if len(hosts) == 1 {
		return []server{s.probe(ctx, s.Dialer)}
	}
	chosen := s.probe(ctx, s.Dialer)
	if chosen.down != nil {
		chosen.address = "" // None of them would do.
	}
	hosts = slices.DeleteFunc(hosts, func(host *upstream.Dialer) bool { return host.Address() == chosen.address })
	others := make([]server, len(hosts))
	var probes sync.WaitGroup
	for i, host := range hosts {
		probes.Go(func() { others[i] = s.probe(ctx, host) })
	}
	probes.Wait()
	return append([]server{chosen}, others...)
}

// probe has one connection at a time, so that it takes at most one walsender.
func (s Subject) probe(ctx context.Context, dialer *upstream.Dialer) server {
	result := server{address: dialer.Address(), role: dialer.Role(), whyNoPassword: dialer.WhyNoPassword()}
	for _, database := range s.databases() {
		mode := upstream.Logical
		if database == "" {
			mode = upstream.Physical
		}
		err := result.visit(ctx, dialer, mode, database)
		if code := protocol.CodeOf(err); result.version == "" && (code == protocol.ConnectionFailure || code == protocol.CannotConnectNow) {
			result.down = err
			return result
		}
		result.logins = append(result.logins, login{database: database, err: err})
	}
	if result.usage == nil {
		_ = result.visit(ctx, dialer, upstream.Ordinary, "") // It takes neither REPLICATION nor a walsender, and may tell why those failed.
	}
	return result
}

// databases lists where to log in: "" for physical replication, and the databases of the
// feeds. The connection string's stands in if there are none, and a relay without WAL needs it.
func (s Subject) databases() (names []string) {
	for _, feed := range s.feeds() {
		names = append(names, feed.Database)
	}
	if own := cmp.Or(s.Dialer.Database(), "postgres"); len(names) == 0 || !s.Config.Upstream.Physical {
		if own == "replication" {
			own = "postgres"
		}
		names = append(names, own)
	}
	if s.Config.Upstream.Physical {
		names = append(names, "")
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// visit logs in, and reads what is not known yet. It returns the login's error.
func (s *server) visit(ctx context.Context, dialer *upstream.Dialer, mode upstream.Mode, database string) error {
	conn, err := dialer.DialToInspect(ctx, mode, database)
	if err != nil {
		return err
	}
	defer conn.Close()
	if s.version == "" {
		s.address, s.version, s.transport = conn.Address(), conn.Parameters()["server_version"], conn.Transport()
	}
	if conn.MajorVersion() >= oldestVersion {
		err := s.read(conn, mode)
		s.unread = cmp.Or(s.unread, err)
	}
	return nil
}

func (s *server) read(conn *upstream.Conn, mode upstream.Mode) (err error) {
	if s.settings == nil {
		if s.settings, err = readSettings(conn); err != nil {
			return err
		}
	}
	if s.identity.SystemID == 0 && mode != upstream.Ordinary {
		if s.identity, err = conn.Identify(); err != nil {
			return err
		}
	}
	if s.usage != nil || mode == upstream.Physical {
		return nil
	}
	usage, err := conn.Usage()
	if err != nil {
		return err
	}
	if s.slots, err = conn.Slots(); err == nil {
		s.usage = &usage
	}
	return err
}

func readSettings(conn *upstream.Conn) (values map[setting]string, err error) {
	names := []setting{walLevel, maxSlots, maxSenders, keepSize, synchronousNames}
	if conn.MajorVersion() >= 18 {
		names = append(names, idleTimeout)
	}
	values = map[setting]string{}
	for _, name := range names {
		if values[name], err = conn.Show(string(name)); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func tryLogin(ctx context.Context, dialer *upstream.Dialer) error {
	conn, err := dialer.Dial(ctx, upstream.ForControl)
	if err == nil {
		conn.Close()
	}
	return err
}
