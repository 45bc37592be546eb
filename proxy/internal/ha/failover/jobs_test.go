package failover

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestAFailedJobDelaysOnlyItsOwnSlotForAMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, refused := newJobs(nil), errors.New("refused")
		succeed := func(context.Context) error { return nil }
		j.start(t.Context(), "a", func(context.Context) error { return refused })
		<-j.ended
		if !errors.Is(j.failure("a"), refused) || j.running()["a"] {
			t.Fatalf("the failure is %v, and %v are running", j.failure("a"), j.running())
		}
		again, other := j.start(t.Context(), "a", succeed), j.start(t.Context(), "b", succeed)
		if again || !other {
			t.Errorf("the failed slot started: %t; another slot started: %t", again, other)
		}
		time.Sleep(retryPause)
		again = j.start(t.Context(), "a", succeed)
		synctest.Wait()
		if !again || j.failure("a") != nil {
			t.Errorf("the retry started: %t; the failure is %v", again, j.failure("a"))
		}
	})
}

func TestJobsPastTheLimitWaitTheirTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = maxJobs + 5
		j, finish := newJobs(nil), make(chan struct{})
		var begun atomic.Int32
		for i := range total {
			j.start(t.Context(), protocol.SlotName(fmt.Sprint("s", i)), func(context.Context) error {
				begun.Add(1)
				<-finish
				return nil
			})
		}
		for finished := range 2 {
			synctest.Wait()
			if int(begun.Load()) != maxJobs+finished || len(j.running()) != total-finished {
				t.Errorf("after %d jobs, %d have begun and %d are left", finished, begun.Load(), len(j.running()))
			}
			finish <- struct{}{}
		}
		close(finish)
	})
}
