package feeds_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

func TestPinsShareAFeedAndALockHasItAlone(t *testing.T) {
	feed := st.Open(t).AddFeed("p", 100)
	var first, second feeds.Pins
	st.Equal(t, "pins", []bool{first.TryAdd(feed), first.TryAdd(feed), second.TryAdd(feed)}, []bool{true, true, true})

	first.Release()
	first.Release() // A second release must not let another job's pin go.
	st.Equal(t, "locked while one pin is left", feed.TryLock() != nil, false)
	second.Release()
	unlock, err := feed.Lock(st.Impatient())
	st.Must(t, err)

	st.Is(t, "a pin on a locked feed", first.Add(st.Impatient(), feed), st.ErrWouldWait)
	_, err = feed.Lock(st.Impatient())
	st.Is(t, "a second lock", err, st.ErrWouldWait)
	unlock()
	st.Equal(t, "locked after the failed attempts", feed.TryLock() != nil, true)
}

func TestAJobThatWaitsForTheLockDoesNotKeepOthersFromPinning(t *testing.T) {
	feed := st.Open(t).AddFeed("p", 100)
	synctest.Test(t, func(t *testing.T) {
		var first, second feeds.Pins
		first.TryAdd(feed)
		var locked atomic.Bool
		go func() {
			_, err := feed.Lock(t.Context())
			locked.Store(err == nil)
		}()
		synctest.Wait()

		st.Equal(t, "pinned past the waiting job", second.TryAdd(feed), true)
		first.Release()
		synctest.Wait()
		st.Equal(t, "locked while one pin is left", locked.Load(), false)
		second.Release()
		synctest.Wait()
		st.Equal(t, "locked once none is left", locked.Load(), true)
	})
}

func TestPinHealthyChoosesAgainIfItsFeedFailsMeanwhile(t *testing.T) {
	r := st.Open(t)
	r.AddFeed("q", 100)
	r.AddFeed("p", 400)
	next, oldest := r.AddFeed("p", 300), r.AddFeed("p", 200)
	synctest.Test(t, func(t *testing.T) {
		unlock := oldest.TryLock()
		go func() {
			synctest.Wait()
			oldest.Update(fail)
			unlock()
		}()
		var pins feeds.Pins

		pinned, err := r.Feeds.PinHealthy(t.Context(), &pins, st.Key("p"))

		st.Must(t, err)
		st.Equal(t, "feed", pinned.ID, next.ID)
		st.Equal(t, "it can be locked", pinned.TryLock() != nil, false)
	})
}
