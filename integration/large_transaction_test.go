package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// bulkScene is a relay with the smallest spool and two feeds. The first has history that only spool.retain keeps, and
// the second has the table bulk.
type bulkScene struct {
	*harness.World
	t         *testing.T
	publisher *harness.Server
	relay     *harness.Relay
	bystander *harness.Client
	// history is where the first feed's log starts.
	history protocol.LSN
}

func newBulkScene(t *testing.T, w *harness.World, dir string, flags ...string) *bulkScene {
	s := &bulkScene{World: w, t: t, publisher: w.PrimaryWithSegments(16, "wal_level = logical")}
	s.publisher.Exec("CREATE TABLE bulk (v bytea); ALTER TABLE bulk ALTER v SET STORAGE EXTERNAL;" +
		"CREATE PUBLICATION bulk FOR TABLE bulk")
	s.relay = w.NewRelay(s.publisher, append(flags, "--spool-max-size", "64MB", unshared)...)
	s.relay.Dir = filepath.Join(dir, "relay")
	s.relay.Start()
	s.relay.AwaitState("streaming")
	s.bystander = ownFeed(w, s.publisher, s.relay, "bystander")
	s.history = s.relay.Status().Feeds[0].StartLSN
	s.expectBystanderServed()
	logicalSlot(s.publisher, "bulk")
	s.consume().Close()
	s.relay.AwaitSlot("bulk", "taken over", func(s admin.Slot) bool { return owned(s) && inactive(s) })
	return s
}

func (s *bulkScene) consume() *harness.Client {
	return s.ConnectLogical(s.relay).
		Start("SLOT bulk LOGICAL 0/0 (proto_version '1', publication_names 'bulk', binary 'true')")
}

// load commits one transaction with that many rows of 512 kB that do not compress, and returns its xid.
func (s *bulkScene) load(rows int) string {
	return s.publisher.Exec(fmt.Sprintf(`WITH noise AS (SELECT string_agg(sha512(i::text::bytea), '') AS bytes
		FROM generate_series(1, 8192) i), loaded AS (INSERT INTO bulk SELECT bytes FROM noise, generate_series(1, %d))
		SELECT pg_current_xact_id()`, rows))
}

func confirm(c *harness.Client) {
	c.Write(protocol.StandbyStatus{Flush: c.Reached()}.Append(nil, time.Now()))
}

func (s *bulkScene) expectBystanderServed() {
	s.t.Helper()
	s.bystander.Changes = nil
	confirm(s.bystander.ReadTo(s.publisher.Insert(1)))
	contains(s.t, s.bystander.Kinds(), "IC")
	equal(s.t, "the start of the other feed", s.relay.Status().Feeds[0].StartLSN, s.history)
}

// decodings returns how often the second feed has begun to stream.
func (s *bulkScene) decodings() int {
	return strings.Count(s.publisher.Log(), `starting logical decoding for slot "walrelay_f2"`)
}

// expectDelivery reads a transaction of that many rows, after which the spool must return within its limit.
func (s *bulkScene) expectDelivery(rows int) {
	s.t.Helper()
	c := s.consume().ReadTo(s.publisher.Insert(1))
	equal(s.t, "rows", strings.Count(c.Kinds(), "I"), rows)
	confirm(c.ReadTo(s.publisher.Insert(1)))
	s.Until("the spool is within its limit", func() bool { return diskUsage(s.relay.Dir) <= 64<<20 })
	equal(s.t, "the start of the other feed", s.relay.Status().Feeds[0].StartLSN, s.history)
}

func TestATransactionLargerThanTheSpoolGetsThrough(t *testing.T) {
	w := newWorld(t)
	s := newBulkScene(t, w, w.Path("data"), "--spool-when-full", "evict")
	before := s.decodings()

	s.load(180)
	s.relay.AwaitFed(s.publisher.Flushed())

	s.expectBystanderServed()
	equal(t, "decodings", s.decodings(), before)
	s.relay.Crash()
	s.expectDelivery(180)
	lacks(t, s.relay.Log(), "has reached spool.max_size", "invalidating the slot")
}

func TestATransactionLargerThanTheVolumeStopsItsFeedOnce(t *testing.T) {
	w := newWorld(t)
	volume := w.Volume(400)
	other := filepath.Join(volume.Dir, "other")
	w.Must(os.WriteFile(other, make([]byte, 180<<20), 0o600))
	s := newBulkScene(t, w, volume.Dir)
	before := s.decodings()
	if site.Version >= 15 {
		before++ // The feed first tries to stage it.
	}

	xid := s.load(180)
	paused := s.relay.Await("a paused feed", func(s admin.Status) bool { return s.Feeds[1].State == "paused" })

	contains(t, fmt.Sprint(paused.Problems), "transaction "+xid+", which commits at", "too large")
	w.Until("the transaction's parts are gone", func() bool { return diskUsage(s.relay.Dir) <= 64<<20 })
	for range 5 {
		s.expectBystanderServed()
	}
	equal(t, "decodings while there is no room", s.decodings(), before)

	w.Must(os.Remove(other))
	s.expectDelivery(180)
	equal(t, "decodings in all", s.decodings(), before+1)
}
