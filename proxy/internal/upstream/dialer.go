// Package upstream connects to the upstream and runs single commands on it.
//
// Only the WAL connection has the relay's name as its application_name. Every other
// adds a suffix, or the relay would vote twice among synchronous standbys. While that
// connection streams, every other goes to the same server. A dialer for a client has none
// of the relay's credentials.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// defaultConnectTimeout applies to each host if the connection string sets none.
const defaultConnectTimeout = 10 * time.Second

// Purpose is the suffix of a connection's application_name.
type Purpose string

// What the relay connects for.
const (
	ForWAL      Purpose = ""
	ForBackfill Purpose = "_backfill"
	ForControl  Purpose = "_control"
	ForGuard    Purpose = "_guard"
	ForLogin    Purpose = "_login"
	ForMirror   Purpose = "_mirror"
	ForSlotSync Purpose = "_slotsync"
	ForSurvey   Purpose = "_survey"
	forTunnel   Purpose = "_tunnel"
)

// ForFeed is the purpose of a feed's stream.
func ForFeed(id feedback.FeedID) Purpose { return Purpose(fmt.Sprint("_f", id)) }

// Mode is a kind of connection, as the start-up parameter "replication" names it.
type Mode string

// The modes. Logical takes both replication commands and simple SQL.
const (
	Physical Mode = "true"
	Logical  Mode = "database"
	Ordinary Mode = "false"
)

// Target says what kind of session a connection opens. It is immutable.
type Target struct {
	Mode Mode
	// Database does not apply in Physical mode. If it is empty, the connection string's does.
	Database string
	// Settings are further start-up parameters.
	Settings map[string]string
}

// Dialer opens connections as one role. It is safe for concurrent use.
type Dialer struct {
	// source is shared with every dialer that is made from this one, so that Renew reaches them all.
	source *atomic.Pointer[pgconn.Config]
	// host, if set, is the only one of the source's that it uses, and client takes the place of the source's role.
	host   *server
	client *client
	name   protocol.SlotName
	anchor *anchor
	target Target
	// follows says that it connects only to the primary among its hosts.
	follows     bool
	passfileErr error
}

// client is a role with what it logs in by.
type client struct {
	role, password string
	keys           *Keys
}

// NewDialer reads a libpq connection string, with the PG* variables and the
// password file. name is the relay's.
func NewDialer(conninfo string, name protocol.SlotName) (*Dialer, error) {
	config, wantsPrimary, err := parseConninfo(conninfo)
	if err != nil {
		hint := "Write it as 'host=db1 port=5432 user=replicator' or as postgresql://replicator@db1:5432."
		if _, unreadable := errors.AsType[*fs.PathError](err); unreadable || errors.Is(err, errNoRoot) {
			hint = "Give the full path of a file that the relay's user can read."
		}
		return nil, protocol.Errorf(protocol.InvalidParameterValue, "upstream connection string: %v", err).WithHint("%s", hint)
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = defaultConnectTimeout
	}
	d := &Dialer{source: new(atomic.Pointer[pgconn.Config]), name: name, anchor: new(anchor), target: Target{Mode: Physical}}
	if d.source.Store(config); config.Password == "" {
		d.passfileErr = passfileError(conninfo)
	}
	if d.follows = wantsPrimary && len(d.Hosts()) > 1; d.follows {
		config.ValidateConnect = validateWithoutSQL(pgconn.ValidateConnectTargetSessionAttrsPrimary)
	}
	return d, nil
}

// Name returns the relay's name, which is also that of its upstream slot.
func (d *Dialer) Name() protocol.SlotName { return d.name }

// Named returns a dialer for a relay of another name.
func (d *Dialer) Named(name protocol.SlotName) *Dialer {
	other := *d
	other.name = name
	return &other
}

// SameWay reports whether two dialers from NewDialer differ at most in what Renew can change.
func (d *Dialer) SameWay(other *Dialer) bool {
	return d.Role() == other.Role() && d.Database() == other.Database() && d.follows == other.follows &&
		slices.EqualFunc(d.Hosts(), other.Hosts(), func(a, b *Dialer) bool { return *a.host == *b.host })
}

