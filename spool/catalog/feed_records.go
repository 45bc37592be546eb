package catalog

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var feedSerialKey = recordKey{kind: kindFeedSerial}

// FeedKey is all that shapes a feed's content. It is immutable.
type FeedKey struct {
	Database string `json:"database"`
	protocol.Selection
	// Settings are those that shape text values. Format 1 stored only the ones that the consumer had set.
	Settings map[string]string `json:"settings,omitempty"`
}

// Equal reports whether two keys give the same stream.
func (k FeedKey) Equal(other FeedKey) bool {
	return k.Database == other.Database && k.Selection.Equal(other.Selection) && maps.Equal(k.Settings, other.Settings)
}

// SamePublications reports whether two keys have the same database and publications.
func (k FeedKey) SamePublications(other FeedKey) bool {
	return k.Database == other.Database && slices.Equal(k.Publications, other.Publications)
}

// Mismatch judges a leg on a feed with this key, for a consumer that wants another and has copied some tables.
func (k FeedKey) Mismatch(wants FeedKey, leg feedback.Leg, copied feedback.Copied) feedback.Mismatch {
	return feedback.Compare(
		feedback.Asking{Selection: k.Selection, Settings: k.Settings},
		feedback.Asking{Selection: wants.Selection, Settings: wants.Settings}, leg, copied)
}

// Feed describes a spooled pgoutput stream.
type Feed struct {
	ID    feedback.FeedID    `json:"id"`
	Key   FeedKey            `json:"key"`
	Phase feedback.FeedPhase `json:"phase"`
	// Begin is where the log began; zero if it never did.
	Begin    protocol.LSN      `json:"begin,omitzero"`
	SystemID protocol.SystemID `json:"system_id,string"`
	History  protocol.History  `json:"history"`
	// Cut is set while the log is being cut back to a fork. History is the old one until then.
	Cut feedback.Cut `json:"cut,omitzero"`
	// Trimmed has the last items that were trimmed from the log.
	// The feed had no others between them and the log's start.
	Trimmed feedback.Tail `json:"trimmed,omitzero"`
	// Diverged is set from when the upstream was found to have another history on the same timeline,
	// until a server shows the feed's.
	Diverged *feedback.Divergence `json:"diverged,omitempty"`
	// Standby is when the upstream was started, if that is a standby. It tells whether a promoted server is the same.
	Standby string `json:"standby,omitzero"`
	// Encoding is the client_encoding of its text, once it has streamed.
	Encoding string `json:"encoding,omitzero"`
	// PartialKey is the key before the settings that it lacked were read from the upstream.
	// A login that was stored in format 1 still asks for it in an outage.
	PartialKey *FeedKey `json:"partial_key,omitempty"`
	// Census and Restarts are from the feed's looks at the upstream's catalog.
	Census   feedback.Census   `json:"census,omitzero"`
	Restarts feedback.Restarts `json:"restarts,omitempty"`
	// Before QuietUntil it is expected, and harmless, that the upstream warns of a publication that did not exist yet.
	QuietUntil protocol.LSN `json:"quiet_until,omitzero"`
	// KeepUntil is how long it lives on without slots, since one was dropped.
	KeepUntil time.Time `json:"keep_until,omitzero"`
	// Salvage is set on a retired feed that never had an upstream slot, and was decoded from old WAL.
	Salvage *Salvage `json:"salvage,omitempty"`
}

// Salvage is the state of such a feed. It is immutable.
type Salvage struct {
	// Running says that it is being filled, up to Until. Problem says why it never got there.
	Running bool            `json:"running,omitzero"`
	Until   protocol.LSN    `json:"until"`
	Problem *protocol.Error `json:"problem,omitempty"`
	// Doubtful are the positions of the transactions that may have been decoded wrongly, in order.
	Doubtful []protocol.LSN `json:"doubtful,omitempty"`
}

type feedSerial struct {
	Last feedback.FeedID `json:"last"`
}

func feedKey(id feedback.FeedID) recordKey {
	return recordKey{kind: kindFeed, name: fmt.Sprintf("%010d", id)}
}

// Feeds returns every feed, by number.
func (c *Catalog) Feeds() ([]Feed, error) { return listRecords[Feed](c, recordKey{kind: kindFeed}) }

// NextFeedID returns a number that no feed has had. AddFeed uses it up.
func (c *Catalog) NextFeedID() (feedback.FeedID, error) {
	serial, err := getRecord[feedSerial](c, feedSerialKey)
	return serial.Last + 1, err
}

// AddFeed creates a feed's record.
func (c *Catalog) AddFeed(feed Feed) error {
	var list changeList
	addRecord(&list, feedSerialKey, feedSerial{Last: feed.ID})
	addRecord(&list, feedKey(feed.ID), feed)
	return c.commit(list)
}

// PutFeed replaces a feed's record.
func (c *Catalog) PutFeed(feed Feed) error { return putRecord(c, feedKey(feed.ID), feed) }

// DeleteFeed removes a feed's record, if it exists. It leaves the feed's log.
func (c *Catalog) DeleteFeed(id feedback.FeedID) error { return c.remove(feedKey(id)) }
