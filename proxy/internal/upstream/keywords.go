package upstream

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jackc/pgservicefile"
)

// keywords are the values of libpq's connection keywords. pgconn acts on passfile, sslcert and target_session_attrs
// without telling their values, so the relay reads them too, by the rules in libpq's manual.
type keywords struct {
	// given has the keywords of the connection string, and service those of its entry in the service file.
	given, service map[string]string
	// serviceFile is the path of the file that service was read from.
	serviceFile string
}

// readKeywords reads a connection string that pgconn has accepted, and so does not check its syntax.
func readKeywords(conninfo string) (keywords, error) {
	k := keywords{given: splitConninfo(conninfo)}
	name, named := k.lookup("service", "PGSERVICE")
	if !named {
		return k, nil
	}
	path, found := k.lookup("servicefile", "PGSERVICEFILE")
	if !found {
		path = inHome(".pg_service.conf")
	}
	file, err := pgservicefile.ReadServicefile(path)
	if err != nil {
		return keywords{}, fmt.Errorf("read the service file: %w", err)
	}
	service, err := file.GetService(name)
	if err != nil {
		return keywords{}, fmt.Errorf("read the service file: %w", err)
	}
	k.service, k.serviceFile = service.Settings, path
	return k, nil
}

// lookup returns a keyword's value from the connection string, or else from the service file, or else from the
// environment variable. An empty variable counts as unset, but an empty keyword does not.
func (k keywords) lookup(keyword, variable string) (value string, found bool) {
	for _, values := range []map[string]string{k.given, k.service} {
		if value, found := values[keyword]; found {
			return value, true
		}
	}
	value = os.Getenv(variable)
	return value, value != ""
}

// passwordFiles returns the path of the password file, which need not exist, and that of the service file if the
// service has a password.
func (k keywords) passwordFiles() []string {
	passfile, named := k.lookup("passfile", "PGPASSFILE")
	if !named {
		passfile = inHome(".pgpass")
	}
	if k.service["password"] != "" {
		return []string{passfile, k.serviceFile}
	}
	return []string{passfile}
}

// inHome returns the path of one of libpq's default files, or "" if there is no home directory.
func inHome(name string) string {
	home, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	return filepath.Join(home, name)
}

var (
	// keywordAndValue matches keyword=value. The value is in single quotes, or else ends at white space.
	keywordAndValue = regexp.MustCompile(`(?s)([^=\s\v]+)[\s\v]*=[\s\v]*(?:'((?:\\.|[^'\\])*)'|((?:\\.?|[^\s\v\\])*))`)
	backslashEscape = regexp.MustCompile(`(?s)\\(.?)`)
	// uriQuery matches a URI up to the end of its query. A "?" in the user name or password does not begin the query.
	uriQuery = regexp.MustCompile(`(?s)^postgres(?:ql)?://(?:[^@/]*@)?[^?]*\??(.*)`)
)

func isURI(conninfo string) bool {
	return strings.HasPrefix(conninfo, "postgres://") || strings.HasPrefix(conninfo, "postgresql://")
}

// splitConninfo returns the last value of each keyword in a connection string. Of a URI it reads only the query.
func splitConninfo(conninfo string) map[string]string {
	values := map[string]string{}
	if !isURI(conninfo) {
		for _, match := range keywordAndValue.FindAllStringSubmatch(conninfo, -1) {
			values[match[1]] = backslashEscape.ReplaceAllString(match[2]+match[3], "$1")
		}
		return values
	}
	for pair := range strings.SplitSeq(uriQuery.FindStringSubmatch(conninfo)[1], "&") {
		if keyword, value, found := strings.Cut(pair, "="); found {
			values[decodeURIPart(keyword)] = decodeURIPart(value)
		}
	}
	return values
}

// joinedSetting matches a value without quotes in which a further setting follows a space that is not ASCII.
var joinedSetting = regexp.MustCompile(`^\S*?([^\P{Zs} ])[a-z_]+\s*=`)

// checkSeparators refuses settings with a no-break space or the like between them, as text from a web page may have.
// libpq takes them for one value, so a password could reach the log as part of a host's or a role's name.
func checkSeparators(conninfo string) error {
	if isURI(conninfo) {
		return nil
	}
	for _, at := range keywordAndValue.FindAllStringSubmatchIndex(conninfo, -1) {
		unquotedAt := at[6]
		if unquotedAt < 0 {
			continue
		}
		if match := joinedSetting.FindStringSubmatch(conninfo[unquotedAt:]); match != nil {
			return fmt.Errorf("%U stands between two settings; use a plain space, or single quotes if it is part of a value",
				[]rune(match[1])[0])
		}
	}
	return nil
}

// decodeURIPart undoes percent-encoding. For libpq a "+" is no space, and spaces around a part do not count.
func decodeURIPart(part string) string {
	decoded, _ := url.PathUnescape(strings.Trim(part, " ")) // pgconn has refused any malformed escape.
	return decoded
}

var emptyLastValue = regexp.MustCompile(`(^|\s)[a-z_]+\s*=\s*$`)

// override returns a connection string in which a keyword has another value. It appends the keyword, because the last
// occurrence counts. The value must need no escaping within single quotes.
func override(conninfo, keyword, value string) string {
	switch {
	case !isURI(conninfo):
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
