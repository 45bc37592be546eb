package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// Setting describes one setting.
type Setting struct {
	// Key is its dotted name in the file.
	Key string
	// Flag is its name on the command line, without the dashes.
	Flag string
	// Default is empty if there is none, or if Help describes it.
	Default string
	Help    string

	list bool // It takes an array in the file, and commas elsewhere.
	set  func(c *Config, value string) error
}

// Env returns the name of the setting's environment variable.
func (s Setting) Env() string {
	return "WALRELAY_" + strings.ToUpper(strings.ReplaceAll(s.Flag, "-", "_"))
}

// Settings returns every setting.
func Settings() []Setting { return slices.Clone(settings) }

const (
	// maxNameLen leaves room for suffixes within PostgreSQL's 63 characters.
	maxNameLen = 48
	// minSpoolSize is above what an empty spool takes for Pebble's logs.
	minSpoolSize = 64 << 20
	minTimeout   = 100 * time.Millisecond
	maxCount     = 100_000
)

var settings = []Setting{
	{
		Key: "name", Flag: "name", Default: "walrelay", Help: "application_name and slot name on the upstream",
		set: into(parseName, func(c *Config) *protocol.SlotName { return &c.Name }),
	},
	{
		Key: "data_dir", Flag: "data-dir", Help: "directory of the spool and the admin socket",
		set: into(parseText, func(c *Config) *string { return &c.DataDir }),
	},
	{
		Key: "listen", Flag: "listen", Default: "127.0.0.1:6543", Help: "loopback address and port for consumers",
		set: into(parseListen, func(c *Config) *string { return &c.Listen }),
	},
	{
		Key: "upstream.conninfo", Flag: "upstream", Help: "libpq connection string or URI of the upstream",
		set: into(parseText, func(c *Config) *string { return &c.Upstream.Conninfo }),
	},
	{
		Key: "upstream.ack", Flag: "upstream-ack", Default: "spool", Help: "what moves the upstream slot: spool or downstream",
		set: into(oneOf(feedback.AckSpool, feedback.AckDownstream), func(c *Config) *feedback.AckMode { return &c.Upstream.Ack }),
	},
	{
		Key: "upstream.ack_slots", Flag: "upstream-ack-slots", list: true,
		Help: "the only slots that count for positions (default: every consumer)",
		set:  into(parseSlotNames, func(c *Config) *[]protocol.SlotName { return &c.Upstream.AckSlots }),
	},
	{
		Key: "upstream.take_over", Flag: "upstream-take-over", Default: "true",
		Help: "move a consumer's slot from the upstream into the relay",
		set:  into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.TakeOver }),
	},
	{
		Key: "upstream.physical", Flag: "upstream-physical", Default: "true",
		Help: "stream WAL; false makes a hub for logical replication only",
		set:  into(units.ParseBool, func(c *Config) *bool { return &c.Upstream.Physical }),
	},
	{
		Key: "upstream.timeout", Flag: "upstream-timeout",
		Help: "reconnect after this much silence (default: the upstream's wal_sender_timeout)",
		set:  into(parseTimeout, func(c *Config) *time.Duration { return &c.Upstream.Timeout }),
	},
	{
		Key: "consumer.timeout", Flag: "consumer-timeout",
		Help: "disconnect a consumer after this much silence (default: the upstream's wal_sender_timeout)",
		set:  into(parseTimeout, func(c *Config) *time.Duration { return &c.Consumer.Timeout }),
	},
	{
		Key: "consumer.max_connections", Flag: "consumer-max-connections", Default: "2000", Help: "most client connections at once",
		set: into(parseCount, func(c *Config) *int { return &c.Consumer.MaxConnections }),
	},
	{
		Key: "spool.max_size", Flag: "spool-max-size", Help: "size limit of the spool (default: 80% of what the volume can give)",
		set: into(parseSpoolSize, func(c *Config) *uint64 { return &c.Spool.MaxSize }),
	},
	{
		Key: "spool.retain", Flag: "spool-retain", Default: "1h", Help: "how long to keep WAL that no slot needs",
		set: into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Spool.Retain }),
	},
	{
		Key: "spool.when_full", Flag: "spool-when-full", Default: "wait", Help: "when slots hold the spool at its limit: wait or evict",
		set: into(oneOf(Wait, Evict), func(c *Config) *WhenFull { return &c.Spool.WhenFull }),
	},
	{
		Key: "feedback.xmin_timeout", Flag: "feedback-xmin-timeout", Default: "1h",
		Help: "let go of a disconnected slot's xmin after this long; 0 never does",
		set:  into(units.ParseDuration, func(c *Config) *time.Duration { return &c.Feedback.XminTimeout }),
	},
	{
		Key: "failover.wait_for", Flag: "failover-wait-for", list: true,
		Help: "physical slots whose standbys must have a change before a logical consumer gets it",
		set:  into(parseSlotNames, func(c *Config) *[]protocol.SlotName { return &c.Failover.Slots }),
	},
	{
		Key: "failover.wait_for_any", Flag: "failover-wait-for-any", Help: "how many of those slots are enough (default: all)",
		set: into(parseCount, func(c *Config) *int { return &c.Failover.Any }),
	},
	{
		Key: "mirror.of", Flag: "mirror-of", Help: "connection string of the relay that this one copies, until walrelay mirror promote",
		set: into(parseText, func(c *Config) *string { return &c.Mirror.Of }),
	},
	{
		Key: "mirror.wait_for", Flag: "mirror-wait-for", Help: "name of the mirror that acknowledgements wait for",
		set: into(parseName, func(c *Config) *protocol.SlotName { return &c.Mirror.WaitFor }),
	},
	{
		Key: "auth.method", Flag: "auth", Default: "scram-sha-256", Help: "how clients log in: scram-sha-256 or trust",
		set: into(oneOf(SCRAM, Trust), func(c *Config) *AuthMethod { return &c.Auth.Method }),
	},
	{
		Key: "log.format", Flag: "log-format", Default: "console", Help: "console or json",
		set: into(oneOf(Console, JSON), func(c *Config) *LogFormat { return &c.Log.Format }),
	},
	{
		Key: "log.level", Flag: "log-level", Default: "info", Help: "debug, info, warn or error",
		set: func(c *Config, value string) error {
			level, err := oneOf("debug", "info", "warn", "error")(value)
			if err != nil {
				return err
			}
			return c.Log.Level.Set(level)
		},
	},
}

