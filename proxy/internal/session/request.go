package session

import (
	"cmp"
	"regexp"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// maxNameLen is where PostgreSQL cuts a role or an application_name.
const maxNameLen = 63

// request is what a start-up message asks for.
type request struct {
	role            string
	physical        bool
	applicationName string
	clientEncoding  string
	// timeout is nil unless the client sets wal_sender_timeout.
	timeout *time.Duration
}

// timeoutOption finds wal_sender_timeout among the command-line options in "options".
var timeoutOption = regexp.MustCompile(`(?i)(?:^|\s)(?:-c\s*|--)wal[_-]sender[_-]timeout=((?:\\.|\S)*)`)

func readRequest(parameters map[string]string) (r request, err error) {
	r = request{
		role:            cut(parameters["user"]),
		applicationName: printable(parameters["application_name"]),
		clientEncoding:  printable(parameters["client_encoding"]),
	}
	if r.role == "" {
		return r, protocol.Fatalf(protocol.InvalidAuthorization, "no PostgreSQL user name specified in startup packet")
	}
	if mode := cmp.Or(parameters["replication"], "false"); mode != "database" {
		if r.physical, err = units.ParseBool(mode); err != nil {
			return r, invalidParameter("replication", mode).WithHint(`Valid values are: "false", 0, "true", 1, "database".`)
		}
	}
	value, given := parameters["wal_sender_timeout"]
	if found := timeoutOption.FindAllStringSubmatch(parameters["options"], -1); !given && found != nil {
		value, given = strings.ReplaceAll(found[len(found)-1][1], `\`, ""), true
	}
	if given {
		timeout, err := units.ParseMilliseconds(value)
		if err != nil {
			return r, invalidParameter("wal_sender_timeout", value)
		}
		r.timeout = &timeout
	}
	return r, nil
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
