// Package config reads the relay's settings: flags over environment over a TOML
// file over defaults. One table describes every setting, so the three sources accept
// the same values and give the same errors. No error repeats a connection string.
package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Config has the relay's settings, parsed and checked.
type Config struct {
	// Name is the application_name of the WAL connection and the name of its slot.
	Name    protocol.SlotName
	DataDir string
	Listen  string
	// SocketDir, if set, gets a Unix socket for consumers, named for Listen's port as libpq expects.
	SocketDir string
	// HTTP is the address of the metrics and the status page, or empty for none.
	HTTP string
	// MaxMemory is the budget for the whole process. Zero means 512MB, or less in a small control group.
	MaxMemory uint64
	TLS       TLS
	Upstream  Upstream
	Consumer  Consumer
	Spool     Spool
	Archive   Archive
	Feedback  Feedback
	Auth      Auth
	Log       Log
	Failover  feedback.WaitFor
	// CopySlots is failover.copy_slots: the relay keeps its own slots on the standbys among the upstream's hosts.
	CopySlots bool
	Mirror    Mirror
	// Slots and Standbys come only from the file.
	Slots    []SlotRule
	Standbys []Standby
	// File is the path of the config file, or empty if there is none.
	File string
}

// Upstream is the [upstream] table.
type Upstream struct {
	Conninfo string
	Ack      feedback.AckMode
	// AckSlots, if not empty, are the only slots whose positions count for acknowledgements.
	AckSlots []protocol.SlotName
	// Margin is how long a feed's upstream slot waits for a consumer. With zero, no backlog can be decoded again.
	Margin   time.Duration
	TakeOver bool
	// Share lets slots with different keys share a feed.
	Share bool
	// Compress has the relay ask another relay, upstream or of its pair, to compress WAL and feeds.
	Compress bool
	// Ledger has the relay keep a list of its slots on the upstream, for walrelay recover.
	Ledger bool
	// Physical is false for a relay that takes no WAL.
	Physical bool
	// Timeout is how long the upstream may be silent. Zero means the upstream's wal_sender_timeout.
	Timeout time.Duration
}

// Consumer is the [consumer] table.
type Consumer struct {
	// Timeout is how long a consumer may be silent. Zero means the upstream's wal_sender_timeout.
	Timeout        time.Duration
	MaxConnections int
}

// Spool is the [spool] table.
type Spool struct {
	// MaxSize is the spool's size limit. Zero means 80% of what the volume can give.
	MaxSize uint64
	// Retain is how long WAL that no slot needs is kept. With zero, a consumer without a slot may find its WAL gone.
	Retain time.Duration
	// WhenFull is for the slots whose rules do not say.
	WhenFull feedback.WhenFull
}

// Feedback is the [feedback] table.
type Feedback struct {
	// XminTimeout is how long a disconnected slot keeps its xmin. With zero, an abandoned slot holds back VACUUM for ever.
	XminTimeout time.Duration
}

// Mirror is the [mirror] table.
type Mirror struct {
	// Of is the connection string of the relay that this one copies until it is promoted, and after it was replaced. It
	// may list both relays of a pair.
	Of string
	// WaitFor names the mirror that acknowledgements wait for. If it is empty, a mirror can lack data that this relay has
	// acknowledged.
	WaitFor protocol.SlotName
	// PromoteAfter is how long the first relay must be gone before a mirror promotes itself. With zero, nothing is served
	// until an operator acts.
	PromoteAfter time.Duration
}

// Shared reports whether these are settings that both relays of a pair run from. The upstream then decides which is
// the first, and the other is called WaitFor.
func (m Mirror) Shared() bool { return m.Of != "" && m.WaitFor != "" && m.PromoteAfter > 0 }

// AuthMethod says how clients prove who they are.
type AuthMethod string

const (
	// SCRAM admits the role and password of the upstream connection.
	SCRAM AuthMethod = "scram-sha-256"
	// Trust asks for no password.
	Trust AuthMethod = "trust"
)

// Auth is the [auth] table.
type Auth struct {
	Method AuthMethod
	// UsersFile lists further roles that may log in, beside that of the upstream connection, in PgBouncer's format.
	UsersFile string
	// HBAFile has pg_hba.conf rules, which replace Method. Without it, only clients on this machine can connect.
	HBAFile string
	// Timeout is how long a client may take to log in.
	Timeout time.Duration
}