// Renew has new connections use the password, the certificates and the options of a dialer of the SameWay.
func (d *Dialer) Renew(from *Dialer) { d.source.Store(from.source.Load()) }

// config returns a copy of what a connection is made with.
func (d *Dialer) config() *pgconn.Config {
	config := d.source.Load().Copy()
	if d.host != nil {
		config = d.host.only(config)
		config.ValidateConnect = nil
	}
	if c := d.client; c != nil {
		config.User, config.Password, config.SSLCertMode = c.role, c.password, "disable"
		if clear(config.RuntimeParams); c.keys != nil {
			c.keys.useIn(config)
		}
	}
	return config
}

// Role returns the role that the dialer logs in as.
func (d *Dialer) Role() string {
	if d.client != nil {
		return d.client.role
	}
	return d.source.Load().User
}

// Database returns the one that the connection string names, if any.
func (d *Dialer) Database() string { return d.source.Load().Database }

// Password returns the relay's own, or "" if none is known.
func (d *Dialer) Password() string { return d.source.Load().Password }

// WhyNoPassword is a sentence if NewDialer found no password and could not read the password file, and else empty.
func (d *Dialer) WhyNoPassword() string {
	if d.passfileErr == nil {
		return ""
	}
	return fmt.Sprintf("The password file cannot be read: %v.", d.passfileErr)
}

// Address returns the first host and port of the connection string.
func (d *Dialer) Address() string {
	config := d.source.Load()
	first := cmp.Or(d.host, &server{host: config.Host, port: config.Port})
	_, address := pgconn.NetworkAddress(first.host, first.port)
	return address
}

// As returns a dialer for a client. It reaches and verifies the same servers, but
// has none of the relay's credentials or session options.
func (d *Dialer) As(role, password string) *Dialer {
	return d.as(client{role: role, password: password})
}

// AsProven is As for a client whose password only the client knows.
func (d *Dialer) AsProven(role string, keys Keys) *Dialer {
	return d.as(client{role: role, keys: &keys})
}

func (d *Dialer) as(c client) *Dialer {
	other := *d
	other.client = &c
	return &other
}

// To returns a dialer for another kind of session. A new one is for physical replication.
func (d *Dialer) To(target Target) *Dialer {
	other := *d
	other.target = target
	return &other
}

// FeedSlot returns the name of a feed's upstream slot.
func (d *Dialer) FeedSlot(id feedback.FeedID) protocol.SlotName {
	return d.name + protocol.SlotName(ForFeed(id))
}

// OwnSlots returns a regular expression for the names of the relay's upstream slots.
func (d *Dialer) OwnSlots() string { return "^" + string(d.name) + "(_[fg][0-9]+)?$" }

// Owns reports whether a name matches OwnSlots.
func (d *Dialer) Owns(name protocol.SlotName) bool {
	suffix, _ := strings.CutPrefix(string(name), string(d.name))
	return name == d.name || len(suffix) < len(name) && ownSuffix.MatchString(suffix)
}

// ownSuffix is that of a feed's slot, or of a generation's mark.
var ownSuffix = regexp.MustCompile(`^_[fg][0-9]+$`)

// Dial opens a connection, whose reads end with ctx.
func (d *Dialer) Dial(ctx context.Context, purpose Purpose) (*Conn, error) {
	bufferSize := 64 << 10
	// A stream commits what one read brings.
	if d.Owns(d.name+protocol.SlotName(purpose)) || purpose == ForMirror {
		bufferSize = 1 << 20
	}
	if (purpose == ForControl || purpose == ForSlotSync) && d.target.Mode != Physical {
		// Or whoever can write to a schema in the path could have code run as the relay's role.
		target := d.target
		target.Settings = map[string]string{}
		maps.Copy(target.Settings, d.target.Settings)
		target.Settings["search_path"] = ""
		d = d.To(target)
	}
	return d.identified(purpose).dial(ctx, string(d.name)+string(purpose), bufferSize)
}

