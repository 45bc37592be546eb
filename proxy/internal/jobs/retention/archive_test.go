package retention

import (
	"context"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// stalled is an archive that has a feed up to its fifth item, and whose store says when it is asked, but never answers.
type stalled struct {
	Archive
	archive.Store
	asked chan struct{}
}

func (stalled) Enabled() bool { return true }

func (stalled) ArchivedFeed(catalog.Feed, *feedlog.Log) feedback.Spans {
	return feedback.Spans{{From: queuetest.Start, To: queuetest.End(5)}}
}

func (stalled) ReceivedBefore(feedback.FeedID, time.Time) protocol.LSN { return 0 }

func (stalled) Forget(map[feedback.FeedID]protocol.LSN) {}

func (s stalled) Get(ctx context.Context, _ string) ([]byte, archive.Version, error) {
	close(s.asked)
	<-ctx.Done()
	return nil, "", ctx.Err()
}

func TestPassesOverAnIdleFeedLeaveTheCatalogAlone(t *testing.T) {
	r := st.Open(t)
	feed, k := r.AddFeed("p", queuetest.Start), newKeeper(t, r)
	r.Commit(feed, 1, 5, longAgo)
	r.Add(st.Logical("subscriber", queuetest.End(5), feed.ID))
	k.options.Archive = stalled{}
	runPass(t, k)
	st.Equal(t, "cold", r.Spool.Cold()[feed.ID], feedback.Spans{{From: queuetest.Start, To: feed.Log().View().Cached}})
	before, _ := r.Spool.Catalog().Version()

	st.Must(t, k.pass(t.Context()))
	runPass(t, k)

	after, _ := r.Spool.Catalog().Version()
	st.Equal(t, "the catalog's version", after, before)
}

func TestAnEvacuationThatWaitsForTheStoreHoldsUpNoTrim(t *testing.T) {
	r, tier := st.Open(t), stalled{asked: make(chan struct{})}
	reader := archive.NewReader(tier, 1<<20)
	st.Must(t, r.Spool.Attach(reader))
	feed, k := r.AddFeed("p", queuetest.Start), newKeeper(t, r)
	r.Commit(feed, 1, 3, time.Now())
	k.options.Archive = tier
	reader.Use(&archive.Manifest{Logs: map[feedback.FeedID]archive.Log{feed.ID: {Index: archive.Index{
		{To: archive.Key{LSN: protocol.MaxLSN}, Object: archive.Object{Name: "piece"}},
	}}}})
	ended := make(chan error)
	go func() {
		_, err := k.Evacuate(t.Context(), feed, queuetest.End(4))
		ended <- err
	}()

	<-tier.asked
	free := k.mu.TryLock()
	reader.Close()
	st.Must(t, <-ended)
	st.Equal(t, "a trim can run", free, true)
	st.Equal(t, "the log's end", feed.Log().View().End, queuetest.End(5))
}