// TLS is the [tls] table, which is for the consumers' connections. Without CertFile, those are not encrypted.
type TLS struct {
	CertFile, KeyFile string
	// CAFile has the authorities of client certificates, and CRLFile the certificates that they have revoked.
	CAFile, CRLFile string
	// MinVersion is a version constant of crypto/tls.
	MinVersion uint16
}

// LogFormat is the encoding of log lines.
type LogFormat string

// The log formats.
const (
	Console LogFormat = "console"
	JSON    LogFormat = "json"
)

// Log is the [log] table.
type Log struct {
	Format LogFormat
	Level  zapcore.Level
}

// Sources are where settings come from.
type Sources struct {
	// File is the path of a TOML file. If it is empty, the file that WALRELAY_CONFIG names is read, if any.
	File string
	// Getenv looks up an environment variable. An empty variable counts as unset.
	Getenv func(string) string
	// Flags has the value of each flag that was given, by Setting.Flag.
	Flags map[string]string
}

// Load reads and checks the settings. Only the data directory is required.
func Load(sources Sources) (*Config, error) {
	c, err := read(sources)
	if err != nil {
		return nil, err
	}
	if c.DataDir == "" {
		return nil, errors.New("no data directory: give --data-dir, WALRELAY_DATA_DIR or data_dir in the config file")
	}
	return c, c.check()
}

// LoadArchive reads the settings, for a command that uses only the archive.
func LoadArchive(sources Sources) (Archive, error) {
	c, err := read(sources)
	if err != nil {
		return Archive{}, err
	}
	return c.Archive, nil
}

func read(sources Sources) (*Config, error) {
	c := &Config{}
	for _, s := range settings {
		if s.Default != "" {
			if err := s.apply(c, s.Default, ""); err != nil {
				return nil, fmt.Errorf("default of %s: %w", s.Key, err)
			}
		}
	}
	if sources.File == "" {
		sources.File = sources.Getenv("WALRELAY_CONFIG")
	}
	if sources.File != "" {
		c.File = sources.File
		if err := c.loadFile(sources.File); err != nil {
			return nil, err
		}
	}
	for _, s := range settings {
		origin := "--" + s.Flag
		value, given := sources.Flags[s.Flag]
		if !given {
			origin, value = s.Env(), sources.Getenv(s.Env())
		}
		if given || value != "" {
			if err := s.apply(c, strings.TrimSpace(value), ""); err != nil {
				return nil, fmt.Errorf("%s: %w", origin, err)
			}
		}
	}
	return c, nil
}

// check refuses settings that contradict each other.
func (c *Config) check() error {
	switch waitFor := c.Failover; {
	case len(slices.Compact(slices.Sorted(slices.Values(waitFor.Slots)))) < len(waitFor.Slots):
		return errors.New("failover.wait_for names a slot twice")
	case slices.Contains(waitFor.Slots, c.Name):
		return fmt.Errorf("failover.wait_for names %q, the relay's own slot; "+
			"name the slots of the standbys that may be promoted", c.Name)
	case waitFor.Any > len(waitFor.Slots):
		return fmt.Errorf("failover.wait_for_any is %d, and failover.wait_for names only %d slots",
			waitFor.Any, len(waitFor.Slots))
	case c.Archive.URL.Bucket == "" && c.Archive.Endpoint+c.Archive.Region != "":
		return errors.New("archive.endpoint and archive.region need an archive.url that begins with s3://")
	case c.Mirror.WaitFor == c.Name:
		return fmt.Errorf("mirror.wait_for names %q, which is this relay; give the mirror a name of its own", c.Name)
	}
	return c.checkAccess()
}

func (c *Config) checkAccess() error {
	switch {
	case (c.TLS.CertFile == "") != (c.TLS.KeyFile == ""):
		return errors.New("tls.cert_file and tls.key_file go together; set both, or neither")
	case c.TLS.CAFile != "" && c.TLS.CertFile == "":
		return errors.New("tls.ca_file needs tls.cert_file and tls.key_file")
	case c.TLS.CRLFile != "" && c.TLS.CAFile == "":
		return errors.New("tls.crl_file needs tls.ca_file")
	case c.Auth.HBAFile != "" && c.Auth.Method == Trust:
		return errors.New("auth.method is trust, and auth.hba_file is set; " +
			"leave the former out, and choose each line's method in the file")
	case c.Auth.HBAFile == "" && !isLoopback(c.Listen):
		return fmt.Errorf("listen is %q, which is not a loopback address, and auth.hba_file is not set; "+
			"the upstream sees only the relay's address, so the relay needs rules of its own", c.Listen)
	}
	return nil
}
