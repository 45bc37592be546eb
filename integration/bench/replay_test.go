package bench

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// compareDisturbances measures the latency of a live consumer of the relay while a replay or a loop keeps the
// machine busy.
func compareDisturbances(b *testing.B, l backlog, live *harness.Sink) {
	disturbed := newRow(peers, "That p99 while a low-priority consumer replays a backlog",
		"the same without it", "ms", aim{})
	served := newRow(peers, "That p99 by who serves the replay", "the primary", "ms", aim{})
	speed := newRow(alone, "The speed of the low-priority consumer's replay", "", "MiB/s", aim{})
	busy := newRow(alone, "Commit to arrival, p99, with no replay, and a low-priority loop on each core", "", "ms", aim{})
	p99During := func(disturb func(context.Context)) float64 {
		ctx, stop := context.WithCancel(b.Context())
		var disturbing sync.WaitGroup
		defer disturbing.Wait()
		defer stop()
		disturbing.Go(func() { disturb(ctx) })
		return quantile(latencies(l.World, l.primary, live), 0.99)
	}
	for round := range rounds {
		inTurns(round, func() {
			p99 := p99During(func(ctx context.Context) { speed.addOurs(l.replay(ctx, b, l.relay)) })
			disturbed.addOurs(p99)
			served.addOurs(p99)
		}, func() {
			disturbed.addTheirs(p99During(func(context.Context) {}))
			served.addTheirs(p99During(func(ctx context.Context) { l.replay(ctx, b, l.primary) }))
		})
		busy.addOurs(p99During(func(ctx context.Context) { spin(ctx, b) }))
	}
}

// replay has a consumer read the backlog again and again until ctx ends, and returns MiB/s.
// The consumer stands for one on another machine, so it gets no disk, and only the processor time that is left.
func (l backlog) replay(ctx context.Context, b *testing.B, source harness.Endpoint) float64 {
	memory, err := os.MkdirTemp("/dev/shm", "walrelay-")
	l.Must(errors.Join(err, os.Chmod(memory, 0o755)))
	defer func() { l.Must(os.RemoveAll(memory)) }()
	began, passes := time.Now(), 0
	for ; ctx.Err() == nil; passes++ {
		dir := filepath.Join(memory, "archive")
		l.CopyDir(l.archive, dir)
		consumer := l.Spawn("pg_receivewal", receiveArgs(source, dir, l.end, "--no-sync")...)
		l.Must(unix.SchedSetAttr(consumer.PID(), &unix.SchedAttr{Policy: unix.SCHED_IDLE}, 0))
		if consumer.Wait() != 0 {
			b.Error(consumer.Log())
		}
		l.Must(exec.CommandContext(b.Context(), "chrt", "--idle", "0", "rm", "-r", dir).Run())
	}
	return float64(passes) * mebibytes(l.end.Since(l.start)) / time.Since(began).Seconds()
}

// spin runs an idle-priority loop on each core until ctx ends. That shows what busy cores cost without a replay.
func spin(ctx context.Context, b *testing.B) {
	var loops sync.WaitGroup
	for range runtime.NumCPU() {
		loops.Go(func() {
			loop := exec.CommandContext(ctx, "chrt", "--idle", "0", "prlimit", "--cpu=60", "sha256sum", "/dev/zero")
			if err := loop.Run(); ctx.Err() == nil {
				b.Errorf("a loop ended early: %v", err)
			}
		})
	}
	loops.Wait()
}
