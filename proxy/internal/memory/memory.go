// Package memory keeps the process within max_memory. The sums are feedback.MemoryBudget's.
//
// Feeds and sessions have fixed shares, and one that would not fit is refused. Streams share a Pool for what they
// read. The collector's limit bounds the garbage.
package memory

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

const hint = "Set max_memory to at least %dMB, and restart the relay."

// Budget returns the budget for a max_memory, which is zero if it is not set.
func Budget(maxMemory uint64) feedback.MemoryBudget {
	if maxMemory != 0 {
		return feedback.MemoryBudget(maxMemory)
	}
	limit, err := memlimit.FromCgroup()
	if err != nil { // There is no control group, or it has no limit.
		limit = 0
	}
	return feedback.DefaultMemoryWithin(limit)
}

// CheckFeeds fails unless that many feeds fit beside the sessions, and have a consumer each.
func CheckFeeds(budget feedback.MemoryBudget, users feedback.MemoryUsers) error {
	users.Sessions = max(users.Sessions, users.Feeds)
	if budget.Fits(users) {
		return nil
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"max_memory of %dMB has no room for %d feeds and %d sessions", budget>>20, users.Feeds, users.Sessions).
		WithHint(hint, budget.Needed(users)>>20)
}

// CheckSessions returns the error for a client if that many sessions do not fit beside the feeds.
func CheckSessions(budget feedback.MemoryBudget, users feedback.MemoryUsers) error {
	if budget.Fits(users) {
		return nil
	}
	return protocol.Fatalf(protocol.TooManyConnections, "sorry, too many clients already").
		WithDetail("The relay's max_memory of %dMB leaves room for %d sessions.", budget>>20, users.Sessions-1).
		WithHint("Raise max_memory, and restart the relay.")
}

// LimitGarbage has Go's collector keep the process within a budget. A lower GOMEMLIMIT stays. Unless GOGC is set, it
// also follows feedback.GarbagePercent until ctx ends.
func LimitGarbage(ctx context.Context, budget feedback.MemoryBudget) {
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), budget.HeapLimit()))
	if os.Getenv("GOGC") == "" {
		pace(ctx, feedback.GarbagePercent(0))
	}
}

// pace changes the collector's percentage from the one in force if need be, now and after each collection.
func pace(ctx context.Context, inForce int) {
	if ctx.Err() != nil {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	percent := feedback.GarbagePercent(live[0].Value.Uint64())
	if percent != inForce { // A change stops the world.
		debug.SetGCPercent(percent)
	}
	// The next collection frees this object. It has a pointer, so it shares its memory with no other.
	runtime.AddCleanup(new(*int), func(percent int) { pace(ctx, percent) }, percent)
}
