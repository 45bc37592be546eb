// Package queue reads a feed's items as one slot would get them: their beginnings for
// the gate, and their tallies and rows for hold rules and operators. It changes nothing,
// and needs memory for one message at most.
//
// An item's changes are numbered from 1 as the feed has them, whether or not the slot
// wants them. A TRUNCATE takes a number for each of its tables.
package queue

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Source is the feed that serves a slot's items before Until. It is immutable.
type Source struct {
	Log   *spool.FeedLog
	Until protocol.LSN
	// Has is the feed's key, and Wants the consumer's. If they differ in their
	// publications, only changes to the published tables count.
	Has, Wants spool.FeedKey
	History    protocol.History
	// Failure is that of the slot's last feed. The consumer gets it once it has all that it can get.
	Failure *protocol.Error

	published protocol.Published
	narrowed  bool
	numbering feedback.Numbering
	charset   charset
	// salvage is nil for a feed from the upstream.
	salvage  *spool.Salvage
	encoding string
}

// NewSource describes a feed for a consumer that wants a key, whose publications have those tables.
func NewSource(feed spool.Feed, log *spool.FeedLog, until protocol.LSN, wants spool.FeedKey, published protocol.Published) *Source {
	digest := fnv.New64a()
	_, _ = fmt.Fprintf(digest, "%q %t", feed.Key.Publications, feed.Key.Messages)
	return &Source{
		Log: log, Until: until, Has: feed.Key, Wants: wants, History: feed.History, published: published,
		narrowed:  slices.ContainsFunc(feed.Key.Publications, func(name string) bool { return !slices.Contains(wants.Publications, name) }),
		numbering: feedback.Numbering(digest.Sum64()), charset: charsets[feed.Encoding], salvage: feed.Salvage, encoding: feed.Encoding,
	}
}

// Unwanted reports whether the consumer no longer asks for a table.
func (s *Source) Unwanted(table protocol.RelationID) bool {
	if !s.narrowed {
		return false
	}
	_, published := slices.BinarySearch(s.published.Tables, table)
	return !published
}

// OtherEncoding returns the encoding of the feed's text, if the consumer wants another.
func (s *Source) OtherEncoding() (has string, other bool) {
	has, wants := s.Has.Settings["client_encoding"], s.Wants.Settings["client_encoding"]
	if has == wants || wants == strings.ReplaceAll(s.encoding, "-", "") {
		return "", false
	}
	return cmp.Or(has, s.encoding), true
}

// Renamed reports whether the consumer wants a table's rows under a partition's or a root's name.
func (s *Source) Renamed(table protocol.RelationID) bool {
	_, related := slices.BinarySearch(s.published.Relatives, table)
	return related && s.narrowed
}
