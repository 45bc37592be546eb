package integration

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// diskUsage counts a directory as du does. It ignores files that vanish meanwhile.
func diskUsage(dir string) (bytes uint64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Lstat(path, &stat) == nil {
			bytes += uint64(stat.Blocks) * 512
		}
		return nil
	})
	return bytes
}

// watchDisk measures a directory again and again, until the returned function is called. That returns the peak.
func watchDisk(t *testing.T, dir string) (peak func() uint64) {
	ctx, stop := context.WithCancel(t.Context())
	result := make(chan uint64, 1)
	go func() {
		most := diskUsage(dir)
		for ticks := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-ticks {
			most = max(most, diskUsage(dir))
		}
		result <- most
	}()
	return func() uint64 {
		stop()
		most := <-result
		t.Logf("the data directory took at most %d MiB", most>>20)
		return most
	}
}

func TestABurstOfWALKeepsWithinASmallSpool(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay := w.Relay(primary, "--spool-max-size", "64MB", "--spool-when-full", "evict")
	relay.Run("slot", "create", "laggard")
	relay.Stop()
	end := primary.WriteNoise(160)

	peak := watchDisk(t, relay.Dir)
	relay.Start()
	relay.AwaitDurable(end)

	equal(t, "the data directory stayed within the limit", peak() <= 64<<20, true)
}

// Under either setting of spool.when_full, feeds that are full would first pause.
func TestManyFeedsKeepWithinASmallSpool(t *testing.T) {
	const limit = 64 << 20
	w := newWorld(t)
	publisher := w.PrimaryWithSegments(16, "wal_level = logical", "max_wal_senders = 40")
	publisher.Exec("CREATE TABLE noise (v bytea); ALTER TABLE noise ALTER v SET STORAGE EXTERNAL")
	relay := w.Relay(publisher, "--spool-max-size", "64MB", "--spool-when-full", "evict")
	var consumers []*harness.Client
	for i := range 16 {
		publisher.Exec(fmt.Sprintf("CREATE PUBLICATION p%d FOR TABLE noise", i))
		logicalSlot(publisher, fmt.Sprint("s", i))
		consumers = append(consumers, w.ConnectLogical(relay).
			Start("SLOT s%d LOGICAL 0/0 (proto_version '1', publication_names 'p%[1]d', binary 'true')", i))
	}
	relay.AwaitFeeds(16)

	// Each transaction has 500 kB that do not compress, and goes into every feed.
	peak := watchDisk(t, relay.Dir)
	for range 14 {
		publisher.Exec("INSERT INTO noise SELECT string_agg(sha256(random()::text::bytea), '') " +
			"FROM generate_series(1, 16000)")
		end := publisher.Flushed()
		for _, c := range consumers {
			c.ReadTo(end).Write(protocol.StandbyStatus{Flush: c.Reached()}.Append(nil, time.Now()))
			equal(t, "rows", strings.Count(c.Kinds(), "I"), 1)
			c.Changes = nil
		}
	}

	equal(t, "the data directory stayed within the limit", peak() <= limit, true)
	lacks(t, relay.Log(), "has reached spool.max_size", "invalidating the slot")
	relay.Await("the size is what du counts", func(s admin.Status) bool {
		counted := diskUsage(relay.Dir)
		return max(counted, s.Spool.SizeBytes)-min(counted, s.Spool.SizeBytes) < 2<<20
	})
	relay.Crash()
	relay.AwaitFeeds(16)
	equal(t, "damage after a crash", len(relay.Status().Spool.Damage), 0)
	equal(t, "a lost slot", slices.ContainsFunc(relay.Status().Slots, func(s admin.Slot) bool {
		return s.State == admin.Invalidated
	}), false)
}

func TestALimitThatIsTooSmallForTheFeedsIsRefused(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_wal_senders = 40", "max_replication_slots = 60")
	file := w.File("walrelay.toml", "spool.max_size = '66MB'")
	relay := w.Relay(publisher, "--config", file, unshared)
	for i := range 22 {
		publisher.Exec(fmt.Sprintf("CREATE PUBLICATION p%d", i))
		logicalSlot(publisher, fmt.Sprint("s", i))
		w.ConnectLogical(relay).Start("SLOT s%d LOGICAL 0/0 (proto_version '1', publication_names 'p%[1]d')", i)
	}
	relay.AwaitFeeds(22)

	logicalSlot(publisher, "late")
	late := w.ConnectLogical(relay).StartChanges("late", 0)
	equal(t, "the tunnelled stream", late.ReadTo(publisher.Insert(1)).Kinds(), "BRIC")
	contains(t, relay.Log(), "spool.max_size of 66MB has room for 22 feeds, and not for 23")

	const refusal = "spool.max_size of 64MB has room for 21 feeds, and not for 22"
	w.Must(os.WriteFile(file, []byte("spool.max_size = '64MB'"), 0o600))
	equal(t, "the reload is taken", relay.Reload(), false)
	contains(t, relay.Status().Settings.Problem.Message, refusal)
	relay.Stop()
	relay.Launch()
	equal(t, "the exit status", relay.Wait(), 2)
	contains(t, relay.Log(), "Set spool.max_size to at least 66MB.")
}
