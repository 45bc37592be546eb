package config

import (
	"slices"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// Setting describes one setting.
type Setting struct {
	// Key is the setting's dotted name in the file.
	Key string
	// Flag is the setting's name on the command line, without the leading dashes.
	Flag string
	// Default is empty if there is none, or if Help describes it.
	Default string
	Help    string

	list   bool // The setting takes an array in the file, and commas elsewhere.
	reload bool // A running relay applies a new value at a reload.
	field
}

// Env returns the name of the setting's environment variable.
func (s Setting) Env() string {
	return "WALRELAY_" + strings.ToUpper(strings.ReplaceAll(s.Flag, "-", "_"))
}

// Settings returns every setting.
func Settings() []Setting { return slices.Clone(settings) }

var settings = []Setting{
	{
		Key: "name", Flag: "name", Default: "walrelay", Help: "application_name and slot name on the upstream",
		field: into(parseName, func(c *Config) *protocol.SlotName { return &c.Name }),
	},
	{
		Key: "data_dir", Flag: "data-dir", Help: "directory of the spool and the admin socket",
		field: pathInto(func(c *Config) *string { return &c.DataDir }),
	},
	{
		Key: "listen", Flag: "listen", Default: "127.0.0.1:6543",
		Help:  "address and port for consumers; beyond loopback it needs auth.hba_file",
		field: into(parseAddress, func(c *Config) *string { return &c.Listen }),
	},
	{
		Key: "unix_socket_directory", Flag: "unix-socket-directory",
		Help:  "directory of a Unix socket for consumers (default: none)",
		field: pathInto(func(c *Config) *string { return &c.SocketDir }),
	},
	{
		Key: "http", Flag: "http", Help: "address and port of the metrics and the status page (default: none)",
		field: into(parseAddress, func(c *Config) *string { return &c.HTTP }),
	},
	{
		Key: "max_memory", Flag: "max-memory",
		Help:  "memory for all feeds and consumers (default: 512MB, or 75% of a smaller cgroup limit)",
		field: into(sizeFrom(feedback.MinMemory), func(c *Config) *uint64 { return &c.MaxMemory }),
	},
	{
		Key: "upstream.conninfo", Flag: "upstream", Help: "libpq connection string or URI of the upstream",
		field: into(parseText, func(c *Config) *string { return &c.Upstream.Conninfo }), reload: true,
	},
	{
		Key: "upstream.ack", Flag: "upstream-ack", Default: "spool",
		Help: "what moves the upstream slot: spool or downstream",
		field: into(oneOf(feedback.AckSpool, feedback.AckDownstream),
			func(c *Config) *feedback.AckMode { return &c.Upstream.Ack }),
	},
	{
		Key: "upstream.ack_slots", Flag: "upstream-ack-slots", list: true,
		Help:  "the only slots that count for positions (default: every consumer)",
		field: into(parseSlotNames, func(c *Config) *[]protocol.SlotName { return &c.Upstream.AckSlots }),
	},
	{
		Key: "upstream.margin", Flag: "upstream-margin", Default: "1min",
		Help:  "how long a feed's upstream slot waits for a consumer, so that its backlog can be decoded again",
		field: into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Upstream.Margin }),
	},
	{
		Key: "upstream.take_over", Flag: "upstream-take-over", Default: "true",
		Help:  "move a consumer's slot from the upstream into the relay",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.TakeOver }),
	},
	{
		Key: "upstream.share", Flag: "upstream-share", Default: "true",
		Help:  "decode a database once for consumers with different publications",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.Share }),
	},
	{
		Key: "upstream.compress", Flag: "upstream-compress", Default: "true",
		Help:  "get WAL and feeds compressed from another relay, also as its mirror",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.Compress }),
	},
	{
		Key: "upstream.ledger", Flag: "upstream-ledger", Default: "true",
		Help:  "keep a list of the relay's slots on the upstream, for walrelay recover",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.Ledger }),
	},
	{
		Key: "upstream.physical", Flag: "upstream-physical", Default: "true",
		Help:  "stream WAL; false makes a hub for logical replication only",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.Physical }),
	},
	{
		Key: "upstream.timeout", Flag: "upstream-timeout",
		Help:  "reconnect after this much silence (default: the upstream's wal_sender_timeout)",
		field: into(parseTimeout, func(c *Config) *time.Duration { return &c.Upstream.Timeout }),
	},
	{
		Key: "consumer.timeout", Flag: "consumer-timeout",
		Help:  "disconnect a consumer after this much silence (default: the upstream's wal_sender_timeout)",
		field: into(parseTimeout, func(c *Config) *time.Duration { return &c.Consumer.Timeout }), reload: true,
	},
	{
		Key: "consumer.max_connections", Flag: "consumer-max-connections", Default: "2000",
		Help:  "most client connections at once",
		field: into(parseCount, func(c *Config) *int { return &c.Consumer.MaxConnections }), reload: true,
	},
	{
		Key: "spool.max_size", Flag: "spool-max-size",
		Help:  "size limit of the spool (default: 80% of what the volume can give)",
		field: into(sizeFrom(minSpoolSize), func(c *Config) *uint64 { return &c.Spool.MaxSize }), reload: true,
	},
	{
		Key: "spool.retain", Flag: "spool-retain", Default: "1h", Help: "how long to keep WAL that no slot needs",
		field: into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Spool.Retain }), reload: true,
	},
	{
		Key: "spool.when_full", Flag: "spool-when-full", Default: "wait",
		Help:  "what a slot does whose backlog no longer fits into the spool: wait or evict",
		field: into(ParseWhenFull, func(c *Config) *feedback.WhenFull { return &c.Spool.WhenFull }), reload: true,
	},
	{
		Key: "archive.url", Flag: "archive-url", Help: "s3://bucket/prefix or file:///directory (default: no archive)",
		field: into(ParseArchiveURL, func(c *Config) *ArchiveURL { return &c.Archive.URL }),
	},
	{
		Key: "archive.endpoint", Flag: "archive-endpoint", Help: "the S3 server (default: AWS_ENDPOINT_URL, or Amazon's)",
		field: into(ParseEndpoint, func(c *Config) *string { return &c.Archive.Endpoint }),
	},
	{
		Key: "archive.region", Flag: "archive-region",
		Help:  "the bucket's region (default: AWS_REGION, or the store's answer)",
		field: into(parseText, func(c *Config) *string { return &c.Archive.Region }),
	},
	{
		Key: "archive.retain", Flag: "archive-retain", Default: "7d", Help: "how long the archive keeps what no slot needs",
		field: into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Archive.Retain }), reload: true,
	},
	{
		Key: "feedback.xmin_timeout", Flag: "feedback-xmin-timeout", Default: "1h",
		Help:  "let go of a disconnected slot's xmin after this long; 0 never does",
		field: into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Feedback.XminTimeout }), reload: true,
	},
	{
		Key: "failover.wait_for", Flag: "failover-wait-for", list: true,
		Help:  "physical slots whose standbys must have a change before a logical consumer gets it",
		field: into(parseSlotNames, func(c *Config) *[]protocol.SlotName { return &c.Failover.Slots }), reload: true,
	},
	{
		Key: "failover.wait_for_any", Flag: "failover-wait-for-any",
		Help:  "how many of those slots are enough (default: all)",
		field: into(parseCount, func(c *Config) *int { return &c.Failover.Any }), reload: true,
	},
	{
		Key: "failover.copy_slots", Flag: "failover-copy-slots", Default: "true",
		Help:  "keep the relay's own slots on the standbys among the upstream's hosts",
		field: into(units.ParseBool, func(c *Config) *bool { return &c.CopySlots }),
	},
	{
		Key: "mirror.of", Flag: "mirror-of",
		Help:  "connection string of the relay that this one copies, or of both relays of a pair",
		field: into(parseText, func(c *Config) *string { return &c.Mirror.Of }), reload: true,
	},
	{
		Key: "mirror.wait_for", Flag: "mirror-wait-for", Help: "name of the mirror that acknowledgements wait for",
		field: into(parseName, func(c *Config) *protocol.SlotName { return &c.Mirror.WaitFor }), reload: true,
	},
	{
		Key: "mirror.promote_after", Flag: "mirror-promote-after",
		Help:  "how long the first relay must be gone before its mirror promotes itself (default: never)",
		field: into(parsePromoteAfter, func(c *Config) *time.Duration { return &c.Mirror.PromoteAfter }), reload: true,
	},
	{
		Key: "auth.method", Flag: "auth", Default: "scram-sha-256", Help: "how clients log in: scram-sha-256 or trust",
		field: into(oneOf(SCRAM, Trust), func(c *Config) *AuthMethod { return &c.Auth.Method }), reload: true,
	},
	{
		Key: "auth.users_file", Flag: "auth-users-file",
		Help:  "further roles and their SCRAM verifiers or passwords, in PgBouncer's format",
		field: pathInto(func(c *Config) *string { return &c.Auth.UsersFile }), reload: true,
	},
	{
		Key: "auth.hba_file", Flag: "auth-hba-file", Help: "who may connect from where, in the format of pg_hba.conf",
		field: pathInto(func(c *Config) *string { return &c.Auth.HBAFile }), reload: true,
	},
	{
		Key: "auth.timeout", Flag: "auth-timeout", Default: "1min", Help: "how long a client may take to log in",
		field: into(parseLoginTimeout, func(c *Config) *time.Duration { return &c.Auth.Timeout }), reload: true,
	},
	{
		Key: "tls.cert_file", Flag: "tls-cert-file",
		Help:  "the relay's certificate for consumers, then any intermediate ones, as PEM",
		field: pathInto(func(c *Config) *string { return &c.TLS.CertFile }), reload: true,
	},
	{
		Key: "tls.key_file", Flag: "tls-key-file", Help: "that certificate's private key, as PEM",
		field: pathInto(func(c *Config) *string { return &c.TLS.KeyFile }), reload: true,
	},
	{
		Key: "tls.ca_file", Flag: "tls-ca-file", Help: "the authorities of client certificates, as PEM",
		field: pathInto(func(c *Config) *string { return &c.TLS.CAFile }), reload: true,
	},
	{
		Key: "tls.crl_file", Flag: "tls-crl-file", Help: "their lists of revoked certificates, as PEM",
		field: pathInto(func(c *Config) *string { return &c.TLS.CRLFile }), reload: true,
	},
	{
		Key: "tls.min_version", Flag: "tls-min-version", Default: "TLSv1.2", Help: "TLSv1.2 or TLSv1.3",
		field: into(parseTLSVersion, func(c *Config) *uint16 { return &c.TLS.MinVersion }), reload: true,
	},
	{
		Key: "log.format", Flag: "log-format", Default: "console", Help: "console or json",
		field: into(oneOf(Console, JSON), func(c *Config) *LogFormat { return &c.Log.Format }),
	},
	{
		Key: "log.level", Flag: "log-level", Default: "info", Help: "debug, info, warn or error",
		field: into(parseLevel, func(c *Config) *zapcore.Level { return &c.Log.Level }), reload: true,
	},
}