// DialTunnel opens a connection that stands for a client's, under the client's own
// application_name unless that could pass for the relay's.
func (d *Dialer) DialTunnel(ctx context.Context, applicationName string) (*Conn, error) {
	if d.target.Mode != Ordinary && strings.EqualFold(applicationName, string(d.name)) {
		return d.Dial(ctx, forTunnel)
	}
	return d.dial(ctx, applicationName, 64<<10)
}

func (d *Dialer) dial(ctx context.Context, applicationName string, bufferSize int) (*Conn, error) {
	config := d.config()
	maps.Copy(config.RuntimeParams, d.target.Settings)
	if applicationName != "" {
		config.RuntimeParams["application_name"] = applicationName
	}
	if d.target.Mode != Ordinary { // A pooler would refuse the parameter.
		config.RuntimeParams["replication"] = string(d.target.Mode)
	}
	switch {
	case d.target.Mode == Physical:
		config.Database = "replication"
	case d.target.Database != "":
		config.Database = d.target.Database
	case config.Database == "" || config.Database == "replication":
		config.Database = "postgres"
	}
	return d.connect(ctx, config, bufferSize)
}

func (d *Dialer) connect(ctx context.Context, config *pgconn.Config, bufferSize int) (*Conn, error) {
	hijacked, reached, err := d.loginAnywhere(ctx, config)
	switch refusal, refused := errors.AsType[*pgconn.PgError](err); {
	case err == nil:
		return newConn(ctx, d, reached, hijacked, bufferSize), nil
	case errors.Is(ctx.Err(), context.Canceled):
		return nil, context.Cause(ctx)
	case refused:
		err = &protocol.Error{Code: protocol.SQLState(refusal.Code), Message: refusal.Message, Detail: refusal.Detail, Hint: refusal.Hint}
	default:
		// pgconn lists each attempt on a line; the last is the one without a fallback.
		text := err.Error()
		if _, cause, found := strings.Cut(text, "`:"); found {
			text = cause
		}
		err = protocol.Errorf(failureCode(err), "%s", strings.TrimSpace(text[strings.LastIndexByte(text, '\n')+1:]))
	}
	return nil, fmt.Errorf("could not connect to the upstream: %w", err)
}

// failureCode tells a server that is not there from one that the relay could not come to terms with, as on the method of a login.
func failureCode(err error) protocol.SQLState {
	var attempts interface{ Unwrap() []error }
	if errors.As(err, &attempts) {
		all := attempts.Unwrap()
		err = all[len(all)-1]
	}
	if _, network := errors.AsType[net.Error](err); network || wire.Gone(err) || pgconn.Timeout(err) || errors.Is(err, errOtherKind) {
		return protocol.ConnectionFailure
	}
	return protocol.UnableToConnect
}

// login lets pgconn connect and authenticate, then takes the socket from it.
func login(ctx context.Context, config *pgconn.Config) (*pgconn.HijackedConn, error) {
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	// After a slow write pgconn may still be reading in the background. SyncConn ends
	// that with an empty query, which does its job even though it is rejected.
	syncCtx, cancel := context.WithTimeout(ctx, config.ConnectTimeout)
	defer cancel()
	err = conn.SyncConn(syncCtx)
	for retries := 0; err != nil && !conn.IsClosed() && retries < 3; retries++ {
		err = conn.SyncConn(syncCtx)
	}
	if err != nil {
		return nil, errors.Join(conn.Close(syncCtx), err)
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return nil, err
	}
	if keyed, is := hijacked.Conn.(*keyedLogin); is {
		hijacked.Conn = keyed.Conn
	}
	return hijacked, nil
}

// Denied reports whether err is the upstream's refusal of a role, as opposed to its
// being down, full or not yet ready.
func Denied(err error) bool {
	return slices.Contains([]protocol.SQLState{
		protocol.InvalidAuthorization, protocol.InvalidPassword, protocol.InsufficientPrivilege, protocol.InvalidCatalogName,
	}, protocol.CodeOf(err))
}
