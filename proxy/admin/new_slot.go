package admin

import (
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// Adoption says what the absent consumer of a logical slot is going to ask for. It may leave out what the relay knows.
type Adoption struct {
	Publications []string `json:"publications,omitempty"`
	// Options are for another plugin than pgoutput, each as NAME or NAME=VALUE. NoOptions says that there are none.
	Options   []string `json:"options,omitempty"`
	NoOptions bool     `json:"no_options,omitempty"`
	// Settings are those of the consumer's session that shape values, where they differ from a subscriber's. For another
	// plugin than pgoutput they are those that differ from pg_recvlogical's.
	Settings map[string]string `json:"settings,omitempty"`
}

// HasOptions reports whether the adoption says anything of a plugin's options.
func (a Adoption) HasOptions() bool { return len(a.Options) > 0 || a.NoOptions }

// PluginOptions returns Options as a stream would give them.
func (a Adoption) PluginOptions() (options []protocol.Option) {
	for _, text := range a.Options {
		name, value, hasValue := strings.Cut(text, "=")
		options = append(options, protocol.Option{Name: name, Value: value, HasValue: hasValue})
	}
	return options
}

// NewSlot describes a slot to be created. The zero value is a physical slot that reserves WAL from the spool's end on.
type NewSlot struct {
	// Database and Publications make the slot logical. The relay must already have a feed of those publications.
	Database     string   `json:"database,omitempty"`
	Publications []string `json:"publications,omitempty"`
	// Feed also makes the slot logical. It can choose among feeds that differ only in their options.
	Feed protocol.SlotName `json:"feed,omitempty"`
	At   Point             `json:"at,omitzero"`
}
