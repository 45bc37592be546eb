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

// server has what a probe has learned about one host, which is as much as the relay's role may see.
type server struct {
	address, role string
	whyNoPassword string
	// down is why no login could be tried.
	down   error
	logins []login

	// version is empty, and the fields below are zero, if no login of any kind succeeded.
	version   string
	transport upstream.Transport
	identity  upstream.Identity
	settings  map[setting]string
	// usage is nil, and slots is not known, unless a session that takes SQL was opened.
	usage *upstream.Usage
	slots upstream.ServerSlots
	// unread is the error of the first command that failed after a login.
	unread error
}

// probeHosts probes every host of the connection string. The host that the relay would choose comes first.
func (s Subject) probeHosts(ctx context.Context) []server {
	hosts := s.Dialer.Hosts()
	if len(hosts) == 1 {
		return []server{s.probe(ctx, s.Dialer)}
	}
	chosen := s.probe(ctx, s.Dialer)
	if chosen.down != nil {
		chosen.address = "" // No host could be chosen, so the failure is not that of one host.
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

// probe tries each login that the relay needs on one host, and reads the host's state. It has one connection at a time,
// so that it takes at most one walsender.
func (s Subject) probe(ctx context.Context, dialer *upstream.Dialer) server {
	result := server{address: dialer.Address(), role: dialer.Role(), whyNoPassword: dialer.WhyNoPassword()}
	for _, database := range s.databases() {
		mode := upstream.Logical
		if database == "" {
			mode = upstream.Physical
		}
		err := result.visit(ctx, dialer, mode, database)
		code := protocol.CodeOf(err)
		if result.version == "" && (code == protocol.ConnectionFailure || code == protocol.CannotConnectNow) {
			result.down = err
			return result
		}
		result.logins = append(result.logins, login{database: database, err: err})
	}
	if result.usage == nil {
		// An ordinary session takes neither REPLICATION nor a walsender, so it may show why the other logins failed.
		_ = result.visit(ctx, dialer, upstream.Ordinary, "")
	}
	return result
}

// databases lists where to log in: "" for physical replication, and the database of each feed. It adds the connection
// string's database if there are no feeds, or if the relay takes no WAL and so logs in there.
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

// visit logs in, and reads the facts that earlier visits have not read. It returns the error of the login only.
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
	s.slots, err = conn.Slots()
	if err == nil {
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
