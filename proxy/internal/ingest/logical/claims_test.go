package logical

import (
	"errors"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

// heldMirror lets every feed be acknowledged up to a position.
type heldMirror struct {
	Mirror
	at protocol.LSN
}

func (m heldMirror) FeedCeiling(catalog.Feed) protocol.LSN { return m.at }
func (heldMirror) Moved() <-chan struct{}                  { return nil }

// heldArchive lets every feed be acknowledged up to a position.
type heldArchive struct {
	Archive
	at protocol.LSN
}

func (a heldArchive) FeedCeiling(catalog.Feed) protocol.LSN { return a.at }
func (heldArchive) Moved() <-chan struct{}                  { return nil }

// fixture is a feed with five transactions, of which the first three are older than the margin.
type fixture struct {
	*st.Relay
	claims *streamClaims
}

func newFixture(t *testing.T) fixture {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 3, time.Now().Add(-48*time.Hour))
	r.Commit(feed, 4, 5, time.Now())
	limits, err := guard.Open(feedback.WaitFor{}, r.Spool.Catalog())
	st.Must(t, errors.Join(err, limits.Follow(st.History, "")))
	options := Options{Config: r.Config.Upstream, Claims: r.Claims, Guard: limits, Mirror: heldMirror{at: protocol.MaxLSN}}
	options.Archive = heldArchive{at: protocol.MaxLSN}
	options.Config.Margin = 24 * time.Hour
	votes := func(protocol.SlotName) bool { return false }
	waitsFor := func() feedback.Synchrony { return feedback.Synchrony{} }
	claims := &streamClaims{source: &source{Options: options, feed: feed}, votes: votes, waitsFor: waitsFor}
	return fixture{Relay: r, claims: claims}
}

func (f fixture) addSlot(events ...feedback.SlotEvent) {
	f.Add(st.Logical("s", queuetest.End(1), f.claims.feed.ID), events...)
}

func TestHowFarAFeedIsAcknowledged(t *testing.T) {
	releasing := []feedback.SlotEvent{feedback.SlotCreate, feedback.SlotRelease}
	for name, c := range map[string]struct {
		arrange func(fixture)
		want    protocol.LSN
	}{
		"before its first slot": {func(fixture) {}, queuetest.Start},
		"within the margin":     {func(f fixture) { f.addSlot() }, queuetest.End(1)},
		"once the margin has run out": {func(f fixture) {
			f.addSlot()
			f.claims.marginDue.Store(true)
		}, queuetest.End(3)},
		"without a margin": {func(f fixture) {
			f.addSlot()
			f.claims.Config.Margin = 0
		}, queuetest.End(5)},
		"during a release": {func(f fixture) {
			f.addSlot(releasing...)
			f.claims.Config.Margin = 0
		}, queuetest.End(1)},
		"while commits wait for it": {func(f fixture) {
			f.addSlot(releasing...)
			f.claims.votes = func(slot protocol.SlotName) bool { return slot == f.claims.feed.Slot }
		}, queuetest.End(5)},
		"with a mirror that is behind": {func(f fixture) {
			f.claims.Config.Margin, f.claims.Mirror = 0, heldMirror{at: queuetest.End(2)}
		}, queuetest.End(2)},
		"with a fork that it has not followed": {func(f fixture) {
			f.claims.Config.Margin = 0
			st.Must(t, f.claims.Guard.Follow(protocol.History{{ID: 1}, {ID: 2, Begin: queuetest.End(3) + 5}}, ""))
		}, queuetest.End(3)},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			c.arrange(f)

			summary, _ := f.claims.Read()
			status := f.claims.Status(summary, false)

			st.Equal(t, "flush position", status.Flush, c.want)
			st.Equal(t, "what the feed has noted", f.claims.feed.Status().Acknowledged, c.want)
		})
	}
}

func TestAPromiseOutlastsTheMarginAndTheSlotUntilItIsWithdrawn(t *testing.T) {
	f := newFixture(t)
	f.addSlot()
	promises, never := slots.NewPromises(f.Slots), func(protocol.SlotName) bool { return false }
	flush := func(answering bool) protocol.LSN {
		summary, _ := f.claims.Read()
		return f.claims.Status(summary, answering).Flush
	}
	st.Equal(t, "the promise before the feed's first stream", promises.Make(never)[0].Promise, catalog.Promise{})
	flush(false)
	st.Equal(t, "the promised feed", promises.Make(never)[0].Promise.Feed, f.claims.feed.ID)

	f.claims.marginDue.Store(true)
	st.Equal(t, "once the margin has run out", flush(false), queuetest.End(1))
	st.Equal(t, "an answer, which must not hold up a shutdown", flush(true), 0)
	st.Equal(t, "the next ledger's promise", promises.Make(never)[0].Promise, catalog.Promise{})
	f.Drop("s")
	f.Add(st.Logical("s", queuetest.End(5), f.claims.feed.ID))
	st.Equal(t, "with another slot of that name", flush(false), queuetest.End(1))

	promises.KeepOnly(nil)
	st.Equal(t, "once it is withdrawn", flush(false), queuetest.End(5))
}

func TestAStoredPromiseCountsFromTheStart(t *testing.T) {
	f := newFixture(t)
	f.addSlot()
	promise := catalog.Promise{Slot: "s", Gate: f.Stored("s").Logical.Gate, Feed: f.claims.feed.ID}
	st.Must(t, f.Spool.Catalog().PutLedger(catalog.Ledger{Promises: []catalog.Promise{promise}}))
	f.Restart()
	pace := feedback.SlotPace{Wanted: queuetest.End(5)}
	st.Equal(t, "the limit", f.Claims.Promised(promise.Feed, pace), queuetest.End(1))
}

func TestAFeedThatWaitsForAConsumerLooksAtTheMarginAgainByItself(t *testing.T) {
	f := newFixture(t)
	f.addSlot()

	for f.claims.feed.Status().Acknowledged != queuetest.End(3) {
		summary, changes := f.claims.Read()
		if f.claims.Status(summary, false).Flush < queuetest.End(3) {
			<-changes.Slots // The test hangs if nothing wakes the reporter.
		}
	}
}
