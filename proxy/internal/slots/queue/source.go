package queue

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Source is the share of a feed that serves a slot's items before Until. It is immutable.
type Source struct {
	Log   *feedlog.Log
	Until protocol.LSN
	// Has is the key of the leg's share, and Wants is the key that the consumer asks for. If the two differ in their
	// publications, the leg's Fit says which tables count.
	Has, Wants catalog.FeedKey
	History    protocol.History
	// Failure is the error that stopped the slot's last feed, or nil. The consumer gets it after the last item.
	Failure *protocol.Error

	// record is nil in a source that is for no share. from is where the share begins.
	record func() *catalog.Feed
	share  feedback.ShareID
	from   protocol.LSN
	// check is the argument of Checked, or nil.
	check func() error
	// wait is the argument of Waiting, or nil.
	wait archive.Waiter

	mismatch  feedback.Mismatch
	numbering feedback.Numbering
	charset   charset
	// salvage is nil for a feed from the upstream.
	salvage  *catalog.Salvage
	encoding string
	// twoPhaseSince is zero unless the consumer gets PREPAREs from this source. keptFrom is the leg's From.
	twoPhaseSince, keptFrom protocol.LSN
}

// NewSource describes a leg on a feed, for a consumer that wants a key and has copied some tables. record returns the
// feed's present record.
func NewSource(
	record func() *catalog.Feed, log *feedlog.Log, leg feedback.Leg, wants catalog.FeedKey, copied feedback.Copied,
) *Source {
	feed := record()
	share := feed.Share(leg.Share)
	digest := fnv.New64a()
	_, _ = fmt.Fprintf(digest, "%q %t", share.Key.Publications, share.Key.Messages)
	return &Source{
		Log: log, Until: leg.Until, Has: share.Key, Wants: wants, History: feed.History,
		record: record, share: leg.Share, from: share.From,
		mismatch: share.Key.Mismatch(wants, leg, copied), numbering: feedback.Numbering(digest.Sum64()),
		charset: charsets[feed.Encoding], salvage: feed.Salvage, encoding: feed.Encoding,
		twoPhaseSince: leg.TwoPhaseOn(wants.TwoPhaseAt), keptFrom: leg.From,
	}
}

// NewRawSource describes all that a feed has, for whichever of its keys.
func NewRawSource(feed catalog.Feed, log *feedlog.Log) *Source {
	if !feed.Key.Plugin.Opaque() {
		feed.Key.Messages, feed.Key.NoOrigin = true, false
	}
	feed.Sharing = nil
	s := NewSource(func() *catalog.Feed { return &feed }, log, feedback.Leg{Until: protocol.MaxLSN}, feed.Key, nil)
	s.record = nil
	return s
}

// Checked returns the source with a check that follows each view of the log. A reader finds no item in a view, and does
// not reach its end, if that fails.
func (s *Source) Checked(check func() error) *Source {
	checked := *s
	checked.check = check
	return &checked
}

// Waiting returns the source with a function that its readers call whenever the archive's store has yet to answer.
func (s *Source) Waiting(wait archive.Waiter) *Source {
	waiting := *s
	waiting.wait = wait
	return &waiting
}

// logReader returns a reader of the whole log.
func logReader(log *feedlog.Log, pos protocol.LSN, wait archive.Waiter) (*feedlog.Reader, error) {
	reader, err := log.Reader(pos)
	if err == nil {
		reader.WaitWith(wait)
	}
	return reader, err
}

// Start returns the first position that the source has in a view of its log.
func (s *Source) Start(view *feedlog.View) protocol.LSN { return max(view.Start, s.from) }

// Exact reports whether the source is its slot's last one, and has just what the consumer asks for.
func (s *Source) Exact() bool {
	_, otherEncoding := s.OtherEncoding()
	return s.Until == protocol.MaxLSN && s.salvage == nil && !otherEncoding && s.Has.Selection.Equal(s.Wants.Selection) &&
		len(s.mismatch.Reservations()) == 0
}

// unwanted reports whether the consumer no longer asks for a table.
func (s *Source) unwanted(table protocol.RelationID) bool {
	return s.mismatch.Fit != nil && s.mismatch.Fit.Omits(table)
}

// OtherEncoding returns the encoding of the feed's text, if the consumer wants another encoding.
func (s *Source) OtherEncoding() (has string, other bool) {
	has, wants := s.Has.Settings["client_encoding"], s.Wants.Settings["client_encoding"]
	if has == wants || wants == strings.ReplaceAll(s.encoding, "-", "") {
		return "", false
	}
	return cmp.Or(has, s.encoding), true
}
