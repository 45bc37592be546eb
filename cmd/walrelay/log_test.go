package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/proxy/config"
)

type logLine struct {
	Level, Message string
	Lines          int
}

// logReader is the far end of a JSON log. It takes delay for each line, and takes none while it is stalled.
type logReader struct {
	delay time.Duration

	mu      sync.Mutex
	resumed chan struct{}
	lines   []logLine
}

func (r *logReader) stall() (resume func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	resumed := make(chan struct{})
	r.resumed = resumed
	return func() { close(resumed) }
}

func (r *logReader) Write(text []byte) (int, error) {
	r.mu.Lock()
	resumed := r.resumed
	r.mu.Unlock()
	if resumed != nil {
		<-resumed
	}
	time.Sleep(r.delay)
	var line logLine
	if err := json.Unmarshal(text, &line); err != nil {
		line.Message = "not JSON: " + string(text)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, line)
	return len(text), nil
}

func (r *logReader) read() []logLine {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.lines)
}

func (r *logReader) expect(t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for _, line := range r.read() {
		got = append(got, line.Message)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the log has %q, want %q", got, want)
	}
}

// errorLog returns a logger whose level is above that of the line about dropped lines.
func errorLog(reader *logReader) *zap.Logger {
	log, _ := newLogger(config.JSON, zap.NewAtomicLevelAt(zap.ErrorLevel), reader)
	return log
}

func takes(t *testing.T, want time.Duration, action func()) {
	t.Helper()
	start := time.Now()
	action()
	if got := time.Since(start); got != want {
		t.Errorf("took %v, want %v", got, want)
	}
}

func TestALogCallWaitsForItsLineExceptDuringAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := &logReader{delay: time.Millisecond}
		log := errorLog(reader)
		takes(t, reader.delay, func() { log.Error("before") })
		reader.expect(t, "before")

		resume := reader.stall()
		takes(t, logPatience, func() { log.Error("stuck") })
		takes(t, 0, func() { log.Error("queued") })
		resume()
		takes(t, 2*reader.delay, func() { _ = log.Sync() })

		takes(t, reader.delay, func() { log.Error("after") })
		reader.expect(t, "before", "stuck", "queued", "after")
	})
}

func TestASlowReaderHoldsNoCallerForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := &logReader{delay: logPatience / 3}
		log := errorLog(reader)
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { log.Error("line") })
		}
		takes(t, logPatience, callers.Wait)
		_ = log.Sync()
		reader.expect(t, slices.Repeat([]string{"line"}, 10)...)
	})
}

func TestLinesPastTheBoundAreDroppedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total, padding = 3000, 1000
		reader := new(logReader)
		log := errorLog(reader)
		for range 2 { // The second stall must begin with an empty queue and a count of zero.
			before := len(reader.read())
			resume := reader.stall()
			takes(t, logPatience, func() {
				for i := range total - 1 {
					log.Error(fmt.Sprint(i), zap.String("padding", strings.Repeat("x", padding)))
				}
				log.Error("short") // It might fit, but would hide where the gap is.
			})
			resume()
			synctest.Wait()

			lines := reader.read()[before:]
			kept, gap := lines[:len(lines)-1], lines[len(lines)-1]
			for i, line := range kept {
				if line.Message != fmt.Sprint(i) {
					t.Fatalf("line %d is %+v", i, line)
				}
			}
			if size := len(kept) * padding; size > maxQueuedLogBytes || size < maxQueuedLogBytes*8/10 {
				t.Errorf("%d lines were kept", len(kept))
			}
			if gap.Level != "warn" || !strings.Contains(gap.Message, "dropped") || gap.Lines != total-len(kept) {
				t.Errorf("after %d of %d lines comes %+v", len(kept), total, gap)
			}
		}
	})
}

func TestALineLargerThanTheQueueReachesAReaderThatKeepsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := new(logReader)
		errorLog(reader).Error("large", zap.String("padding", strings.Repeat("x", 2*maxQueuedLogBytes)))
		reader.expect(t, "large")
	})
}

// noExit takes the place of the exit after a fatal line.
type noExit struct{}

func (noExit) OnWrite(*zapcore.CheckedEntry, []zap.Field) {}

func TestAFatalLineIsFlushedWithABoundedWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := new(logReader)
		log := errorLog(reader).WithOptions(zap.WithFatalHook(noExit{}))
		time.AfterFunc(time.Second, reader.stall())
		takes(t, time.Second, func() { log.Fatal("late") })
		reader.expect(t, "late")

		defer reader.stall()()
		takes(t, logPatience+logFlushPatience, func() { log.Fatal("never") })
		if err := log.Sync(); !errors.Is(err, errLogStalled) {
			t.Errorf("Sync returned %v", err)
		}
	})
}

type brokenPipe struct{}

func (brokenPipe) Write([]byte) (int, error) { return 0, syscall.EPIPE }

func TestAReaderThatHasGoneHoldsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, _ := newLogger(config.JSON, zap.NewAtomicLevel(), brokenPipe{})
		takes(t, 0, func() {
			log.Info("lost")
			_ = log.Sync()
		})
	})
}
