package protocol

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Selection is an output plugin, and those of its options that decide what a feed contains.
type Selection struct {
	Plugin Plugin `json:"plugin,omitzero"`
	// PluginOptions are those of an opaque plugin that differ from its defaults. The fields below are pgoutput's.
	PluginOptions map[string]string `json:"plugin_options,omitempty"`

	// Publications are sorted, without repeats.
	Publications []string `json:"publications"`
	Binary       bool     `json:"binary,omitzero"`
	Messages     bool     `json:"messages,omitzero"`
	// NoOrigin leaves out changes that were themselves replicated.
	NoOrigin bool `json:"no_origin,omitzero"`
}

// Equal reports whether two selections are the same.
func (s Selection) Equal(other Selection) bool {
	return s.Plugin == other.Plugin && maps.Equal(s.PluginOptions, other.PluginOptions) &&
		slices.Equal(s.Publications, other.Publications) &&
		s.Binary == other.Binary && s.Messages == other.Messages && s.NoOrigin == other.NoOrigin
}

// PublicationNames returns the value of the option publication_names.
func (s Selection) PublicationNames() string {
	names := make([]string, len(s.Publications))
	for i, name := range s.Publications {
		names[i] = quote(name, `"`)
	}
	return strings.Join(names, ",")
}

// List returns the option list of START_REPLICATION that asks for the options, in the lowest version that has them.
func (o OutputOptions) List() string {
	s := o.Selection
	if s.Plugin.Opaque() {
		return s.pluginOptionList()
	}
	version, manner := 1, ""
	if o.Streaming == StreamingOn {
		version, manner = 2, ", streaming 'on'"
	}
	if o.TwoPhase {
		version, manner = 3, manner+", two_phase 'on'"
	}
	if o.Streaming == StreamingParallel {
		version, manner = 4, manner+", streaming 'parallel'"
	}
	list := "(proto_version '" + strconv.Itoa(version) + "'" + manner +
		", publication_names " + quote(s.PublicationNames(), "'")
	if s.Binary {
		list += ", binary 'true'"
	}
	if s.Messages {
		list += ", messages 'true'"
	}
	if s.NoOrigin {
		list += ", origin 'none'"
	}
	return list + ")"
}

// OutputOptions are what a client asks of pgoutput.
type OutputOptions struct {
	Selection
	Streaming Streaming
	TwoPhase  bool
	// version is the value of proto_version, and needs is the lowest version that the other options allow.
	version, needs uint64
}

// ParseOutputOptions reads a client's options for pgoutput, and checks them as the given major version of PostgreSQL
// does.
func ParseOutputOptions(options []Option, major int) (OutputOptions, error) {
	o, seen := OutputOptions{}, map[string]bool{}
	for _, option := range options {
		if seen[option.Name] {
			return o, Errorf(SyntaxError, "conflicting or redundant options")
		}
		seen[option.Name] = true
		if err := o.set(option, major); err != nil {
			return o, err
		}
	}
	newest, server := uint64(min(major-12, 4)), "server only supports"
	if major < 16 {
		server = "we only support"
	}
	switch {
	case !seen["proto_version"] && major >= 17:
		return o, Errorf(InvalidParameterValue, `option "proto_version" missing`)
	case !seen["publication_names"] && major >= 17:
		return o, Errorf(InvalidParameterValue, `option "publication_names" missing`)
	case o.version > newest:
		return o, Errorf(FeatureNotSupported,
			"client sent proto_version=%d but %s protocol %d or lower", o.version, server, newest)
	case o.version < 1:
		return o, Errorf(FeatureNotSupported, "client sent proto_version=0 but %s protocol 1 or higher", server)
	case len(o.Publications) == 0:
		return o, Errorf(InvalidParameterValue, "publication_names parameter missing")
	case o.version < o.needs:
		feature := [...]string{2: "streaming", 3: "two-phase commit", 4: "parallel streaming"}[o.needs]
		return o, Errorf(InvalidParameterValue,
			"requested proto_version=%d does not support %s, need %d or higher", o.version, feature, o.needs)
	}
	return o, nil
}

func (o *OutputOptions) set(option Option, major int) (err error) {
	switch name, value := option.Name, lowerASCII(option.Value); {
	case name == "proto_version":
		o.version, err = parseVersion(value)
	case name == "publication_names":
		o.Publications, err = parseNames(option.Value)
	case name == "binary":
		o.Binary, err = option.Boolean()
	case name == "messages":
		o.Messages, err = option.Boolean()
	case name == "streaming" && value == "parallel" && major >= 16:
		o.Streaming, o.needs = StreamingParallel, 4
	case name == "streaming":
		var on bool
		on, err = option.Boolean()
		if err != nil && major >= 16 {
			return Errorf(SyntaxError, `streaming requires a Boolean value or "parallel"`)
		}
		if on {
			o.Streaming, o.needs = StreamingOn, max(o.needs, 2)
		}
	case name == "two_phase" && major >= 15:
		o.TwoPhase, err = option.Boolean()
		if o.TwoPhase {
			o.needs = max(o.needs, 3)
		}
	case name == "origin" && major >= 16:
		o.NoOrigin = value == "none"
		if !o.NoOrigin && value != "any" {
			return Errorf(InvalidParameterValue, "unrecognized origin value: %q", option.Value)
		}
	default:
		return Errorf(InternalError, "unrecognized pgoutput option: %s", name)
	}
	return err
}

func parseVersion(text string) (uint64, error) {
	switch version, err := strconv.ParseUint(text, 10, 64); {
	case err != nil:
		return 0, Errorf(InvalidParameterValue, "invalid proto_version")
	case version > math.MaxUint32:
		return 0, Errorf(InvalidParameterValue, "proto_version %q out of range", text)
	default:
		return version, nil
	}
}

// parseNames reads a list of identifiers, in which a bare one may have any character but a comma or a space.
func parseNames(list string) (names []string, err error) {
	for rest := strings.TrimLeft(list, space); rest != ""; {
		var name string
		if rest[0] == '"' {
			name, rest, _ = unquote(rest)
		} else {
			end := strings.IndexAny(rest+",", space+",")
			name, rest = lowerASCII(rest[:end]), rest[end:]
		}
		var more bool
		rest, more = strings.CutPrefix(strings.TrimLeft(rest, space), ",")
		rest = strings.TrimLeft(rest, space)
		if name == "" || more == (rest == "") {
			return nil, Errorf(InvalidName, "invalid publication_names syntax")
		}
		names = append(names, clipName(name))
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// clipName drops the part of a name that PostgreSQL keeps in no encoding. The upstream may drop more: it counts bytes
// in the database's encoding, and the name is in the client's.
func clipName(name string) string {
	characters := 0
	for i := range name {
		if characters == maxNameLen {
			return name[:i]
		}
		characters++
	}
	return name
}
