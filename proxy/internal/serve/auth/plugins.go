package auth

import (
	"fmt"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// plugin is the output plugin that DecodingRefused is about. pluginsSetting is the server's setting that lists the
	// plugins that a session may use.
	plugin         = "pgoutput"
	pluginsSetting = "output_plugin_libraries"
)

// firstMinorWithPlugins maps a major version to its first minor release that has pluginsSetting.
var firstMinorWithPlugins = map[int]int{14: 24, 15: 19, 16: 15, 17: 11, 18: 6}

func hasPluginsSetting(serverVersion string) bool {
	var major, minor int
	_, _ = fmt.Sscanf(serverVersion, "%d.%d", &major, &minor) // A beta has no minor version.
	return minor >= firstMinorWithPlugins[major]
}

// trialQuery makes a temporary copy of a slot and drops it. That loads the plugin and, unlike a new slot, waits for
// no transaction. It returns no rows if there is no slot to copy, or no free slot. Its arguments are the plugin and the
// number of slots to copy. It runs as the role that logged in, even if that role has a default for "role".
const trialQuery = `SET search_path = pg_catalog, pg_temp; SET ROLE NONE;
	SELECT pg_drop_replication_slot((pg_copy_logical_replication_slot(slot_name,
		('walrelay_trial_' || pg_backend_pid())::name, true, '%s')).slot_name)
	FROM (SELECT slot_name FROM pg_replication_slots
		WHERE confirmed_flush_lsn IS NOT NULL AND wal_status <> 'lost' AND NOT temporary
		AND (SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int
		ORDER BY restart_lsn DESC LIMIT %d) source`

// pluginTrial finds out whether the server-wide value of pluginsSetting lists a plugin, for a session that has this
// value but may not read it. It tries the plugin in that session, and caches the result until the next reload.
type pluginTrial struct {
	mu sync.Mutex
	// loaded is the Session.ConfigLoaded of the last trial that had a result, and denied has the results since that load.
	loaded string
	denied map[protocol.Plugin]bool
}

// refused reports whether the server refuses a plugin to the session. It changes the session's settings, so conn
// must be closed afterwards.
func (t *pluginTrial) refused(conn *upstream.Conn, session Session, plugin protocol.Plugin) (bool, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if denied, tried := t.denied[plugin]; tried && t.loaded == session.ConfigLoaded {
		return denied, nil
	}
	// A run that copies no slot needs every right except the right to the plugin. Only if that run passes is a refusal
	// of the second run about the plugin.
	denied := false
	rows, err := conn.Query(fmt.Sprintf(trialQuery, plugin, 0))
	if err == nil {
		rows, err = conn.Query(fmt.Sprintf(trialQuery, plugin, 1))
		denied = protocol.CodeOf(err) == protocol.InsufficientPrivilege
	}
	switch {
	case denied || err == nil && len(rows) > 0:
		if t.loaded != session.ConfigLoaded || t.denied == nil {
			t.loaded, t.denied = session.ConfigLoaded, map[protocol.Plugin]bool{}
		}
		t.denied[plugin] = denied
		return denied, nil
	case session.pluginsDiffer:
		cause := "the upstream has no free slot to try it with"
		if err != nil {
			cause = fmt.Sprintf("trying it failed: %v", err)
		}
		return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot tell whether role %q may use the output plugin %s", session.Role, plugin).
			WithDetail("The role may not read %s, and %s.", pluginsSetting, cause).
			WithHint("Grant pg_read_all_settings to the role, or raise max_replication_slots.")
	}
	return false, nil // The relay's feeds stream under the same value.
}

// allowedOpaque returns the opaque plugins that the server is found to allow the session. It tries only those that some
// slot has, since each refusal is an error in the server's log. It fails if the connection was lost, which says nothing
// of the session's rights. conn must be closed afterwards.
func (t *pluginTrial) allowedOpaque(conn *upstream.Conn, session Session) (allowed []protocol.Plugin, err error) {
	rows, err := conn.Query("SELECT DISTINCT plugin FROM pg_catalog.pg_replication_slots") // Without them none is allowed.
	failed := err != nil
	for _, plugin := range protocol.OpaquePlugins {
		if !slices.ContainsFunc(rows, func(row []string) bool { return row[0] == plugin.String() }) {
			continue
		}
		refused, err := t.refused(conn, session, plugin)
		failed = failed || err != nil
		if err == nil && !refused {
			allowed = append(allowed, plugin)
		}
	}
	if failed {
		_, err = conn.Query("SELECT 1")
	}
	return allowed, err
}
