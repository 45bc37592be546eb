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
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// defaultConnectTimeout applies to each host if the connection string sets none.
const defaultConnectTimeout = 10 * time.Second

// Purpose is the suffix of a connection's application_name.
type Purpose string

// These are the purposes that the relay connects for.
const (
	ForWAL      Purpose = ""
	ForBackfill Purpose = "_backfill"
	ForControl  Purpose = "_control"
	ForLogin    Purpose = "_login"
	ForMirror   Purpose = "_mirror"
	ForSettings Purpose = "_settings"
	ForSlotSync Purpose = "_slotsync"
	ForStandIn  Purpose = "_standin"
	ForSurvey   Purpose = "_survey"
	forTunnel   Purpose = "_tunnel"

	// ForXminHolder is for the connection that keeps an xmin while the xmin of the relay's slot is being lowered.
	// Operators know it by this suffix. It has nothing to do with the failover guard.
	ForXminHolder Purpose = "_guard"
)

// ForFeed is the purpose of a feed's stream.
func ForFeed(id feedback.FeedID) Purpose { return Purpose(fmt.Sprint(feedSuffix, id)) }

const feedSuffix = "_f"

// Mode is a kind of connection, as the start-up parameter "replication" names it.
type Mode string

// These are the modes. Logical takes both replication commands and simple SQL.
const (
	Physical Mode = "true"
	Logical  Mode = "database"
	Ordinary Mode = "false"
)

// Target says what kind of session a connection opens. It is immutable.
type Target struct {
	Mode Mode
	// Database does not apply in Physical mode. If it is empty, the connection string's database is used.
	Database string
	// Settings are further start-up parameters.
	Settings map[string]string
}

// Dialer opens connections as one role. It is safe for concurrent use.
type Dialer struct {
	// source is shared with every dialer that is made from this one, so that Renew reaches them all.
	source *atomic.Pointer[source]
	// roomMaker is shared in the same way. It points to nil until SetRoomMaker is called.
	roomMaker *atomic.Pointer[RoomMaker]
	// host is the only one of the source's hosts that the dialer uses, or nil if it uses all of them.
	host *server
	// client is the role that the dialer logs in as, or nil for the relay's own role.
	client *client
	name   protocol.SlotName
	anchor *anchor
	target Target
	// follows says that the dialer connects only to the primary among its hosts.
	follows bool
	// compresses says that it asks another relay to compress its streams.
	compresses bool
	// passfileErr is that of the source that NewDialer read. Renew does not change it.
	passfileErr error
}

// client is a client's role, with its password or its SCRAM keys.
type client struct {
	role, password string
	keys           *Keys
}

// NewDialer reads a libpq connection string, with the PG* variables and the
// password file. name is the relay's name.
func NewDialer(conninfo string, name protocol.SlotName) (*Dialer, error) {
	parsed, err := parseConninfo(conninfo)
	if err != nil {
		hint := "Write it as 'host=db1 port=5432 user=replicator' or as postgresql://replicator@db1:5432."
		if _, unreadable := errors.AsType[*fs.PathError](err); unreadable || errors.Is(err, errNoRoot) {
			hint = "Give the full path of a file that the relay's user can read."
		}
		return nil, protocol.Errorf(protocol.InvalidParameterValue, "upstream connection string: %v", err).
			WithHint("%s", hint)
	}
	parsed.ConnectTimeout = cmp.Or(parsed.ConnectTimeout, defaultConnectTimeout)
	d := &Dialer{
		source: new(atomic.Pointer[source]), name: name, anchor: new(anchor), target: Target{Mode: Physical},
		passfileErr: parsed.passfileErr, roomMaker: new(atomic.Pointer[RoomMaker]),
	}
	d.source.Store(parsed)
	d.follows = parsed.wantsPrimary && len(d.Hosts()) > 1
	if d.follows {
		parsed.ValidateConnect = primarySession.validate
	}
	return d, nil
}

