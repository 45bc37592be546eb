package slotstest

import (
	"crypto/rand"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// Segment is the size of a WAL segment. The WAL log begins one segment after zero.
	Segment protocol.LSN = 1 << 20
	// SystemID identifies the cluster that the WAL and the feeds come from.
	SystemID protocol.SystemID = 7
)

// History is the history of the WAL and of the feeds.
var History = protocol.History{{ID: 1}}

// WriteWAL appends segments that do not compress, as received at a time.
func (r *Relay) WriteWAL(segments int, received time.Time) {
	r.t.Helper()
	walLog := r.Spool.WAL()
	if !walLog.View().Started() {
		source := wal.Source{SystemID: SystemID, SegmentSize: protocol.SegmentSize(Segment), History: History}
		Must(r.t, walLog.Begin(source, Segment))
	}
	writer, data := walLog.Writer(), make([]byte, protocol.MaxWALPayload)
	start := walLog.View().End()
	for pos := start; pos < start+protocol.LSN(segments)*Segment; pos += protocol.MaxWALPayload {
		_, _ = rand.Read(data) // It never fails.
		// The upstream seems far ahead, so the writer builds tables, and the log's size is known at once.
		Must(r.t, writer.Append(protocol.XLogData{Start: pos, ServerEnd: pos + 64*Segment, Data: data}, received))
	}
	Must(r.t, writer.Close())
}

// Key returns the key of one publication, which leaves no setting open.
func Key(publication string) catalog.FeedKey {
	key := catalog.FeedKey{Database: "postgres", Settings: map[string]string{}}
	key.Publications, key.Messages = []string{publication}, true
	for _, name := range feedback.ShapingSettings {
		key.Settings[name] = "default"
	}
	return key
}

// AddFeed makes an empty feed of a publication, which looks as if it were streaming.
func (r *Relay) AddFeed(publication string, begin protocol.LSN) *feeds.Feed {
	r.t.Helper()
	var pins feeds.Pins
	defer pins.Release()
	record := catalog.Feed{Key: Key(publication), SystemID: SystemID, History: History}
	feed, err := r.Feeds.Add(r.t.Context(), &pins, feeds.Addition{Record: record, Event: feedback.FeedCreate})
	Must(r.t, err)
	Must(r.t, feed.CreateLog(begin))
	Must(r.t, feed.Step(feedback.FeedBegin, func(record *catalog.Feed) { record.Begin = begin }))
	feed.Update(func(s *feeds.Status) { s.State = feedback.StreamRunning })
	feed.Proof.Begin("")
	return feed
}

// Commit appends the transactions from first to last to a feed, as received at a time. Each is a block of its own,
// and has the position and the commit time that package queuetest gives its ID.
func (r *Relay) Commit(feed *feeds.Feed, first, last protocol.XID, received time.Time) {
	r.t.Helper()
	writer := feed.Log().Writer()
	for xid := first; xid <= last; xid++ {
		item := feedlog.Item{
			Kind: feedlog.ItemTransaction, Position: queuetest.Position(xid), End: queuetest.End(xid),
			FirstLSN: queuetest.Position(xid) - 10, XID: xid, Committed: queuetest.Committed(xid),
		}
		writer.Stamp(received)
		for _, message := range protocol.NoticeTransaction(xid, item.Position, item.End, item.Committed, "test", "") {
			Must(r.t, writer.Add(item.FirstLSN, message))
		}
		Must(r.t, errors.Join(writer.Finish(item), writer.Commit()))
	}
	Must(r.t, writer.Close())
}

// Physical returns the record of a physical slot.
func Physical(name protocol.SlotName, flushed protocol.LSN) catalog.Slot {
	return catalog.Slot{Name: name, Flushed: flushed}
}

// Logical returns the record of a logical slot on a feed, which it reaches by way of some legs.
func Logical(name protocol.SlotName, flushed protocol.LSN, feed feedback.FeedID, legs ...feedback.Leg) catalog.Slot {
	route := feedback.Route{Legs: legs, Feed: feed}
	subscription := catalog.Subscription{Database: "postgres", Route: route, Gate: catalog.NewGateID()}
	return catalog.Slot{Name: name, Flushed: flushed, Logical: &subscription}
}

// Update makes a change to the slot table that must succeed.
func (r *Relay) Update(edit func(*slots.Tx) error) {
	r.t.Helper()
	Must(r.t, r.Slots.Update(r.t.Context(), commit.Local, edit))
}

// Add adds a slot by the first of some events, and takes it through the others. Without events the slot is created.
func (r *Relay) Add(record catalog.Slot, events ...feedback.SlotEvent) {
	r.t.Helper()
	if len(events) == 0 {
		events = []feedback.SlotEvent{feedback.SlotCreate}
	}
	r.Update(func(tx *slots.Tx) error {
		d, err := tx.Add(record, events[0])
		for i := 1; i < len(events) && err == nil; i++ {
			err = d.Step(events[i])
		}
		return err
	})
}

// Drop drops a slot as an operator would, so that it can be restored.
func (r *Relay) Drop(name protocol.SlotName) {
	r.t.Helper()
	r.Update(func(tx *slots.Tx) error { return tx.Slot(name).Drop(slots.Dropper{}) })
}

// Stored returns the record that the catalog has of a slot, or the zero record.
func (r *Relay) Stored(name protocol.SlotName) catalog.Slot {
	r.t.Helper()
	all, err := r.Spool.Catalog().Slots()
	Must(r.t, err)
	for _, record := range all {
		if record.Name == name {
			return record
		}
	}
	return catalog.Slot{}
}

// Audited returns the actions in the audit log, oldest first.
func (r *Relay) Audited() (actions []string) {
	r.t.Helper()
	entries, err := r.Spool.Catalog().AuditAfter(0)
	Must(r.t, err)
	for _, entry := range entries {
		actions = append(actions, entry.Action)
	}
	return actions
}

// Consumer is a client that remembers why the relay ended its connection.
type Consumer struct {
	*slots.Client
	// Lease is nil until the consumer streams.
	*slots.Lease
	// Ended gets the first cause.
	Ended chan error
}

// NewConsumer returns a consumer that does not stream.
func NewConsumer() *Consumer {
	c := &Consumer{Ended: make(chan error, 1)}
	c.Client = &slots.Client{ID: 1, ApplicationName: "consumer", Terminate: func(cause error) {
		select {
		case c.Ended <- cause:
		default:
		}
	}}
	return c
}

// Stream begins a stream from a position. The name may be that of a physical or a logical slot, or empty.
func (r *Relay) Stream(name protocol.SlotName, from protocol.LSN) *Consumer {
	r.t.Helper()
	c, record := NewConsumer(), r.Slots.Record(name)
	var err error
	if record.Logical == nil {
		c.Lease, err = r.Slots.LeasePhysical(c.Client, protocol.StartPhysical{Slot: name, Start: from, Timeline: 1})
		Must(r.t, err)
		return c
	}
	c.Lease, err = r.Slots.LeaseLogical(r.t.Context(), c.Client, name, r.Feeds.Get(record.Logical.Feed).Key())
	Must(r.t, err)
	_, _, err = c.Begin(r.t.Context(), from)
	Must(r.t, err)
	return c
}

// Confirm notes that the consumer was sent all before a position, and reports that it has flushed that.
func (c *Consumer) Confirm(pos protocol.LSN) error {
	c.Sent(pos)
	return c.Report(protocol.StandbyStatus{Write: pos, Flush: pos})
}
