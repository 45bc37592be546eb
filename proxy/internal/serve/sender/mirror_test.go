package sender

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// oneFeed is the router and the progress of a stream of a whole feed.
type oneFeed struct{ source *queue.Source }

func (f oneFeed) Source(protocol.LSN) (*queue.Source, error) { return f.source, nil }
func (oneFeed) Rerouted() <-chan struct{}                    { return nil }
func (oneFeed) Sent(protocol.LSN)                            {}
func (oneFeed) Report(protocol.StandbyStatus) error          { return nil }
func (oneFeed) ReportHorizon(protocol.Horizon) error         { return nil }

func TestMirrorGetsDoubtfulTransactions(t *testing.T) {
	const start, commit, end = 100, 200, 300
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	check(err)
	defer func() { check(store.Close()) }()
	record := catalog.Feed{ID: 1, Begin: start, Salvage: &catalog.Salvage{Doubtful: []protocol.LSN{commit}}}
	log, err := store.FeedLogs().Create(record)
	check(err)
	defer func() { check(log.Close()) }()

	number := binary.BigEndian.AppendUint64
	messages := [][]byte{
		append(number(number([]byte("B"), commit), 0), 0, 0, 0, 7),
		[]byte("I\x00\x00\x00\x01N\x00\x00"),
		number(number(number([]byte("C\x00"), commit), end), 0),
	}
	w, received := log.Writer(), time.Now().Add(-time.Hour).Truncate(time.Second)
	w.Stamp(received)
	for _, m := range messages {
		check(w.Add(commit, m))
	}
	check(errors.Join(w.Finish(feedlog.Item{Kind: feedlog.ItemTransaction, Position: commit, End: end}), w.Close()))

	near, far := net.Pipe()
	mirror := wire.New(far, 4096, 4096)
	feed := oneFeed{queue.NewRawSource(record, log)}
	var sending sync.WaitGroup
	sending.Go(func() {
		consumer := Consumer{Conn: wire.New(near, 4096, 4096), Progress: feed}
		_, _ = New(nil, nil, nil, feedback.DefaultMemory).StreamCopy(context.Background(), consumer, feed, start)
	})
	defer sending.Wait()
	defer mirror.Close()
	defer mirror.BindReads(t.Context(), 10*time.Second)()

	_, err = mirror.Next() // CopyBothResponse.
	check(err)
	for _, want := range messages {
		m, err := mirror.Next()
		check(err)
		got, err := protocol.ParseXLogData(m.Body)
		check(err)
		if string(got.Data) != string(want) || !got.Time.Equal(received) {
			t.Fatalf("got %q at %s, want %q at %s", got.Data, got.Time, want, received)
		}
	}
}
