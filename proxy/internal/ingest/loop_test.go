package ingest

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/notify"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

const ms = time.Millisecond

var errLost = errors.New("the connection was lost")

// pauses runs a loop in a bubble, and returns the first so many pauses between its attempts.
// attempt is given the number of each, from zero, and says whether it got anywhere.
func pauses(t *testing.T, loop Loop, n int, attempt func(i int) bool) (between []time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var last time.Time
		loop.Failed = func(error) error { return nil }
		loop.Attempt = func(context.Context) (bool, error) {
			if !last.IsZero() {
				between = append(between, time.Since(last))
			}
			last = time.Now()
			if len(between) == n {
				cancel()
			}
			return attempt(len(between)), errLost
		}
		st.Must(t, loop.Run(ctx))
	})
	return between
}

func TestLoopBacksOffUntilAStreamGetsAnywhere(t *testing.T) {
	got := pauses(t, Loop{}, 10, func(i int) bool { return i == 8 })

	st.Equal(t, "pauses", got, []time.Duration{
		100 * ms, 200 * ms, 400 * ms, 800 * ms, 1600 * ms, 3200 * ms, 5000 * ms, 5000 * ms, 100 * ms, 200 * ms,
	})
}

func TestLoopGoesByTheLongestPauseOfTheMoment(t *testing.T) {
	longest := time.Minute
	got := pauses(t, Loop{MaxPause: func() time.Duration { return longest }}, 5, func(i int) bool {
		if i == 2 {
			longest = 150 * ms
		}
		return false
	})

	st.Equal(t, "pauses", got, []time.Duration{100 * ms, 200 * ms, 400 * ms, 150 * ms, 150 * ms})
}

func TestHopeDuringAnAttemptSparesThePauseAfterIt(t *testing.T) {
	var hope notify.Broadcast
	got := pauses(t, Loop{Hope: hope.Next}, 5, func(i int) bool {
		if i == 3 {
			hope.Fire()
		}
		return false
	})

	st.Equal(t, "pauses", got, []time.Duration{100 * ms, 200 * ms, 400 * ms, 0, 200 * ms})
}

func TestLoopEndsWithAFatalFailureAndReportsNoneAtAStop(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	loop := Loop{
		Attempt: func(context.Context) (bool, error) { return false, errLost },
		Failed:  func(cause error) error { return cause },
	}

	st.Is(t, "a fatal failure", loop.Run(ctx), errLost)
	stop()
	st.Is(t, "a failure while the relay stops", loop.Run(ctx), nil)
}
