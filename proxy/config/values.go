package config

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

const (
	// maxNameLen leaves room for suffixes within PostgreSQL's 63 characters.
	maxNameLen = 48
	// minSpoolSize is more than the space that Pebble's logs take in an empty spool.
	minSpoolSize = 64 << 20
	minTimeout   = 100 * time.Millisecond
	// maxLoginTimeout is the most that PostgreSQL allows for authentication_timeout.
	maxLoginTimeout = 10 * time.Minute
	maxCount        = 100_000
)

// field is a setting's place in a Config.
type field struct {
	// apply parses a value and stores it in c. A relative path is resolved against dir, unless that is empty.
	apply func(c *Config, value, dir string) error
	same  func(a, b *Config) bool
	copy  func(to, from *Config)
}

// into returns a field that parses its value with parse, and stores it where at points.
func into[T any](parse func(string) (T, error), at func(*Config) *T) field {
	return field{
		apply: func(c *Config, value, _ string) (err error) { *at(c), err = parse(value); return err },
		same:  func(a, b *Config) bool { return reflect.DeepEqual(*at(a), *at(b)) },
		copy:  func(to, from *Config) { *at(to) = *at(from) },
	}
}

// pathInto returns a field for the path of a file or directory.
func pathInto(at func(*Config) *string) field {
	f := into(parseText, at)
	f.apply = func(c *Config, value, dir string) (err error) {
		*at(c), err = parseText(value)
		if dir != "" && !filepath.IsAbs(value) {
			*at(c) = filepath.Join(dir, value)
		}
		return err
	}
	return f
}

func parseLevel(value string) (zapcore.Level, error) {
	name, err := oneOf("debug", "info", "warn", "error")(value)
	if err != nil {
		return 0, err
	}
	return zapcore.ParseLevel(name)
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

func parseAddress(value string) (string, error) {
	host, port, err := net.SplitHostPort(value)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", fmt.Errorf("invalid address %q; write a host and a port, as in \"127.0.0.1:6543\"", value)
	}
	if host == "*" { // As in listen_addresses.
		return ":" + port, nil
	}
	return value, nil
}

func isLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	addr, _ := netip.ParseAddr(host)
	return host == "localhost" || addr.IsLoopback()
}

func parseTLSVersion(value string) (uint16, error) {
	switch strings.TrimPrefix(strings.ToLower(value), "tlsv") {
	case "1.2":
		return tls.VersionTLS12, nil
	case "1.3":
		return tls.VersionTLS13, nil
	}
	return 0, fmt.Errorf("invalid value %q; use TLSv1.2 or TLSv1.3", value)
}

func parseLoginTimeout(value string) (time.Duration, error) {
	d, err := units.ParseDuration(value)
	if err == nil && (d < minTimeout || d > maxLoginTimeout) {
		return 0, fmt.Errorf("invalid value %q; use from %s to 10min", value, minTimeout)
	}
	return d, err
}

func parseTimeout(value string) (time.Duration, error) {
	d, err := units.ParseDuration(value)
	if err == nil && d < minTimeout {
		return 0, fmt.Errorf("%q is too short; use at least %s, or leave it out to go by the upstream", value, minTimeout)
	}
	return d, err
}

// minPromoteAfter is well above the second between two polls of a mirror.
const minPromoteAfter, maxPromoteAfter = 3 * time.Second, 24 * time.Hour

func parsePromoteAfter(value string) (time.Duration, error) {
	d, err := units.ParseDuration(value)
	if err == nil && d != 0 && (d < minPromoteAfter || d > maxPromoteAfter) {
		return 0, fmt.Errorf("invalid value %q; use from %s to 24h, or 0 for never", value, minPromoteAfter)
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

// sizeFrom returns a parser of sizes that refuses those below least.
func sizeFrom(least uint64) func(string) (uint64, error) {
	return func(value string) (uint64, error) {
		size, err := units.ParseSize(value)
		if err == nil && size < least {
			return 0, fmt.Errorf("%q is too small; use at least %dMB", value, least>>20)
		}
		return size, err
	}
}
