package lives

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const (
	// sharingLanes is how many sharing histories run at once. They spend most of their time waiting for feeds to share.
	sharingLanes = 8
	// lanesPerServer is small because each walsender and each relay reads the WAL of all databases on its server.
	lanesPerServer = 2
)

// otherOwner is a role that can own any publication.
const otherOwner = "other_owner"

// TestSharing plays random histories of many consumers with publications of their own, and compares each one's
// messages with those of a direct slot. docs/development.md has the method.
func TestSharing(t *testing.T) {
	first, count := setting(t, "SEED", "1"), setting(t, "HISTORIES", "4")
	site := newSite(t)
	w := site.NewWorld(t)

	began := time.Now()
	var mu sync.Mutex
	var total sharingCounts
	var taken atomic.Uint64
	var running sync.WaitGroup
	var servers []*harness.Server
	lanes := min(count, sharingLanes)
	for range (lanes + lanesPerServer - 1) / lanesPerServer {
		servers = append(servers, sharingServer(w))
	}
	for lane := range lanes {
		running.Go(func() {
			for n := taken.Add(1); n <= count; n = taken.Add(1) {
				seed := first + n - 1
				t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
					counts := playSharing(t, site, servers[lane/lanesPerServer], seed)
					mu.Lock()
					defer mu.Unlock()
					total.merge(counts)
				})
			}
		})
	}
	running.Wait()
	t.Run("the comparison", func(t *testing.T) { testComparison(t, site, servers[0]) })
	t.Logf("%d histories on PostgreSQL %d in %s: %s",
		total.histories, site.Version, time.Since(began).Round(time.Second), &total)
	if total.vacuous() {
		t.Error("the run proves too little: less than a third of the messages came from shared feeds")
	}
}

func sharingServer(w *harness.World) *harness.Server {
	// With so little memory for decoding, the large transactions are streamed or spilled.
	server := w.Primary("wal_level = logical", "logical_decoding_work_mem = 64kB", "max_replication_slots = 100",
		"max_wal_senders = 100", "log_line_prefix = '%m [%p] %d '", "timezone = UTC", "log_timezone = UTC", "jit = off",
		"log_replication_commands = off")
	// A history makes about a hundred connections, and SCRAM would be a good part of its time.
	server.WriteFile("pg_hba.conf", []byte("host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust\n"))
	server.Configure()
	server.Exec("CREATE ROLE " + otherOwner + " SUPERUSER")
	return server
}

func playSharing(t *testing.T, site *harness.Site, server harness.Endpoint, seed uint64) sharingCounts {
	var played strings.Builder
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("seed %d, with the end of the WAL before each step:%s\n"+
				"To run it again: make test-sharing PG=%d SEED=%d HISTORIES=1", seed, &played, site.Version, seed)
		}
	})
	l := &sharingLife{t: t, w: site.NewWorld(t), name: fmt.Sprint("h", seed), server: server}
	l.createDatabase()
	l.startRelay()
	for n, s := range generateSharing(seed, site.Version) {
		fmt.Fprintf(&played, "\n%3d  %s  %s", n, l.flushed(), s.text)
		s.play(l)
	}
	for _, c := range l.consumers {
		l.endStint(c)
	}
	l.counts.histories = 1
	t.Log(&l.counts)
	return l.counts
}
