package logical

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// transaction returns what the upstream sends for a transaction with some messages.
func transaction(xid protocol.XID, messages ...[]byte) (stream []protocol.XLogData) {
	frame := protocol.NoticeTransaction(xid, queuetest.Position(xid), queuetest.End(xid), queuetest.Committed(xid), "", "")
	for i, data := range slices.Concat(frame[:1], messages, frame[2:]) {
		stream = append(stream, protocol.XLogData{Start: queuetest.Position(xid) - 40 + protocol.LSN(i), Data: data})
	}
	return stream
}

func pack(p *packer, streams ...[]protocol.XLogData) error {
	for _, m := range slices.Concat(streams...) {
		m.Data = bytes.Clone(m.Data)
		if err := p.add(m); err != nil {
			return err
		}
		clear(m.Data) // A connection reuses its buffer.
	}
	return p.Commit()
}

// read returns the headers of a log's items, and a line for each item. That has the first letter of each message.
// A definition is in brackets if the upstream sent it at that place, and else in parentheses.
func read(t *testing.T, log *feedlog.Log) (items []feedlog.Item, lines []string) {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(view.Start)
	st.Must(t, err)
	for {
		item, found, err := reader.Peek(view)
		st.Must(t, err)
		if !found {
			return items, lines
		}
		var words []string
		for entry := (feedlog.Entry{}); entry.End == 0; {
			entry, _, err = reader.Next(view)
			st.Must(t, err)
			words = append(words, describeEntry(t, log, entry))
		}
		item.Committed, item.Received = item.Committed.Local(), time.Time{}
		items, lines = append(items, item), append(lines, strings.Join(words, " "))
	}
}

func describeEntry(t *testing.T, log *feedlog.Log, entry feedlog.Entry) string {
	if entry.Definition == nil {
		return string(entry.Data[:1])
	}
	messages, err := log.Definition(*entry.Definition)
	st.Must(t, err)
	var kinds []byte
	for _, message := range messages {
		kinds = append(kinds, message[0])
	}
	if entry.Definition.Sent {
		return fmt.Sprintf("[%s%d]", kinds, entry.Definition.Table)
	}
	return fmt.Sprintf("(%s%d)", kinds, entry.Definition.Table)
}

func TestEveryItemRefersToTheDefinitionsThatItNeeds(t *testing.T) {
	feed := queuetest.NewFeed(t)
	relation, insert := queuetest.Relation, func(table protocol.RelationID) []byte { return queuetest.Insert(table, "v") }

	st.Must(t, pack(newPacker(feed.Writer),
		transaction(1, queuetest.Type(), relation(1), insert(1), insert(1)),
		transaction(2, insert(1), relation(2), insert(2)),
		transaction(3, relation(3), queuetest.Truncate(2, 3, 1)),
		transaction(4, insert(1), relation(1), insert(1)),
		transaction(5, relation(4), relation(5), insert(4)), // A partition's change comes with its root's definition too.
	))

	_, lines := read(t, feed.Log)
	st.Equal(t, "items", lines, []string{
		"B [YR1] I I C",
		"B (YR1) I [R2] I C",
		"B (R2) [R3] (YR1) T C",
		"B (YR1) I [R1] I C",
		"B [R4] [R5] I C",
	})
}

func TestADefinitionFromTheOverlapServesALaterChange(t *testing.T) {
	feed := queuetest.NewFeed(t)
	p := newPacker(feed.Writer)
	for _, message := range [][]byte{queuetest.Type(), queuetest.Relation(1), queuetest.Relation(2)} {
		out, err := protocol.ParseOutput(message)
		st.Must(t, err)
		p.learn(out, message)
		clear(message)
	}

	st.Must(t, pack(p, transaction(1, queuetest.Insert(2, "v"), queuetest.Insert(1, "v"))))

	_, lines := read(t, feed.Log)
	st.Equal(t, "items", lines, []string{"B [R2] I [YR1] I C"})
}

func TestHeadersSayWhatAnItemIs(t *testing.T) {
	feed := queuetest.NewFeed(t)
	header := func(xid protocol.XID, firstLSN protocol.LSN) feedlog.Item {
		return feedlog.Item{
			Kind: feedlog.ItemTransaction, Position: queuetest.Position(xid), End: queuetest.End(xid), FirstLSN: firstLSN,
			XID: xid, Committed: queuetest.Committed(xid),
		}
	}
	replicated, empty, plain := header(1, 61), header(2, 160), header(3, 260)
	replicated.Replicated, replicated.Origin, empty.Empty = true, "elsewhere", true
	plain.Addressed, plain.HasMessage = true, true // It has no change to a table, for anybody.

	st.Must(t, pack(newPacker(feed.Writer),
		transaction(1, queuetest.Origin("elsewhere")), transaction(2), transaction(3, queuetest.Message("text"))))

	items, _ := read(t, feed.Log)
	st.Equal(t, "headers", items, []feedlog.Item{replicated, empty, plain})
}

func TestWhatCannotBePackedFailsTheFeed(t *testing.T) {
	change := transaction(2, queuetest.Relation(1), queuetest.Insert(1, "v"))
	for name, stream := range map[string][]protocol.XLogData{
		"a change without its definition": transaction(2, queuetest.Insert(1, "v")),
		"a change outside a transaction":  change[1:],
		"a Begin within a transaction":    slices.Concat(change[:3], transaction(3)),
		"a transaction that was stored":   transaction(1),
		"a message that is cut short":     {{Data: []byte("B")}},
	} {
		t.Run(name, func(t *testing.T) {
			feed := queuetest.NewFeed(t)
			p := newPacker(feed.Writer)
			st.Must(t, pack(p, transaction(1)))

			st.Refused(t, "error", pack(p, stream), protocol.InternalError)

			st.Must(t, p.Commit())
			st.Equal(t, "the log's end", feed.Log.View().End, queuetest.End(1))
		})
	}
}

func TestAnImportReachesAPositionOnlyBetweenTransactions(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	importer, grown := NewImporter(feed), r.Feeds.Grown()
	for _, m := range transaction(1) {
		st.Must(t, importer.Add(m))
	}

	st.Must(t, importer.Reach(150))
	st.Equal(t, "readers were woken", notify.Fired(grown), true)
	st.Must(t, importer.Add(transaction(2)[0]))
	st.Equal(t, "refused within a transaction", importer.Reach(300) != nil, true)
	st.Must(t, importer.Close())

	_, lines := read(t, feed.Log())
	st.Equal(t, "items", lines, []string{"B C"})
	st.Equal(t, "the log's end", feed.Log().View().End, 150)
}