// NewPairDialer is NewDialer for the relays of a pair. It tries the hosts in turn, and does not look for a primary
// among them: a mirror refuses every login.
func NewPairDialer(conninfo string, name protocol.SlotName) (*Dialer, error) {
	d, err := NewDialer(conninfo, name)
	if err == nil && d.follows {
		d.follows, d.source.Load().ValidateConnect = false, nil
	}
	return d, err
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

// Renew makes new connections use the password, the certificates and the options of another dialer, for which
// SameWay must be true.
func (d *Dialer) Renew(from *Dialer) { d.source.Store(from.source.Load()) }

// config returns a copy of the settings that the next connection is made with.
func (d *Dialer) config() *pgconn.Config {
	config := d.source.Load().Copy()
	if d.host != nil {
		config = d.host.only(config)
		config.ValidateConnect = nil
	}
	if c := d.client; c != nil {
		config.User, config.Password, config.SSLCertMode = c.role, c.password, "disable"
		clear(config.RuntimeParams)
		if c.keys != nil {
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

// Database returns the database that the connection string names, or "" if it names none.
func (d *Dialer) Database() string { return d.source.Load().Database }

// Password returns the password of the relay's own role, or "" if none is known.
func (d *Dialer) Password() string { return d.source.Load().Password }

// PasswordFiles returns the paths of the files that may have passwords for the connection string. They need not exist.
func (d *Dialer) PasswordFiles() []string { return d.source.Load().passwordFiles }

// WhyNoPassword returns a sentence for a hint if NewDialer found no password and could not read the password file.
// Otherwise it returns "".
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

// AsProven returns a dialer like that of As, for a client that has proved its SCRAM keys and never sent a password.
func (d *Dialer) AsProven(role string, keys Keys) *Dialer {
	return d.as(client{role: role, keys: &keys})
}

func (d *Dialer) as(c client) *Dialer {
	other := *d
	other.client = &c
	return &other
}

// To returns a dialer for another kind of session. A dialer from NewDialer is for physical replication.
func (d *Dialer) To(target Target) *Dialer {
	other := *d
	other.target = target
	return &other
}

// FeedSlot returns the name of a feed's upstream slot.
func (d *Dialer) FeedSlot(id feedback.FeedID) protocol.SlotName {
	return d.name + protocol.SlotName(ForFeed(id))
}

// FeedOf is the inverse of FeedSlot. is reports whether the name is one that FeedSlot returns.
func (d *Dialer) FeedOf(name protocol.SlotName) (id feedback.FeedID, is bool) {
	_, err := fmt.Sscanf(string(name), string(d.name)+"_f%d", &id)
	return id, err == nil && id != 0 && d.FeedSlot(id) == name
}

// ParkingSlot returns the name of an upstream slot that keeps a parked slot's WAL.
func (d *Dialer) ParkingSlot(id feedback.ParkingID) protocol.SlotName {
	return protocol.SlotName(fmt.Sprint(d.name, parkingSuffix, id))
}

// ArchiveSlot returns the name of the upstream slot that keeps what the archive lacks of a feed, or with zero of
// the WAL.
func (d *Dialer) ArchiveSlot(id feedback.FeedID) protocol.SlotName {
	return protocol.SlotName(fmt.Sprintf("%s_%s%d", d.name, OwnArchive, id))
}

// OwnKind is the letter that says what one of the relay's upstream slots is for.
type OwnKind string

// The kinds of slots that are numbered by what they are for.
const (
	OwnArchive OwnKind = "a"
	OwnFeed    OwnKind = "f"
	OwnFence   OwnKind = "g"
	OwnParking OwnKind = "p"
)

// ParseOwn returns the kind and the number in the name of one of the relay's slots, or zeros for any other name.
func (d *Dialer) ParseOwn(name protocol.SlotName) (OwnKind, uint32) {
	suffix, ours := strings.CutPrefix(string(name), string(d.name))
	match := ownSuffix.FindStringSubmatch(suffix)
	if !ours || match == nil {
		return "", 0
	}
	number, err := strconv.ParseUint(match[2], 10, 32)
	if err != nil {
		return "", 0
	}
	return OwnKind(match[1]), uint32(number)
}

// IsParkingSlot reports whether a name is one that ParkingSlot returns.
func (d *Dialer) IsParkingSlot(name protocol.SlotName) bool {
	return d.Owns(name) && strings.HasPrefix(string(name[len(d.name):]), parkingSuffix)
}

const parkingSuffix = "_p"

// OwnSlots returns a regular expression for the names of the relay's upstream slots.
func (d *Dialer) OwnSlots() string { return "^" + string(d.name) + "(_[afgmp][0-9]+)?$" }

// Owns reports whether a name matches OwnSlots.
func (d *Dialer) Owns(name protocol.SlotName) bool {
	suffix, _ := strings.CutPrefix(string(name), string(d.name))
	return name == d.name || len(suffix) < len(name) && ownSuffix.MatchString(suffix)
}

// ownSuffix matches the suffix of a feed's slot, of the fence that keeps a replaced relay from serving, of a mirror's
// permit, or of a slot that keeps a parked slot's WAL or what the archive lacks.
var ownSuffix = regexp.MustCompile(`^_([afgmp])([0-9]+)$`)

// Dial opens a connection, whose reads end with ctx.
func (d *Dialer) Dial(ctx context.Context, purpose Purpose) (*Conn, error) {
	bufferSize := 64 << 10
	// The WAL stream commits what one read brings, so it gets a larger buffer. A feed's stream sets its own.
	if purpose == ForWAL || purpose == ForMirror {
		bufferSize = 1 << 20
	}
	if (purpose == ForControl || purpose == ForSlotSync) && d.target.Mode != Physical {
		// Without an empty search_path, whoever can write to a schema in it could have code run as the relay's role.
		target := d.target
		target.Settings = map[string]string{}
		maps.Copy(target.Settings, d.target.Settings)
		target.Settings["search_path"] = ""
		d = d.To(target)
	}
	conn, err := d.identified(purpose).dial(ctx, string(d.name)+string(purpose), bufferSize)
	if err == nil && d.compresses && purpose.streams() && conn.Relay() {
		conn.askForCompression()
	}
	return conn, err
}

// DialTunnel opens a connection that stands for a client's, under the client's own
// application_name unless that could pass for the relay's.
func (d *Dialer) DialTunnel(ctx context.Context, applicationName string) (*Conn, error) {
	if d.target.Mode != Ordinary && strings.EqualFold(applicationName, string(d.name)) {
		return d.Dial(ctx, forTunnel)
	}
	return d.identified(forTunnel).dial(ctx, applicationName, 64<<10)
}

// StandInTimeout is the wal_sender_timeout of a stand-in. One whose link has failed has no vote after that long.
const StandInTimeout = 10 * time.Second

// DialStandIn opens a physical replication connection under a consumer's application_name.
// It does not identify itself as a relay, so an upstream relay takes it for that consumer.
func (d *Dialer) DialStandIn(ctx context.Context, applicationName string) (*Conn, error) {
	settings := map[string]string{
		"wal_sender_timeout": fmt.Sprint(StandInTimeout.Milliseconds()), "application_name": applicationName,
		PeerSetting: string(StandInPeer),
	}
	return d.To(Target{Mode: Physical, Settings: settings}).dial(ctx, applicationName, 64<<10)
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
	for {
		conn, err := d.connect(ctx, config, bufferSize)
		again := d.madeRoomAfter(ctx, err)
		if !again {
			return conn, err
		}
	}
}
