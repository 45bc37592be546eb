// Package jumpy stands in for the clock in a test build of the relay. Each SIGUSR2 sets its
// wall clock two days forward and leaves its monotonic clock alone, as setting a machine's clock does.
package jumpy

import (
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

var ahead atomic.Int64

func init() {
	jumps := make(chan os.Signal, 1)
	signal.Notify(jumps, syscall.SIGUSR2)
	go func() {
		for range jumps {
			ahead.Add(int64(48 * time.Hour))
			fmt.Fprintln(os.Stderr, "the wall clock has jumped")
		}
	}()
}

// Now stands in for time.Now. Package time has no way to move only one of a time's
// two readings, so this moves both, and puts back the field that has the monotonic one.
func Now() time.Time {
	now, by := time.Now(), time.Duration(ahead.Load())
	moved := now.Add(by)
	(*[2]int64)(unsafe.Pointer(&moved))[1] -= int64(by)
	if moved.Sub(now) != 0 || moved.Round(0).Sub(now) != by {
		panic("time.Time has another layout")
	}
	return moved
}

// Since stands in for time.Since.
func Since(t time.Time) time.Duration { return Now().Sub(t) }

// Until stands in for time.Until.
func Until(t time.Time) time.Duration { return t.Sub(Now()) }
