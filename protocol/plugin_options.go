package protocol

import (
	"maps"
	"slices"
	"strconv"
	"strings"
)

// maxPluginOptionBytes bounds the names and values of an opaque plugin's options, which a feed's record has.
const maxPluginOptionBytes = 64 << 10

// The values of a Boolean option in Selection.PluginOptions.
const on, off = "true", "false"

// The options that the relay acts on.
const (
	includeXIDs        = "include-xids"
	includeTimestamp   = "include-timestamp"
	includeLSN         = "include-lsn"
	includeTransaction = "include-transaction"
	formatVersion      = "format-version"
	writeInChunks      = "write-in-chunks"
	skipEmptyXacts     = "skip-empty-xacts"
	forceBinary        = "force-binary"
	streamChanges      = "stream-changes"
	debugMode          = "debug-mode"
)

// optionRule says how a plugin reads one of its options.
type optionRule struct {
	boolean bool
	// absent is the value in force without the option, and bare the one in force if the option is given no value.
	absent, bare string
}

// unset is the value of a list that has not been given. No value of a client's has a zero byte.
const unset = "\x00"

var (
	offByDefault = optionRule{boolean: true, absent: off, bare: on}
	onByDefault  = optionRule{boolean: true, absent: on, bare: on}
	offIfBare    = optionRule{boolean: true, absent: off, bare: off}
	unsetIfBare  = optionRule{absent: unset, bare: unset}
)

// optionRules has every option whose effect on a stream's items is known. Any other could hide their boundaries.
var optionRules = map[Plugin]map[string]optionRule{
	TestDecoding: {
		includeXIDs: onByDefault, includeTimestamp: offByDefault, skipEmptyXacts: offByDefault,
		"only-local": offByDefault, "include-rewrites": offIfBare, forceBinary: offIfBare, streamChanges: offIfBare,
	},
	Wal2json: {
		formatVersion: {absent: "1", bare: "2"}, includeTransaction: onByDefault, writeInChunks: offByDefault,
		includeXIDs: offByDefault, includeTimestamp: offByDefault, includeLSN: offByDefault,
		"include-origin": offByDefault, "include-schemas": onByDefault, "include-types": onByDefault,
		"include-type-oids": offByDefault, "include-typmod": onByDefault, "include-domain-data-type": offByDefault,
		"include-column-positions": offByDefault, "include-not-null": offByDefault, "include-default": offByDefault,
		"include-pk": offByDefault, "numeric-data-types-as-string": offByDefault, "partition-root": offByDefault,
		"pretty-print": offByDefault, "actions": unsetIfBare, "add-tables": {absent: unset},
		"filter-tables": unsetIfBare, "filter-origins": unsetIfBare,
		"add-msg-prefixes": unsetIfBare, "filter-msg-prefixes": unsetIfBare,
	},
	Decoderbufs: {debugMode: offIfBare},
}

// ParsePluginOptions reads a client's options for an opaque plugin on a major version of PostgreSQL. It returns the
// selection of a feed that can serve the client, which is the same on all versions, and what the client does not get
// of that. It fails for options that no feed can serve. Only the plugin can judge the lists among them.
func ParsePluginOptions(plugin Plugin, options []Option, major int) (Selection, Omissions, error) {
	values, err := optionValues(plugin, options)
	if err != nil {
		return Selection{}, Omissions{}, err
	}
	// take returns a Boolean that is no part of the selection.
	take := func(name string) bool {
		defer delete(values, name)
		return values[name] == on
	}
	var omit Omissions
	switch version := values[formatVersion]; {
	case values[streamChanges] == on:
		err = Errorf(FeatureNotSupported, "the relay does not spool what %s sends under %s", plugin, streamChanges)
	case values[debugMode] == on:
		err = Errorf(FeatureNotSupported, "the relay does not spool what %s sends under %s", plugin, debugMode)
	case plugin == TestDecoding:
		delete(values, forceBinary) // It matters only to the SQL functions.
		omit = Omissions{XID: !take(includeXIDs), Time: !take(includeTimestamp), Empty: take(skipEmptyXacts)}
		omit.RowsOnly = omit.Empty && major < 17
	case plugin != Wal2json:
	case version == "1":
		delete(values, includeTransaction) // This format ignores it.
		omit = Omissions{XID: !take(includeXIDs), Time: !take(includeTimestamp), EndLSN: !take(includeLSN)}
	case version == "2":
		delete(values, writeInChunks) // This format ignores it.
		omit = Omissions{XID: !take(includeXIDs), Time: !take(includeTimestamp), Frames: !take(includeTransaction)}
	default:
		err = Errorf(FeatureNotSupported, "the relay knows only the formats 1 and 2 of %s, and not %q", plugin, version)
	}
	if err != nil {
		return Selection{}, Omissions{}, err
	}
	maps.DeleteFunc(values, func(name, value string) bool { return value == optionRules[plugin][name].absent })
	if len(values) == 0 {
		values = nil
	}
	return Selection{Plugin: plugin, PluginOptions: values}, omit, nil
}

