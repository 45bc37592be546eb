// Package ledger keeps a list of the relay's slots on the upstream, so that a relay whose directory is lost can be
// recovered. docs/mechanisms.md has the method.
//
// The ledger is written when a slot comes, goes, changes or falls behind, and not while consumers keep up. A promise
// is in force and stored before the ledger has it, and stays in force until a ledger without it has been committed.
package ledger

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// format changes whenever an earlier release would misread a ledger.
	format = 1
	// maxSize is the most bytes that a ledger has before it is compressed.
	maxSize = 16 << 20
)

// Ledger is what the upstream keeps for a relay. It is immutable.
type Ledger struct {
	Format int `json:"format"`
	// Lineage is the writer's. Replaces has those of the lost relays before it, which must not run again.
	Lineage  uint64   `json:"lineage"`
	Replaces []uint64 `json:"replaces,omitempty"`
	// Timeline is the one that the entries' positions lie on.
	Timeline protocol.TimelineID `json:"timeline"`
	// Awaited are the slots of the standbys that the guard waits for. A promise lasts until they have its withdrawal.
	Awaited []protocol.SlotName `json:"awaited,omitempty"`
	// LastFeed is no lower than the number of any feed that an entry names.
	LastFeed feedback.FeedID        `json:"last_feed,omitzero"`
	Keys     []catalog.FeedKey      `json:"keys,omitempty"`
	Entries  []feedback.LedgerEntry `json:"entries,omitempty"`
	// Rules has the rule of each entry that gets a delay or holds from one.
	Rules map[protocol.SlotName]feedback.Rule `json:"rules,omitempty"`
}

// KeyOf returns an entry's key, or nil if that is not known.
func (l *Ledger) KeyOf(entry feedback.LedgerEntry) *catalog.FeedKey {
	if entry.Key < 1 || entry.Key > len(l.Keys) {
		return nil
	}
	return &l.Keys[entry.Key-1]
}

// outdates reports whether the ledger has to be written in place of an earlier one, which is nil if there is none.
func (l *Ledger) outdates(earlier *Ledger) bool {
	if earlier == nil {
		return len(l.Entries)+len(l.Replaces) > 0
	}
	current := func(e, before feedback.LedgerEntry) bool { return !e.Outdates(before) }
	return l.Lineage != earlier.Lineage || l.Timeline != earlier.Timeline || !slices.Equal(l.Awaited, earlier.Awaited) ||
		!slices.EqualFunc(l.Keys, earlier.Keys, catalog.FeedKey.Equal) ||
		!maps.EqualFunc(l.Rules, earlier.Rules, feedback.Rule.Equal) ||
		!slices.EqualFunc(l.Entries, earlier.Entries, current)
}

// add gives a slot its entry, unless nothing of it would be lost with the relay.
func (l *Ledger) add(s slots.Standing) {
	entry := feedback.LedgerEntry{
		Name: s.Name, From: s.Shown(), Feed: s.Promise.Feed, Moving: s.Phase != feedback.SlotOwned, Quota: s.Quota,
		Broken: s.Invalidated || s.HeldFor() != "" && !s.Unproven(), Xmins: s.Horizon != protocol.Horizon{},
	}
	if logical := s.Logical; logical != nil {
		entry.Database, entry.Plugin, entry.Failover = logical.Database, logical.Plugin, logical.Failover
		entry.TwoPhaseAt, entry.Fork = logical.TwoPhaseAt, logical.Fork
		entry.Gate = s.Queue.State().ForLedger(s.Queue.SkipsFrom(s.Flushed) > 0, s.Queue.SkipsFrom(0) > 0)
		entry.ID = uint64(logical.Gate)
	}
	steered := entry.Gate != feedback.Gate{} || entry.Quota != feedback.OwnQuota{}
	if s.Mirror || s.Phase == feedback.SlotUpstream && !steered {
		return
	}
	if s.Logical != nil {
		l.describeFeed(&entry, s.Info)
	}
	l.Entries, l.LastFeed = append(l.Entries, entry), max(l.LastFeed, entry.Feed)
}

// addRules notes what the rules in force give to the logical entries.
func (l *Ledger) addRules(rules feedback.Rulebook) {
	var logical []protocol.SlotName
	for _, entry := range l.Entries {
		if entry.Database != "" {
			logical = append(logical, entry.Name)
		}
	}
	l.Rules = rules.Beyond(nil, logical)
}

// describeFeed completes a logical slot's entry with what its feed, or its recovery, has.
func (l *Ledger) describeFeed(entry *feedback.LedgerEntry, s slots.Info) {
	switch share := s.Queue.Share(); {
	case s.AwaitsFeed():
		entry.Timeline = s.Recovery.Timeline
		if s.Recovery.Key != nil {
			entry.Key = l.number(*s.Recovery.Key)
		}
	case share != nil:
		record := share.Record()
		entry.Key, entry.Broken = l.number(share.Key()), entry.Broken || record.Diverged != nil
		if len(record.History) > 0 {
			entry.Timeline = record.History.Tip()
		}
	}
	if entry.Timeline == l.Timeline {
		entry.Timeline = 0
	}
}

// number returns a key's number, and adds the key if it is new.
func (l *Ledger) number(key catalog.FeedKey) int {
	key.TwoPhaseAt = 0 // Each entry has its own.
	if i := slices.IndexFunc(l.Keys, key.Equal); i >= 0 {
		return i + 1
	}
	l.Keys = append(l.Keys, key)
	return len(l.Keys)
}

// encode returns the ledger's text: JSON, compressed, in the URL alphabet of base64.
func (l *Ledger) encode() (string, error) {
	plain, err := json.Marshal(l)
	if err != nil {
		return "", err
	}
	if len(plain) > maxSize {
		return "", fmt.Errorf("the ledger would have more than %d MB", maxSize>>20)
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return base64.RawURLEncoding.EncodeToString(packed.Bytes()), err
}

// Decode reads a ledger's text. It returns nil for an empty one.
func Decode(text string) (l *Ledger, err error) {
	if text == "" {
		return l, nil
	}
	var plain []byte
	r, err := gzip.NewReader(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(text)))
	if err == nil {
		plain, err = io.ReadAll(io.LimitReader(r, maxSize))
	}
	l = new(Ledger)
	if err == nil {
		err = json.Unmarshal(plain, l)
	}
	if err == nil && l.Format != format {
		err = fmt.Errorf("it has the format %d, and this release reads %d", l.Format, format)
	}
	for _, entry := range l.Entries {
		err = errors.Join(err, entry.Name.Validate())
	}
	if err != nil {
		return nil, fmt.Errorf("the ledger on the upstream cannot be read: %w", err)
	}
	return l, nil
}
