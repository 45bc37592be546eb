package auth

import (
	"encoding/hex"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Session describes a client's session on the upstream. Its maps must not be changed.
type Session struct {
	catalog.Profile
	// ConfigLoaded tells one load of the upstream's configuration from another. It is empty in an outage.
	ConfigLoaded string
	// DecodingRefused says that output_plugin_libraries keeps the session from using pgoutput.
	DecodingRefused bool
	// OpaquePlugins are the other plugins that the session is known to be allowed.
	OpaquePlugins []protocol.Plugin
	// Unknown says why these fields must not be used to choose a feed. If it is nil and there are no Settings, the login
	// was stored in format 1, which had none.
	Unknown error

	// pluginsUnseen says that the session has the server-wide output_plugin_libraries and may not read it, and that the
	// relay's working feeds prove nothing about that value. pluginsDiffer says that some role or database has a value of
	// its own.
	pluginsUnseen, pluginsDiffer bool
	// pluginsUntold says that a pluginTrial could not tell either, so DecodingRefused means nothing.
	pluginsUntold bool
}

// MayUse reports whether output_plugin_libraries lets the session use a plugin.
func (s Session) MayUse(plugin protocol.Plugin) bool {
	if plugin.Opaque() {
		return slices.Contains(s.OpaquePlugins, plugin)
	}
	return !s.DecodingRefused
}

// untold reports whether the upstream admitted the login but did not describe the session. An upstream relay may do
// so during an outage of its own.
func (s Session) untold() bool {
	return s.Settings == nil &&
		(s.Unknown == nil || feedback.JudgeLogin(protocol.CodeOf(s.Unknown)) == feedback.LoginUnanswered)
}

// The kinds of row in the answer to SessionQuery.
const (
	settingRow = "setting"
	schemaRow  = "schema"
	roleRow    = "role"
	loadedRow  = "loaded"
	// A pluginsRow has the session's output_plugin_libraries. If the session cannot find that out, an unseenRow says
	// that the server-wide value may forbid pgoutput even though a feed is streaming. Its value says whether some role
	// or database has a value of its own.
	pluginsRow = "plugins"
	unseenRow  = "unseen"
)

// SessionQuery has a session describe itself, in rows of a kind, a name and a value. The last two are in hex and in
// the database's encoding, as start-up settings are. It runs under the client's search_path, so every name is
// qualified. A relay recognizes this exact text and answers it itself, so that a downstream relay works during an
// outage.
//
// Most roles may not read output_plugin_libraries, but all can read what ALTER ROLE and ALTER DATABASE have set.
var SessionQuery = strings.NewReplacer(
	"{names}", strings.Join(feedback.ShapingSettings, ","),
	" = ", " OPERATOR(pg_catalog.=) ",
	" > ", " OPERATOR(pg_catalog.>) ",
	"::text", "::pg_catalog.text",
	"\n\t", " ",
).Replace(`WITH me AS (SELECT r.oid AS role, d.oid AS db FROM pg_catalog.pg_roles r, pg_catalog.pg_database d
	WHERE rolname = session_user AND datname = pg_catalog.current_database()),
	altered AS (SELECT setrole, setdatabase,
	pg_catalog.substr(c, pg_catalog.length('output_plugin_libraries=_')) AS libraries
	FROM pg_catalog.pg_db_role_setting, pg_catalog.unnest(setconfig) c
	WHERE pg_catalog.starts_with(c, 'output_plugin_libraries=')),
	plugins AS (SELECT COALESCE((SELECT setting FROM pg_catalog.pg_settings WHERE name = 'output_plugin_libraries'),
	(SELECT libraries FROM altered, me WHERE (setrole = role OR setrole = 0::pg_catalog.oid)
	AND (setdatabase = db OR setdatabase = 0::pg_catalog.oid)
	ORDER BY setrole DESC, setdatabase DESC LIMIT 1)) AS libraries),
	facts (kind, name, value) AS (
	SELECT 'setting', n, pg_catalog.current_setting(n) FROM pg_catalog.unnest('{{names}}'::text[]) n
	UNION ALL SELECT 'role', '', current_user::text
	UNION ALL SELECT 'loaded', '', pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.pg_conf_load_time()), 'hex')
	UNION ALL SELECT 'plugins', '', libraries FROM plugins WHERE libraries IS NOT NULL
	UNION ALL SELECT 'unseen', '', EXISTS (TABLE altered)::text FROM plugins WHERE libraries IS NULL
	AND (EXISTS (TABLE altered) OR pg_catalog.pg_conf_load_time() > pg_catalog.pg_postmaster_start_time())
	UNION ALL SELECT 'schema', nspname::text, pg_catalog.has_schema_privilege(oid, 'USAGE')::text
	FROM pg_catalog.pg_namespace
	WHERE pg_catalog.strpos(pg_catalog.lower(pg_catalog.current_setting('search_path')),
	pg_catalog.lower(nspname::text COLLATE pg_catalog."default")) > 0
	OR nspname = current_user OR nspname = ANY (SELECT rolname FROM pg_catalog.pg_roles r
	WHERE rolreplication OR rolsuper
	OR pg_catalog.pg_has_role(r.oid, pg_catalog.to_regrole('rds_replication')::pg_catalog.oid, 'USAGE')))
	SELECT kind, pg_catalog.encode(pg_catalog.convert_to(name, pg_catalog.getdatabaseencoding()), 'hex'),
	pg_catalog.encode(pg_catalog.convert_to(value, pg_catalog.getdatabaseencoding()), 'hex') FROM facts`)

var errMalformedSession = errors.New("the answer is malformed")

// With returns the session updated from the rows that SessionQuery returned. Fields that the rows say nothing about
// keep their values.
func (s Session) With(rows [][]string) (Session, error) {
	s.Settings, s.Schemas = nil, nil
	settings, schemas := map[string]string{}, map[string]bool{}
	opaque := protocol.OpaquePlugins // Without a row, the session has the value under which the relay's feeds stream.
	for _, row := range rows {
		if len(row) != 3 {
			return s, errMalformedSession
		}
		name, nameErr := hex.DecodeString(row[1])
		value, valueErr := hex.DecodeString(row[2])
		if nameErr != nil || valueErr != nil {
			return s, errMalformedSession
		}
		switch text := string(value); row[0] {
		case settingRow:
			settings[string(name)] = text
		case schemaRow:
			schemas[string(name)] = text == "true"
		case roleRow:
			s.Role = text
		case loadedRow:
			s.ConfigLoaded = text
		case pluginsRow:
			s.DecodingRefused, opaque = !feedback.ListsPlugin(text, plugin), feedback.ListedPlugins(text)
		case unseenRow:
			s.pluginsUnseen, s.pluginsDiffer = hasPluginsSetting(s.Parameters["server_version"]), text == "true"
			if s.pluginsUnseen {
				opaque = s.OpaquePlugins
			}
		}
	}
	s.OpaquePlugins = opaque
	if libraries, given := s.Given[pluginsSetting]; given && hasPluginsSetting(s.Parameters["server_version"]) {
		s.DecodingRefused, s.pluginsUnseen = !feedback.ListsPlugin(libraries, plugin), false
		s.OpaquePlugins = feedback.ListedPlugins(libraries)
	}
	if len(settings) > 0 {
		s.Settings = settings
	}
	if len(schemas) > 0 {
		s.Schemas = schemas
	}
	return s, nil
}

// Rows returns the rows with which the relay answers SessionQuery for this session.
func (s Session) Rows() (rows [][]string) {
	add := func(kind, name, value string) {
		rows = append(rows, []string{kind, hex.EncodeToString([]byte(name)), hex.EncodeToString([]byte(value))})
	}
	for _, name := range slices.Sorted(maps.Keys(s.Settings)) {
		add(settingRow, name, s.Settings[name])
	}
	for _, name := range slices.Sorted(maps.Keys(s.Schemas)) {
		add(schemaRow, name, strconv.FormatBool(s.Schemas[name]))
	}
	add(roleRow, "", s.Role)
	add(loadedRow, "", s.ConfigLoaded)
	var libraries []string
	for _, plugin := range slices.Concat([]protocol.Plugin{protocol.Pgoutput}, protocol.OpaquePlugins) {
		if s.MayUse(plugin) {
			libraries = append(libraries, plugin.String())
		}
	}
	add(pluginsRow, "", strings.Join(libraries, ", "))
	return rows
}
