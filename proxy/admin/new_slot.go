package admin

import (
	"github.com/walrelay/walrelay/protocol"
)

// Adoption says what the absent consumer of a logical slot is going to ask for. It may leave out what the relay knows.
type Adoption struct {
	Publications []string `json:"publications,omitempty"`
	// Settings are those of the consumer's session that shape values, where they differ from a subscriber's.
	Settings map[string]string `json:"settings,omitempty"`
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
