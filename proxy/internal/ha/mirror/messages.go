package mirror

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// keyword begins each of a mirror's commands, and JSON follows it. The first command of a connection is a hello,
// and each later one is a request.
const keyword = "WALRELAY_MIRROR "

// commandTag completes the answer to a command.
const commandTag = "MIRROR"

// request asks the first relay for one thing, so exactly one of Sync and Feed is set.
type request struct {
	// Generation is the generation of the mirror's copy. A feed's number means nothing in another generation.
	Generation uint32       `json:"generation,omitzero"`
	Sync       *syncRequest `json:"sync,omitempty"`
	Feed       *feedRequest `json:"feed,omitempty"`
}

func (r request) command() string { return keyword + string(encode(r)) }

// encode returns the JSON of a message.
func encode[T hello | introduction | request | state](message T) []byte {
	text, _ := json.Marshal(message) // None of these types can fail.
	return text
}

// decodeCommand decodes the JSON of a mirror's command.
func decodeCommand[T hello | introduction | request](text string) (message T, err error) {
	if err := json.Unmarshal([]byte(strings.TrimPrefix(text, keyword)), &message); err != nil {
		return message, protocol.Errorf(protocol.SyntaxError, "invalid command of a mirror: %v", err)
	}
	return message, nil
}

// appendAnswer encodes the first row of an answer, which has a message in JSON.
func appendAnswer[T introduction | state](dst []byte, message T) []byte {
	return protocol.AppendRow(dst, protocol.Field{Name: "mirror", Type: protocol.Text, Value: encode(message)})
}

// decodeAnswer decodes the rows of an answer: a message, and then any entries of the first relay's journal.
func decodeAnswer[T introduction | state](rows [][]string) (message T, entries []catalog.JournalEntry, err error) {
	if len(rows) == 0 || slices.ContainsFunc(rows, func(row []string) bool { return len(row) != 1 }) {
		return message, nil, errors.New("invalid answer of the first relay: it must have rows of one column")
	}
	if err := json.Unmarshal([]byte(rows[0][0]), &message); err != nil {
		return message, nil, fmt.Errorf("invalid answer of the first relay: %w", err)
	}
	for _, row := range rows[1:] {
		entries = append(entries, catalog.JournalEntry(row[0]))
	}
	return message, entries, nil
}

// isCommand reports whether a query is a mirror's.
func isCommand(text string) bool { return strings.HasPrefix(text, keyword) }

// syncRequest is a poll. Its answer is a row with a state, and then a row for each catalog.JournalEntry.
type syncRequest struct {
	// Has is the version of the catalog that the mirror has made durable. So each poll confirms the last answer.
	Has catalog.Version `json:"has"`
	// WALFrom is the position from which the mirror has the WAL log, and is not about to trim it. It is zero while
	// the mirror lacks a remnant.
	WALFrom protocol.LSN `json:"wal_from,omitzero"`
	// NeedsSlot asks for the mirror's slot to be put at the start of the WAL.
	NeedsSlot bool `json:"needs_slot,omitzero"`
	// Resumes marks a connection's first poll. It is answered at once, and the mirror gets a new slot if it has lost its.
	Resumes bool `json:"resumes,omitzero"`
	// Complete says that the mirror has caught up with an answer on this connection, in which it was named.
	Complete bool `json:"complete,omitzero"`
	// PromoteAfter is the mirror's setting. Unless it is zero, it asks for a permit.
	PromoteAfter time.Duration `json:"promote_after,omitzero"`
}

// feedRequest is answered with a logical stream. Each message's time is when the first relay received its item.
type feedRequest struct {
	ID       feedback.FeedID     `json:"id"`
	Timeline protocol.TimelineID `json:"timeline"`
	From     protocol.LSN        `json:"from"`
	// Regroupings is that of the feed's record in the mirror's catalog.
	Regroupings uint64 `json:"regroupings,omitzero"`
}

// state describes the first relay. The starts of its logs are read before the catalog's changes, so no record
// that comes with the state needs anything before those starts.
type state struct {
	Name       protocol.SlotName `json:"name"`
	Lineage    uint64            `json:"lineage"`
	Generation uint32            `json:"generation"`
	Version    catalog.Version   `json:"version"`
	// Waits says that the first relay's acknowledgements wait for this mirror, or will once it has caught up.
	Waits bool `json:"waits"`
	// Permit is the mirror's once it has all that this state describes.
	Permit feedback.Permit `json:"permit,omitzero"`
	// WAL is zero in a relay that takes no WAL.
	WAL span `json:"wal"`
	// Remnants are what its WAL log has from before its start, for parked slots.
	Remnants feedback.Spans           `json:"remnants,omitempty"`
	Feeds    map[feedback.FeedID]span `json:"feeds"`
	// Damaged are the feeds whose logs are known to be damaged there.
	Damaged []feedback.FeedID `json:"damaged,omitempty"`
}

// span is the positions [Start, End) that a log has.
type span struct {
	Start protocol.LSN `json:"start"`
	End   protocol.LSN `json:"end"`
}
