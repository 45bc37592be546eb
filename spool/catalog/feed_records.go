package catalog

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var feedSerialKey = recordKey{kind: kindFeedSerial}

// FeedKey has everything that decides a feed's content, so consumers with equal keys can share a feed. It is immutable.
type FeedKey struct {
	Database string `json:"database"`
	protocol.Selection
	// Settings are those that shape text values. Format 1 stored only the ones that the consumer had set.
	Settings map[string]string `json:"settings,omitempty"`
	// NoFailover says that the feed's upstream slot is not for failover, so that it does not wait for the standbys in
	// synchronized_standby_slots. That decides when the content comes, and not what it is.
	NoFailover bool `json:"no_failover,omitzero"`
	// TwoPhaseAt is the position since which the feed is two-phase, or the slot that asks for the key. It is zero if that
	// is not two-phase.
	TwoPhaseAt protocol.LSN `json:"two_phase_at,omitzero"`
}

// Serves reports whether a feed with this key has what a stream with another asks for. See feedback.TwoPhaseAsked.
func (k FeedKey) Serves(wanted FeedKey) bool {
	if wanted.TwoPhaseAt != 0 && wanted.TwoPhaseAt < k.TwoPhaseAt {
		wanted.TwoPhaseAt = k.TwoPhaseAt
	}
	return k.Equal(wanted)
}

// Equal reports whether two keys give the same stream.
func (k FeedKey) Equal(other FeedKey) bool {
	return k.Database == other.Database && k.Selection.Equal(other.Selection) &&
		maps.Equal(k.Settings, other.Settings) && k.NoFailover == other.NoFailover && k.TwoPhaseAt == other.TwoPhaseAt
}

// String returns a text that is the same just for equal keys.
func (k FeedKey) String() string {
	text, _ := json.Marshal(k) // It has nothing that could fail, and a map is written in order.
	return string(text)
}

// SamePublications reports whether two keys have the same database, plugin and publications.
func (k FeedKey) SamePublications(other FeedKey) bool {
	return k.Database == other.Database && k.Plugin == other.Plugin && slices.Equal(k.Publications, other.Publications)
}

// Mismatch reports how a leg on a feed with this key differs from what a consumer gets with the key that it wants.
// copied has the tables that the consumer has copied.
func (k FeedKey) Mismatch(wants FeedKey, leg feedback.Leg, copied feedback.Copied) feedback.Mismatch {
	return feedback.Compare(k.Asking(), wants.Asking(), leg, copied)
}

// Asking returns the part of the key that a consumer chooses.
func (k FeedKey) Asking() feedback.Asking {
	return feedback.Asking{Selection: k.Selection, Settings: k.Settings}
}

// Feed describes a spooled logical stream.
type Feed struct {
	ID feedback.FeedID `json:"id"`
	// Key is what the feed asks of the upstream now. A slot goes by the key of its share.
	Key   FeedKey            `json:"key"`
	Phase feedback.FeedPhase `json:"phase"`
	// Sharing is nil unless the feed has ever served several keys.
	Sharing *Sharing `json:"sharing,omitempty"`
	// Handovers say where the slots of its shares have gone on.
	Handovers []Handover `json:"handovers,omitempty"`
	// Begin is where the feed's log began, or zero if it has no log yet.
	Begin    protocol.LSN      `json:"begin,omitzero"`
	SystemID protocol.SystemID `json:"system_id,string"`
	History  protocol.History  `json:"history"`
	// Cut is set while the log is being cut back to a fork. History is the old one until then.
	Cut feedback.Cut `json:"cut,omitzero"`
	// SetAsideAt is a fork past which the log's items have been copied to a feed that is set aside.
	SetAsideAt protocol.LSN `json:"set_aside_at,omitzero"`
	// Trimmed has the last items that were trimmed from the log.
	// The feed had no others between them and the log's start.
	Trimmed feedback.Tail `json:"trimmed,omitzero"`
	// Diverged is set once the upstream is found to have other WAL on the same timeline, until a server shows the feed's
	// history again.
	Diverged *feedback.Divergence `json:"diverged,omitempty"`
	// Standby is the start time of the upstream, if that is a standby. It tells whether a promoted server is the same one.
	Standby string `json:"standby,omitzero"`
	// Encoding is the client_encoding of the feed's text, once the feed has streamed.
	Encoding string `json:"encoding,omitzero"`
	// PartialKey is the key before the settings that it lacked were read from the upstream.
	// A login that was stored in format 1 still asks for it in an outage.
	PartialKey *FeedKey `json:"partial_key,omitempty"`
	// Census and Restarts are what the feed has learned from reading the upstream's system catalogs.
	Census   feedback.Census   `json:"census,omitzero"`
	Restarts feedback.Restarts `json:"restarts,omitempty"`
	// Before QuietUntil it is expected, and harmless, that the upstream warns of a publication that did not exist yet.
	QuietUntil protocol.LSN `json:"quiet_until,omitzero"`
	// KeepUntil is how long the feed is kept without slots, so that a dropped slot can be restored.
	KeepUntil time.Time `json:"keep_until,omitzero"`
	// Parked says that the feed's slots do not fit into the spool, so that it takes in only what they make room for.
	// No other slot joins it. WALEnds are for its items that are still on the upstream.
	Parked  bool             `json:"parked,omitzero"`
	WALEnds feedback.WALEnds `json:"wal_ends,omitempty"`
	// Salvage is set on a retired feed that never had an upstream slot, and was decoded from old WAL.
	Salvage *Salvage `json:"salvage,omitempty"`
}

// Salvage is the state of a feed that is decoded from old WAL. It is immutable.
type Salvage struct {
	// Running says that the feed is being filled, up to Until. Problem says why the salvage never got there.
	Running bool            `json:"running,omitzero"`
	Until   protocol.LSN    `json:"until"`
	Problem *protocol.Error `json:"problem,omitempty"`
	// Doubtful are the positions of the transactions that may have been decoded wrongly, in order.
	Doubtful []protocol.LSN `json:"doubtful,omitempty"`
}

// feedSerial records the last feed number that was given out.
type feedSerial struct {
	Last feedback.FeedID `json:"last"`
}

func feedKey(id feedback.FeedID) recordKey {
	return recordKey{kind: kindFeed, name: fmt.Sprintf("%010d", id)}
}

// Feeds returns every feed, by number.
func (c *Catalog) Feeds() ([]Feed, error) { return listRecords[Feed](c, recordKey{kind: kindFeed}) }

// NextFeedID returns a number that no feed has had. It returns the same number until AddFeed has used it.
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