// into joins a parser to the field that takes its result.
func into[T any](parse func(string) (T, error), field func(*Config) *T) func(*Config, string) error {
	return func(c *Config, value string) (err error) {
		*field(c), err = parse(value)
		return err
	}
}

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return func(value string) (T, error) {
		if choice := T(strings.ToLower(value)); slices.Contains(choices, choice) {
			return choice, nil
		}
		if near := nearest(value, names); near != "" {
			return "", fmt.Errorf("invalid value %q; did you mean %q?", value, near)
		}
		return "", fmt.Errorf("invalid value %q; use one of: %s", value, strings.Join(names, ", "))
	}
}

func parseText(value string) (string, error) {
	if value == "" {
		return "", errors.New("the value is empty")
	}
	return value, nil
}

func parseName(value string) (protocol.SlotName, error) {
	if name := protocol.SlotName(value); name.Validate() == nil && len(name) <= maxNameLen {
		return name, nil
	}
	return "", fmt.Errorf("invalid name %q; use 1 to %d lower-case letters, digits and underscores", value, maxNameLen)
}

func parseSlotNames(value string) (names []protocol.SlotName, err error) {
	if value == "" {
		return nil, nil
	}
	for item := range strings.SplitSeq(value, ",") {
		name := protocol.SlotName(strings.TrimSpace(item))
		if err := name.Validate(); err != nil {
			return nil, fmt.Errorf("%w; use lower-case letters, digits and underscores", err)
		}
		names = append(names, name)
	}
	return names, nil
}

func parseListen(value string) (string, error) {
	host, port, err := net.SplitHostPort(value)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", fmt.Errorf("invalid address %q; write a host and a port, as in \"127.0.0.1:6543\"", value)
	}
	if addr, _ := netip.ParseAddr(host); host != "localhost" && !addr.IsLoopback() {
		return "", fmt.Errorf("%q is not a loopback address; the relay has no TLS or host rules for clients, "+
			"so it would bypass the upstream's pg_hba.conf; use \"127.0.0.1:%s\"", value, port)
	}
	return value, nil
}

func parseTimeout(value string) (time.Duration, error) {
	d, err := units.ParseDuration(value)
	if err == nil && d < minTimeout {
		return 0, fmt.Errorf("%q is too short; use at least %s, or leave it out to go by the upstream", value, minTimeout)
	}
	return d, err
}

func parseCount(value string) (int, error) {
	n, err := strconv.Atoi(value)
	if err != nil || n < 1 || n > maxCount {
		return 0, fmt.Errorf("invalid value %q; use a whole number from 1 to %d", value, maxCount)
	}
	return n, nil
}

func parseSpoolSize(value string) (uint64, error) {
	size, err := units.ParseSize(value)
	if err == nil && size < minSpoolSize {
		return 0, fmt.Errorf("%q is too small; use at least %dMB", value, minSpoolSize>>20)
	}
	return size, err
}