// optionValues returns the value in force of each of a plugin's options.
func optionValues(plugin Plugin, options []Option) (map[string]string, error) {
	values, size := map[string]string{}, 0
	for _, option := range options {
		rule, known := optionRules[plugin][option.Name]
		if !known {
			return nil, Errorf(InvalidParameterValue, "option %q of %s is unknown to the relay", option.Name, plugin)
		}
		value, err := rule.read(option)
		if err != nil {
			return nil, err
		}
		// What a repeat does differs from option to option.
		if earlier, repeated := values[option.Name]; repeated && earlier != value {
			return nil, Errorf(FeatureNotSupported, "option %q is given twice, with different values", option.Name)
		}
		values[option.Name], size = value, size+len(option.Name)+len(option.Value)
	}
	if size > maxPluginOptionBytes {
		return nil, Errorf(ConfigurationLimitExceeded,
			"the options have %d bytes, and those of a feed at most %d", size, maxPluginOptionBytes)
	}
	for name, rule := range optionRules[plugin] {
		if _, given := values[name]; !given {
			values[name] = rule.absent
		}
	}
	return values, nil
}

// read returns the value that an option puts in force. A Boolean is read as PostgreSQL's parse_bool does.
func (r optionRule) read(option Option) (string, error) {
	text := lowerASCII(option.Value)
	abbreviates := func(word string, least int) bool { return len(text) >= least && strings.HasPrefix(word, text) }
	switch {
	case !option.HasValue:
		return r.bare, nil
	case !r.boolean:
		return option.Value, nil
	case abbreviates("true", 1), abbreviates("yes", 1), text == "on", text == "1":
		return on, nil
	case abbreviates("false", 1), abbreviates("no", 1), abbreviates("off", 2), text == "0":
		return off, nil
	}
	return "", Errorf(InvalidParameterValue, "could not parse value %q for parameter %q", option.Value, option.Name)
}

// FeedOptions returns the options with which a feed of an opaque plugin is decoded, by name. They are the selection's,
// and those that its Dialect depends on.
func (s Selection) FeedOptions() (options []Option) {
	values := map[string]string{}
	maps.Copy(values, s.PluginOptions)
	if s.Plugin != Decoderbufs {
		values[includeXIDs], values[includeTimestamp] = on, on
	}
	if s.Plugin == Wal2json && values[formatVersion] == "" {
		values[includeLSN] = on
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		options = append(options, Option{Name: name, Value: values[name], HasValue: true})
	}
	return options
}

// pluginOptionList is Options for an opaque plugin.
func (s Selection) pluginOptionList() string {
	var list []string
	for _, option := range s.FeedOptions() {
		list = append(list, quote(option.Name, `"`)+" "+quote(option.Value, "'"))
	}
	if len(list) == 0 {
		return ""
	}
	return "(" + strings.Join(list, ", ") + ")"
}

// PluginAndOptions names the selection of an opaque plugin for an operator.
func (s Selection) PluginAndOptions() string {
	var list []string
	for _, name := range slices.Sorted(maps.Keys(s.PluginOptions)) {
		list = append(list, name+"="+strconv.Quote(s.PluginOptions[name]))
	}
	if len(list) == 0 {
		return s.Plugin.String() + " with its default options"
	}
	return s.Plugin.String() + " with " + strings.Join(list, ", ")
}

// WritesText reports whether the SQL functions that return text accept the plugin with these options.
func (p Plugin) WritesText(options []Option) bool {
	if p == TestDecoding {
		values, _ := optionValues(p, options) // Invalid options are refused in any case.
		return values[forceBinary] != on
	}
	return p == Wal2json
}

// WritesAtEnd reports whether the plugin writes an item as one message, which it begins at the item's start. A stream
// has the LSN at which a message was begun, and the SQL functions the one at which it was finished.
func (s Selection) WritesAtEnd() bool { return s.Dialect() == wal2jsonDocuments{} }
