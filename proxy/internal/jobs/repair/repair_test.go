package repair

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
	"github.com/walrelay/walrelay/spool/damage"
)

// newRepairer returns the repairer of a relay in an outage.
func newRepairer(t *testing.T, r *st.Relay) *Repairer {
	down := clustertest.Open(t, r)
	return &Repairer{
		Spool: r.Spool, Dialer: clustertest.Dialer(t, "walrelay"), Cluster: down, Log: r.Log,
		Feeds: &FeedRepairer{
			Feeds: r.Feeds, Claims: r.Claims, Control: cluster.NewControl(down), Retention: &retention.Keeper{},
		},
	}
}

// damageWAL changes a byte in the middle of the largest table of a relay that is closed. That is one of its WAL's.
func damageWAL(t *testing.T, r *st.Relay) {
	t.Helper()
	tables, err := filepath.Glob(filepath.Join(r.Config.DataDir, "*", "*.sst"))
	st.Must(t, err)
	var path string
	var largest []byte
	for _, table := range tables {
		content, err := os.ReadFile(table)
		st.Must(t, err)
		if len(content) > len(largest) {
			path, largest = table, content
		}
	}
	largest[len(largest)/2] ^= 0xff
	st.Must(t, os.WriteFile(path, largest, 0o600))
}

func ignoreProgress(admin.VerifyProgress) {}

func TestVerifyFindsDamageInAStoppedRelay(t *testing.T) {
	r := st.Open(t)
	r.WriteWAL(2, time.Now())
	r.Commit(r.AddFeed("p", queuetest.Start), 1, 3, time.Now())
	_, err := VerifyStopped(t.Context(), r.Config.DataDir, ignoreProgress)
	st.Equal(t, "refused while the relay runs", err != nil, true)
	r.Close()
	sound, err := VerifyStopped(t.Context(), r.Config.DataDir, ignoreProgress)
	st.Must(t, err)
	st.Equal(t, "a sound spool is read, and passes", sound.OK && sound.CheckedBytes >= 2*uint64(st.Segment), true)

	damageWAL(t, r)

	damaged, err := VerifyStopped(t.Context(), r.Config.DataDir, ignoreProgress)
	st.Must(t, err)
	st.Equal(t, "a damaged spool passes", damaged.OK, false)
	st.Equal(t, "damaged parts", len(damaged.Damage), 1)
}

func TestDamageThatCannotBeFetchedIsLoggedOnceAndShowsItsLatestCause(t *testing.T) {
	r := st.Open(t)
	r.WriteWAL(2, time.Now())
	r.Close()
	damageWAL(t, r)
	r.Restart()
	repairer := newRepairer(t, r)
	_, err := repairer.Verify(t.Context(), ignoreProgress)
	st.Must(t, err)
	expectNote := func(want string) {
		t.Helper()
		repairer.pass(t.Context())
		if damaged := repairer.Damage(); len(damaged) != 1 || !strings.Contains(damaged[0].Note, want) {
			t.Errorf("got %+v, want one part with the note %q", damaged, want)
		}
	}

	expectNote("could not connect")
	repairer.Cluster.NoteFailure(feedback.StreamHalted, cluster.OtherSystem("walrelay", 8, st.SystemID))
	expectNote("another database system")

	st.Equal(t, "lines", r.Logged("cannot be fetched again"), 1)
}

func TestAFeedIsNotCutUnlessTheUpstreamIsSureToSendItAgain(t *testing.T) {
	for want, arrange := range map[string]func(*Repairer, *feeds.Feed){
		"could not connect": func(*Repairer, *feeds.Feed) {},
		"has let these changes go": func(_ *Repairer, f *feeds.Feed) {
			f.Update(func(s *feeds.Status) { s.Acknowledged = queuetest.End(2) })
		},
		"has no upstream slot": func(_ *Repairer, f *feeds.Feed) { st.Must(t, f.Step(feedback.FeedStop, nil)) },
		"left to the mirror": func(r *Repairer, _ *feeds.Feed) {
			r.Cluster, r.Feeds = nil, nil
			r.Refetch = func(damage.Range) error { return errors.New("left to the mirror") }
		},
	} {
		t.Run(want, func(t *testing.T) {
			r := st.Open(t)
			repairer, feed := newRepairer(t, r), r.AddFeed("p", queuetest.Start)
			r.Commit(feed, 1, 3, time.Now())
			arrange(repairer, feed)

			err := repairer.repair(t.Context(), damage.Range{Feed: feed.ID, From: queuetest.End(1), To: queuetest.End(2)})

			if !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v", err)
			}
			st.Equal(t, "the log's end", feed.Log().View().End, queuetest.End(3))
			st.Equal(t, "the feed is free again", feed.TryLock() != nil, true)
		})
	}
}

func TestARepairWaitsForTheJobsThatUseItsFeed(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	new(feeds.Pins).TryAdd(feed)
	feed.Update(func(s *feeds.Status) { s.Acknowledged = 300 }) // So nothing but the pin makes the repair wait.

	err := newRepairer(t, r).repair(st.Impatient(), damage.Range{Feed: feed.ID, From: 100, To: 200})

	st.Is(t, "error", err, st.ErrWouldWait)
}
