package notify

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func receivable(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestABroadcastWakesOnlyThoseWhoCameBefore(t *testing.T) {
	var b Broadcast
	b.Fire()
	first, second := b.Next(), b.Next()
	if receivable(first) {
		t.Error("a waiter was woken by an earlier Fire")
	}
	b.Fire()
	b.Fire()
	if !receivable(first) || !receivable(second) || receivable(b.Next()) {
		t.Error("Fire must wake both earlier waiters, and no later one")
	}
}

func TestASignalKeepsOneValue(t *testing.T) {
	s := NewSignal()
	s.Raise()
	s.Raise()
	first, second := receivable(s), receivable(s)
	if !first || second {
		t.Errorf("received %t and then %t", first, second)
	}
	Signal(nil).Raise() // This must not block.
}

func TestAPauseEndsAtTheFirstOfItsThreeCauses(t *testing.T) {
	for _, c := range []struct {
		wake, cancel, want time.Duration
		goesOn             bool
	}{
		{wake: time.Hour, cancel: time.Hour, want: time.Minute, goesOn: true},
		{wake: time.Second, cancel: time.Hour, want: time.Second, goesOn: true},
		{wake: time.Hour, cancel: time.Second, want: time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.cancel)
			defer cancel()
			wake, start := NewSignal(), time.Now()
			defer time.AfterFunc(c.wake, wake.Raise).Stop()
			goesOn := Pause(ctx, time.Minute, wake)
			if goesOn != c.goesOn || time.Since(start) != c.want {
				t.Errorf("%+v: got %t after %v", c, goesOn, time.Since(start))
			}
		})
	}
}

func TestUntilEndsWithItsCauseOnlyIfFired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause, fired := errors.New("fired"), make(chan struct{})
		stopped, stop := Until(t.Context(), fired, cause)
		stop()
		ctx, stop := Until(t.Context(), fired, cause)
		defer stop()
		synctest.Wait()
		if ctx.Err() != nil {
			t.Error("the context ended by itself")
		}
		close(fired)
		synctest.Wait()
		if !errors.Is(context.Cause(ctx), cause) || !errors.Is(context.Cause(stopped), context.Canceled) {
			t.Errorf("the causes are %v and %v", context.Cause(ctx), context.Cause(stopped))
		}
	})
}

func TestARestGrowsWithTheClaimsUpToALimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for claims, want := range map[int]time.Duration{32: 0, 100: time.Millisecond, 4096: 10 * time.Millisecond} {
			start := time.Now()
			Rest(t.Context(), claims)
			if got := time.Since(start); got != want {
				t.Errorf("%d claims: rested %v, want %v", claims, got, want)
			}
		}
	})
}
