// Package queuetest writes feeds into a real spool, for the tests of the packages that read them.
package queuetest

import (
	"errors"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Start is where every feed begins.
const Start protocol.LSN = 50

// Position returns the commit LSN of the transaction with that ID.
func Position(xid protocol.XID) protocol.LSN { return 100 * protocol.LSN(xid) }

// End returns where the transaction with that ID ends.
func End(xid protocol.XID) protocol.LSN { return Position(xid) + 10 }

// Committed returns the commit time of the transaction with that ID.
func Committed(xid protocol.XID) time.Time { return time.Unix(1e9+int64(xid), 0) }

// Must ends the test at an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// OpenSpool opens a spool in a temporary directory, until the test ends.
func OpenSpool(t testing.TB) *spool.Spool {
	t.Helper()
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	Must(t, err)
	t.Cleanup(func() { Must(t, store.Close()) })
	return store
}

// Feed is a feed's record and its log, which a test fills.
type Feed struct {
	Record catalog.Feed
	Log    *feedlog.Log
	Writer *feedlog.Writer

	t testing.TB
}

// NewFeed returns an empty feed in a spool of its own. Its key asks for logical messages.
func NewFeed(t testing.TB) *Feed {
	t.Helper()
	record := catalog.Feed{ID: 1, Begin: Start}
	record.Key.Messages = true
	log, err := OpenSpool(t).FeedLogs().Create(record)
	Must(t, err)
	f := &Feed{Record: record, Log: log, Writer: log.Writer(), t: t}
	t.Cleanup(func() { Must(t, errors.Join(f.Writer.Close(), log.Close())) })
	return f
}

// Source returns the whole feed, for a consumer that has the feed's own key.
func (f *Feed) Source() *queue.Source {
	return queue.NewSource(f.Current, f.Log, feedback.Leg{Until: protocol.MaxLSN}, f.Record.Key, nil)
}

// Locate is a queue.Locator for the whole feed.
func (f *Feed) Locate(protocol.LSN) (*queue.Source, error) { return f.Source(), nil }

// Commit appends a transaction and makes it visible in a block of its own.
func (f *Feed) Commit(xid protocol.XID, messages ...[]byte) {
	f.t.Helper()
	f.Append(xid, messages...)
	Must(f.t, f.Writer.Commit())
}

// Append appends a transaction that has those messages between its Begin and its Commit. Each change refers to
// its table's definition, unless the transaction has Relation messages as one of format 1 does.
func (f *Feed) Append(xid protocol.XID, messages ...[]byte) {
	f.t.Helper()
	item := feedlog.Item{
		Kind: feedlog.ItemTransaction, Position: Position(xid), End: End(xid), FirstLSN: Position(xid) - 10,
		XID: xid, Committed: Committed(xid), Empty: len(messages) == 0,
	}
	frame := protocol.NoticeTransaction(xid, item.Position, item.End, item.Committed, "", "")
	Must(f.t, f.Writer.Add(item.FirstLSN, frame[0]))
	inline := false
	for _, message := range messages {
		m, err := protocol.ParseOutput(message)
		Must(f.t, err)
		switch {
		case m.Kind == protocol.OutOrigin:
			item.Replicated, item.Origin = true, protocol.ParseOrigin(message)
		case m.Kind == protocol.OutRelation, inline:
			inline = true
		case m.Kind == protocol.OutTruncate:
			f.use(protocol.TruncatedRelations(message)...)
		case m.Relation != 0:
			f.use(m.Relation)
		}
		Must(f.t, f.Writer.Add(item.FirstLSN, message))
	}
	Must(f.t, errors.Join(f.Writer.Add(item.End, frame[2]), f.Writer.Finish(item)))
}

func (f *Feed) use(tables ...protocol.RelationID) {
	for _, table := range tables {
		if !f.Writer.Defined(table) {
			Must(f.t, f.Writer.Define(table, [][]byte{Relation(table)}))
		}
		Must(f.t, f.Writer.Use(table))
	}
}

// Current returns a copy of the feed's record, as a queue.Source asks for it.
func (f *Feed) Current() *catalog.Feed { return new(f.Record) }
