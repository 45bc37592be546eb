package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// source is a connection string that has been read. It is immutable once NewDialer has returned.
type source struct {
	*pgconn.Config
	conninfo string
	// wantsPrimary says that target_session_attrs is left out, or asks for a primary.
	wantsPrimary bool
	// clientCertFile is the path of sslcert, or "" if there is no client certificate.
	clientCertFile string
	// passfileErr says why the password file could not be read. It is nil if a password was found.
	passfileErr error
	// passwordFiles are the paths of the files that may have passwords for the connection string.
	passwordFiles []string
}

// parseConninfo reads a connection string as libpq does for a replication client.
// pgconn does most of that. It takes the keywords that it does not know for server
// settings, though, and among them are some that pg_basebackup -R writes.
func parseConninfo(conninfo string) (*source, error) {
	if err := checkSeparators(conninfo); err != nil {
		return nil, err
	}
	config, err := parseForReplication(conninfo)
	if err != nil {
		return nil, err
	}
	// Without a root certificate, pgconn would accept any certificate that a public authority has issued to anyone.
	if slices.ContainsFunc(attempts(config), func(attempt *pgconn.FallbackConfig) bool {
		return verifiesChainOnly(attempt) && attempt.TLSConfig.RootCAs == nil
	}) {
		return nil, errNoRoot
	}
	values, err := readKeywords(conninfo)
	if err != nil {
		return nil, err
	}
	kind, wantsPrimary := values.sessionKind()
	config.ValidateConnect = kind.validate
	s := &source{Config: config, conninfo: conninfo, wantsPrimary: wantsPrimary}
	s.clientCertFile, s.passwordFiles = values.clientCertFile(), values.passwordFiles()
	if config.Password == "" {
		s.passfileErr = values.passfileError()
	}
	return s, nil
}

var errNoRoot = errors.New(
	"sslmode=verify-ca needs the authority's certificate, in sslrootcert or ~/.postgresql/root.crt")

// passfileError says why the password file cannot be read, which pgconn does not report. The default file need not
// exist. A path in a service file is not looked at.
func (k keywords) passfileError() error {
	named := cmp.Or(k.given["passfile"], os.Getenv("PGPASSFILE"))
	_, err := textfile.Read(cmp.Or(named, inHome(".pgpass")))
	if named == "" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if file, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return withSafePath(file)
	}
	return err
}

// withSafePath hides a path that may hold a password. In "passfile= password=x" the keyword without a value takes the
// next setting as its value.
func withSafePath(err *fs.PathError) error {
	if strings.Contains(err.Path, "=") {
		return &fs.PathError{Op: err.Op, Path: `a path with "=" in it`, Err: err.Err}
	}
	return err
}

// parseForReplication has pgconn parse a connection string, and applies the keywords that pgconn does not know.
func parseForReplication(conninfo string) (*pgconn.Config, error) {
	config, err := pgconn.ParseConfig(conninfo)
	if err != nil {
		return nil, withoutSecrets(err)
	}
	hostaddr := cmp.Or(config.RuntimeParams["hostaddr"], os.Getenv("PGHOSTADDR"))
	if network, _ := pgconn.NetworkAddress(config.Host, config.Port); hostaddr != "" && network == "unix" {
		conninfo = override(conninfo, "host", hostaddr)
	}
	// A password file lists physical connections under the database "replication".
	physical, err := pgconn.ParseConfig(override(conninfo, "dbname", "replication"))
	if err != nil {
		return nil, withoutSecrets(err)
	}
	physical.Password, physical.Database = cmp.Or(physical.Password, config.Password), config.Database
	config = physical

	if hostaddr != "" {
		if _, err := netip.ParseAddr(hostaddr); err != nil {
			return nil, errors.New("hostaddr must be one numeric address")
		}
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{hostaddr}, nil }
	}
	for _, keyword := range slices.Sorted(maps.Keys(config.RuntimeParams)) {
		if err := applyKeyword(config, keyword, config.RuntimeParams[keyword]); err != nil {
			return nil, err
		}
	}
	maps.DeleteFunc(config.RuntimeParams, func(keyword, _ string) bool { return keyword != "options" })
	return config, nil
}

var quotedText = regexp.MustCompile(`"(\\.|[^"\\])*"`)

// withoutSecrets removes the connection string, and any piece of it, from an error:
// in a malformed one there is no telling which part is the password.
func withoutSecrets(err error) error {
	parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err)
	if !ok {
		return err
	}
	if file, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return withSafePath(file)
	}
	return errors.New(quotedText.ReplaceAllString(parseFailure(parseErr), `"..."`))
}

var tlsVersions = map[string]uint16{
	"":        0,
	"TLSv1":   tls.VersionTLS10,
	"TLSv1.1": tls.VersionTLS11,
	"TLSv1.2": tls.VersionTLS12,
	"TLSv1.3": tls.VersionTLS13,
}

// applyKeyword handles a keyword that pgconn left over. One that would tighten
// security is never ignored.
func applyKeyword(config *pgconn.Config, keyword, value string) error {
	switch keyword {
	case "options", "hostaddr", "application_name", "fallback_application_name", "replication", "client_encoding",
		"timezone", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
		"sslcompression", "gssdelegation", "gsslib", "load_balance_hosts":
		return nil
	case "gssencmode":
		if value != "require" {
			return nil
		}
	case "sslcrl", "sslcrldir", "requirepeer":
		if value == "" {
			return nil
		}
	case "ssl_min_protocol_version", "ssl_max_protocol_version":
		version, known := tlsVersions[value]
		if !known {
			return fmt.Errorf("invalid %s; use TLSv1.2 or TLSv1.3", keyword)
		}
		for _, host := range attempts(config) {
			switch {
			case host.TLSConfig == nil:
			case keyword == "ssl_min_protocol_version":
				host.TLSConfig.MinVersion = version
			default:
				host.TLSConfig.MaxVersion = version
			}
		}
		return nil
	default:
		if strings.Trim(keyword, "abcdefghijklmnopqrstuvwxyz_") != "" {
			// The keyword may be the rest of a password, so the error does not show it.
			return errors.New("invalid connection option; put a value that has spaces in single quotes")
		}
		return fmt.Errorf("invalid connection option %q", keyword)
	}
	return fmt.Errorf("connection option %s=%s is not supported", keyword, value)
}
