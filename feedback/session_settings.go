package feedback

import (
	"regexp"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// ShapingSettings are the PostgreSQL settings that change how a value is written as text.
var ShapingSettings = []string{
	"bytea_output", "client_encoding", "datestyle", "extra_float_digits", "intervalstyle",
	"lc_monetary", "quote_all_identifiers", "search_path", "timezone",
}

// SubscriberSettings returns those of the ShapingSettings that a subscription sets in its session, with their values.
func SubscriberSettings() map[string]string {
	return map[string]string{"datestyle": "ISO", "intervalstyle": "postgres", "extra_float_digits": "3", "search_path": ""}
}

// listItem matches one element of a setting that is a list of names.
var listItem = regexp.MustCompile(`"(?:[^"]|"")*"|[^,\s]+`)

// unquote returns the name within double quotes, if the item has any.
func unquote(item string) (name string, quoted bool) {
	if len(item) < 2 || item[0] != '"' {
		return item, false
	}
	return strings.ReplaceAll(item[1:len(item)-1], `""`, `"`), true
}

// ListsPlugin reports whether a value of output_plugin_libraries has that plugin.
func ListsPlugin(libraries, plugin string) bool {
	return slices.ContainsFunc(listItem.FindAllString(libraries, -1), func(item string) bool {
		name, _ := unquote(item)
		return name == plugin
	})
}

// SearchPathFor returns a search_path that finds, in a session of the relay's role, the schemas that
// path finds for the client's role. It changes the text only if it must, so that roles share a feed.
//
// usable says whether the client may use a schema. It has at least the existing schemas that
// the path names, and those that are named after one of the two roles.
func SearchPathFor(path, client, relay string, usable map[string]bool) string {
	if client == relay {
		return path
	}
	_, clientHasSchema := usable[client]
	_, relayHasSchema := usable[relay]
	items := listItem.FindAllString(path, -1)
	var kept []string
	for _, item := range items {
		name, quoted := unquote(item)
		if !quoted {
			name = strings.Map(lowerASCII, name)
		}
		mayUse, exists := usable[name]
		switch {
		case name == "$user" && usable[client]:
			kept = append(kept, protocol.QuoteIdentifier(client))
		case name == "$user" && (clientHasSchema || relayHasSchema), exists && !mayUse:
			// PostgreSQL passes over a schema that is missing, or that the role may not use.
		default:
			kept = append(kept, item)
		}
	}
	if slices.Equal(kept, items) {
		return path
	}
	return strings.Join(kept, ", ")
}

func lowerASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}

// ReloadedSetting returns the name of a shaping setting that a reload of the configuration would have changed in a
// running session, or "". before and after have the values of a new session on either side of the reload, and own has
// those of the running session. Where own differs from before, the client has set a value that no reload changes.
func ReloadedSetting(own, before, after map[string]string) string {
	for _, name := range ShapingSettings {
		was, known := before[name]
		if now, stillKnown := after[name]; known && stillKnown && now != was && own[name] == was {
			return name
		}
	}
	return ""
}

// ListedPlugins returns the opaque plugins that a value of output_plugin_libraries has.
func ListedPlugins(libraries string) (listed []protocol.Plugin) {
	for _, plugin := range protocol.OpaquePlugins {
		if ListsPlugin(libraries, plugin.String()) {
			listed = append(listed, plugin)
		}
	}
	return listed
}
