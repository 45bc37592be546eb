package mirror

import (
	"encoding/json"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// keyword begins a mirror's command. The rest is a request in JSON, with one of its parts.
const keyword = "WALRELAY_MIRROR "

type request struct {
	Name protocol.SlotName `json:"name"`
	// Lineage and Generation are zero until the mirror has had a state.
	Lineage    uint64 `json:"lineage,omitzero"`
	Generation uint32 `json:"generation,omitzero"`
	// Stamp is that of the mirror's copy of the catalog.
	Stamp feedback.Stamp `json:"stamp,omitzero"`

	Sync *syncRequest `json:"sync,omitempty"`
	Feed *feedRequest `json:"feed,omitempty"`
	// Replace says that the mirror was promoted, to that Generation.
	Replace bool `json:"replace,omitzero"`
}

func (r request) command() string {
	text, _ := json.Marshal(r) // None of these types can fail.
	return keyword + string(text)
}

// IsCommand reports whether a query is a mirror's.
func IsCommand(text string) bool { return strings.HasPrefix(text, keyword) }

// syncRequest is answered with a row that has a state, and one for each change to the catalog.
type syncRequest struct {
	Has spool.Version `json:"has"`
	// NeedsSlot asks for the mirror's slot to be put at the start of the WAL.
	NeedsSlot bool `json:"needs_slot,omitzero"`
}

// feedRequest is answered with a logical stream. Each message's time is when the first relay received its item.
type feedRequest struct {
	ID       feedback.FeedID     `json:"id"`
	Timeline protocol.TimelineID `json:"timeline"`
	From     protocol.LSN        `json:"from"`
}

// state is the first relay's. Its starts were read before its catalog, so that needs nothing before them.
type state struct {
	Name       protocol.SlotName `json:"name"`
	Lineage    uint64            `json:"lineage"`
	Generation uint32            `json:"generation"`
	Version    spool.Version     `json:"version"`
	// Waits says that its acknowledgements wait for this mirror.
	Waits bool `json:"waits"`
	// WAL is zero in a relay that takes none.
	WAL   span                     `json:"wal"`
	Feeds map[feedback.FeedID]span `json:"feeds"`
}

type span struct {
	Start protocol.LSN `json:"start"`
	End   protocol.LSN `json:"end"`
}
