package session

import (
	"cmp"
	"maps"
	"regexp"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// maxNameLen is where PostgreSQL cuts a role, a database or an application_name.
const maxNameLen = 63

// request is what a start-up message asks for.
type request struct {
	role            string
	applicationName string
	// target has the start-up parameters as they came, and no database in Physical mode.
	target upstream.Target
	// settings are those parameters and the ones within "options", by lower-case name.
	settings map[string]string
	// timeout is nil unless the client sets wal_sender_timeout.
	timeout *time.Duration
}

func readRequest(parameters map[string]string) (r request, err error) {
	r.role = cut(parameters["user"])
	if r.role == "" {
		return r, protocol.Fatalf(protocol.InvalidAuthorization, "no PostgreSQL user name specified in startup packet")
	}
	database := cut(cmp.Or(parameters["database"], r.role))
	r.target = upstream.Target{Mode: upstream.Logical, Database: database, Settings: maps.Clone(parameters)}
	if mode := cmp.Or(parameters["replication"], "false"); mode != "database" {
		physical, err := units.ParseBool(mode)
		if err != nil {
			return r, invalidParameter("replication", mode).WithHint(`Valid values are: "false", 0, "true", 1, "database".`)
		}
		r.target.Mode = upstream.Ordinary
		if physical {
			r.target.Mode, r.target.Database = upstream.Physical, ""
		}
	}
	for _, name := range []string{"user", "database", "replication"} {
		delete(r.target.Settings, name)
	}

	r.settings = readOptions(parameters["options"])
	for name, value := range r.target.Settings {
		r.settings[strings.ToLower(name)] = value
	}
	r.applicationName = printable(r.settings["application_name"])
	// The tunnel sets it, and must not be overruled.
	maps.DeleteFunc(r.target.Settings, func(name, _ string) bool { return strings.EqualFold(name, "application_name") })
	if value, given := r.settings["wal_sender_timeout"]; given {
		timeout, err := units.ParseMilliseconds(value)
		if err != nil {
			return r, invalidParameter("wal_sender_timeout", value)
		}
		r.timeout = &timeout
	}
	return r, nil
}

var (
	optionWord   = regexp.MustCompile(`(?s)(\\.|[^\s\\])+`)
	optionEscape = regexp.MustCompile(`(?s)\\(.)`)
)

// readOptions returns the settings among a server's command-line options.
func readOptions(options string) map[string]string {
	settings, previous := map[string]string{}, ""
	for _, word := range optionWord.FindAllString(options, -1) {
		word = optionEscape.ReplaceAllString(word, "$1")
		setting := ""
		if previous == "-c" {
			setting = word
		} else if strings.HasPrefix(word, "-c") || strings.HasPrefix(word, "--") {
			setting = word[2:]
		}
		if name, value, found := strings.Cut(setting, "="); found {
			settings[strings.ToLower(strings.ReplaceAll(name, "-", "_"))] = value
		}
		previous = word
	}
	return settings
}

func invalidParameter(name, value string) *protocol.Error {
	return protocol.Fatalf(protocol.InvalidParameterValue, "invalid value for parameter %q: %q", name, value)
}

func cut(name string) string { return name[:min(len(name), maxNameLen)] }

// printable makes a name safe for a terminal, the way PostgreSQL 14 does.
func printable(name string) string {
	clean := []byte(cut(name))
	for i, b := range clean {
		if b < ' ' || b > '~' {
			clean[i] = '?'
		}
	}
	return string(clean)
}
