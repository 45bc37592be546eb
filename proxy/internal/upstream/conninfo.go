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
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// parseConninfo reads a connection string as libpq does for a replication client.
// pgconn does most of that. It takes the keywords that it does not know for server
// settings, though, and among them are some that pg_basebackup -R writes.
//
// wantsPrimary says that target_session_attrs is left out, or asks for a primary.
func parseConninfo(conninfo string) (config *pgconn.Config, wantsPrimary bool, err error) {
	if config, err = parseForReplication(conninfo); err != nil {
		return nil, false, err
	}
	// pgconn would take any certificate that a public authority has issued, to anyone.
	if slices.ContainsFunc(attempts(config), func(host *pgconn.FallbackConfig) bool {
		return host.TLSConfig != nil && host.TLSConfig.VerifyPeerCertificate != nil && host.TLSConfig.RootCAs == nil
	}) {
		return nil, false, errNoRoot
	}
	check := config.ValidateConnect
	config.ValidateConnect = validateWithoutSQL(check)
	return config, check == nil && !wantsAny.MatchString(conninfo) && os.Getenv("PGTARGETSESSIONATTRS") != "any" ||
		sameCheck(check, pgconn.ValidateConnectTargetSessionAttrsPrimary) || sameCheck(check, pgconn.ValidateConnectTargetSessionAttrsReadWrite), nil
}

var errNoRoot = errors.New("sslmode=verify-ca needs the authority's certificate, in sslrootcert or ~/.postgresql/root.crt")

// passfileError says why the password file cannot be read, of which pgconn says nothing. The default one need not exist.
// It does not see a path that a service file gives.
func passfileError(conninfo string) error {
	// Nor does pgconn tell the path, but it keeps the value of a keyword that it does not know.
	config, err := pgconn.ParseConfig(strings.ReplaceAll(conninfo, "passfile", "pass_file"))
	if err != nil {
		return nil //nolint:nilerr // The word was part of another path.
	}
	named := cmp.Or(strings.ReplaceAll(config.RuntimeParams["pass_file"], "pass_file", "passfile"), os.Getenv("PGPASSFILE"))
	home, _ := os.UserHomeDir()
	if _, err = textfile.Read(cmp.Or(named, filepath.Join(home, ".pgpass"))); named == "" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if file, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return withSafePath(file)
	}
	return err
}

// withSafePath leaves out a path that may be a password: a keyword without a value takes the next setting for one.
func withSafePath(err *fs.PathError) error {
	if strings.Contains(err.Path, "=") {
		return &fs.PathError{Op: err.Op, Path: `a path with "=" in it`, Err: err.Err}
	}
	return err
}

// wantsAny is for pgconn, which does not tell that from no setting.
var wantsAny = regexp.MustCompile(`target_session_attrs\s*=\s*'?any\b`)

func sameCheck(a, b pgconn.ValidateConnectFunc) bool {
	return reflect.ValueOf(a).Pointer() == reflect.ValueOf(b).Pointer()
}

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

func override(conninfo, keyword, value string) string {
	switch {
	case !strings.HasPrefix(conninfo, "postgres://") && !strings.HasPrefix(conninfo, "postgresql://"):
		// A last keyword without a value would take what follows as its value.
		if emptyLastValue.MatchString(conninfo) {
			conninfo += "''"
		}
		return fmt.Sprintf("%s %s='%s'", conninfo, keyword, value)
	case strings.Contains(conninfo, "?"):
		return strings.TrimSuffix(conninfo, "&") + "&" + keyword + "=" + url.QueryEscape(value)
	}
	return conninfo + "?" + keyword + "=" + url.QueryEscape(value)
}

var (
	emptyLastValue = regexp.MustCompile(`(^|\s)[a-z_]+\s*=\s*$`)
	quotedText     = regexp.MustCompile(`"(\\.|[^"\\])*"`)
)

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
	bare := *parseErr
	bare.ConnString = ""
	return errors.New(quotedText.ReplaceAllString(strings.TrimPrefix(bare.Error(), "cannot parse ``: "), `"..."`))
}

var tlsVersions = map[string]uint16{
	"": 0, "TLSv1": tls.VersionTLS10, "TLSv1.1": tls.VersionTLS11, "TLSv1.2": tls.VersionTLS12, "TLSv1.3": tls.VersionTLS13,
}

// applyKeyword handles a keyword that pgconn left over. One that would tighten
// security is never ignored.
func applyKeyword(config *pgconn.Config, keyword, value string) error {
	switch keyword {
	case "options", "hostaddr", "application_name", "fallback_application_name", "replication", "client_encoding", "timezone",
		"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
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
			// It may be the rest of a password.
			return errors.New("invalid connection option; put a value that has spaces in single quotes")
		}
		return fmt.Errorf("invalid connection option %q", keyword)
	}
	return fmt.Errorf("connection option %s=%s is not supported", keyword, value)
}

var errOtherKind = errors.New("server does not match target_session_attrs, which for a list of hosts is primary")

// validateWithoutSQL replaces pgconn's checks for target_session_attrs. They run
// SQL, which a physical connection rejects; libpq goes by the reported parameters.
func validateWithoutSQL(check pgconn.ValidateConnectFunc) pgconn.ValidateConnectFunc {
	is := func(other pgconn.ValidateConnectFunc) bool { return sameCheck(check, other) }
	return func(_ context.Context, conn *pgconn.PgConn) error {
		standby := conn.ParameterStatus("in_hot_standby") == "on"
		readOnly := standby || conn.ParameterStatus("default_transaction_read_only") == "on"
		if is(pgconn.ValidateConnectTargetSessionAttrsPrimary) && standby ||
			is(pgconn.ValidateConnectTargetSessionAttrsStandby) && !standby ||
			is(pgconn.ValidateConnectTargetSessionAttrsReadWrite) && readOnly ||
			is(pgconn.ValidateConnectTargetSessionAttrsReadOnly) && !readOnly {
			return errOtherKind
		}
		return nil
	}
}
