package integration

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// walOf returns an endpoint's WAL in [from, to).
func walOf(w *harness.World, e harness.Endpoint, from, to protocol.LSN) []byte {
	c := w.Connect(e).Start("%s", from)
	defer c.Close()
	c.ReadUntil(func() bool { return len(c.WAL) >= int(to-from) })
	return c.WAL[:to-from]
}

func TestTheVolumeFillsUp(t *testing.T) {
	w := newWorld(t)
	h, volume := hub{World: w, publisher: w.Publisher("wal_keep_size = 1GB")}, w.Volume(120)
	h.relay = w.NewRelay(h.publisher, "--spool-max-size", "1GB")
	relay, primary := h.relay, h.publisher
	relay.Dir = filepath.Join(volume.Dir, "relay")
	relay.Start()
	h.subscriber = w.Subscriber(relay, "s", quickFlush)
	relay.AwaitSlot("s", "taken over", owned)
	takeFreeSlots(primary)
	relay.Run("slot", "create", "laggard")
	from := relay.AwaitSlot("laggard", "placed", owned).FlushLSN
	nothingUndurableIsAcknowledged := func() {
		t.Helper()
		acknowledged := primary.LSN(relaySlot("restart_lsn"))
		relay.Crash()
		if end := relay.AwaitState("paused").Spool.EndLSN; end < acknowledged {
			t.Errorf("%s was acknowledged, and the spool ends at %s", acknowledged, end)
		}
	}

	// The relay's own data fills the volume. The relay stops short, and then another program takes the rest.
	end := primary.WriteNoise(96)
	status := relay.AwaitState("paused")
	equal(t, "the problem", status.Upstream.Problem.Code, protocol.DiskFull)
	volume.Fill()
	nothingUndurableIsAcknowledged()
	volume.Fill()
	durable := relay.Status().Spool.EndLSN
	equal(t, "it serves the primary's bytes",
		bytes.Equal(walOf(w, relay, from, durable), walOf(w, primary, from, durable)), true)
	relay.Run("slot", "drop", "laggard", "--purge")
	relay.AwaitDurable(end)
	h.subscriber.AwaitSame(primary, "t")

	// Another program fills the volume while changes arrive, and takes whatever space the relay gives up.
	load := primary.Session()
	w.Until("a pause", func() bool {
		volume.Fill()
		_, err := load.Try("INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 2000) i")
		w.Must(err)
		return relay.Status().Upstream.State == "paused"
	})
	end = primary.Insert(2000)
	volume.Free()
	relay.AwaitDurable(end)
	h.subscriber.AwaitSame(primary, "t")
	contains(t, relay.Run("verify"), "no damage")
}

// A start must write all that is in Pebble's logs into tables.
func TestARestartOnAFullVolume(t *testing.T) {
	w := newWorld(t)
	primary, volume := w.PrimaryWithSegments(16), w.Volume(120)
	relay := w.NewRelay(primary)
	relay.Dir = filepath.Join(volume.Dir, "relay")
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "laggard")
	for range 7 { // In steps too small for tables of their own.
		relay.AwaitDurable(primary.WriteNoise(2))
	}
	ballast := func() int { pieces, _ := os.ReadDir(filepath.Join(relay.Dir, "ballast")); return len(pieces) }
	whole := ballast()
	volume.Fill()
	relay.Signal(syscall.SIGTERM)
	relay.Wait()
	volume.Fill()

	relay.Start()
	relay.Run("slot", "drop", "laggard")
	contains(t, relay.Log(), "using the ballast")
	volume.Free()
	w.Until("the ballast is back", func() bool { return ballast() == whole && whole > 0 })
}

// flip damages the middle of the first file that matches a pattern, or of the last such file if last is set.
func flip(w *harness.World, pattern string, last bool) {
	paths, err := filepath.Glob(pattern)
	w.Must(err)
	if last {
		paths = paths[len(paths)-1:]
	}
	content, err := os.ReadFile(paths[0])
	w.Must(err)
	content[len(bytes.TrimRight(content, "\x00"))/2] ^= 1
	w.Must(os.WriteFile(paths[0], content, 0o600))
}

func verified(t *testing.T, w *harness.World, relay *harness.Relay) (v admin.Verification) {
	t.Helper()
	result := relay.Try("verify", "--json")
	w.Must(json.Unmarshal([]byte(result.Stdout), &v))
	equal(t, "exit status 0", result.Status == 0, v.OK)
	return v
}

func TestDamageIsFetchedAgain(t *testing.T) {
	h := hubIn(newWorld(t), "--upstream-ack", "downstream")
	w, relay, primary := h.World, h.relay, h.publisher
	relay.Run("slot", "create", "held")
	from := relay.AwaitSlot("held", "placed", owned).FlushLSN
	h.subscriber.Disable("s")
	for range 3 { // Each start begins new tables.
		h.commit("INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 4000) i")
		relay.AwaitDurable(primary.Flushed())
		relay.Stop()
		relay.Start()
	}
	relay.Run("slot", "create", "newest")
	h.commit("INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 4000) i")
	end := primary.Flushed()
	relay.AwaitDurable(end)
	relay.Kill()
	result := relay.Try("verify")
	contains(t, result.Stdout, "no damage")
	contains(t, result.Stderr, "reading: ", "%)")
	for _, pattern := range []string{"wal/*.sst", "feeds/1/*.sst"} {
		flip(w, filepath.Join(relay.Dir, pattern), false)
	}
	found := verified(t, w, relay)
	if len(found.Damage) != 2 || found.Damage[0].Feed != "" || found.Damage[1].Feed != "walrelay_f1" ||
		len(found.Faults) != 0 {
		t.Errorf("in a stopped relay: %+v", found)
	}
	for _, pattern := range []string{"wal/MANIFEST-*", "catalog/MANIFEST-*", "catalog/0*.log", "wal/0*.log"} {
		flip(w, filepath.Join(relay.Dir, pattern), true)
	}
	contains(t, relay.Refused("verify")+relay.Try("verify").Stdout, "MANIFEST", "has changed since it was written")

	relay.Start()
	relay.AwaitSlot("newest", "kept", owned)
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.subscriber.AwaitSame(primary, "t")
	w.Until("no damage", func() bool { return verified(t, w, relay).OK })
	relay.AwaitDurable(end)
	equal(t, "it serves the primary's bytes", bytes.Equal(walOf(w, relay, from, end), walOf(w, primary, from, end)), true)
	contains(t, relay.Log(), "mended from its twin", "a log of Pebble's is damaged", "was damaged, and is replaced")
	kept, _ := os.ReadDir(filepath.Join(relay.Dir, "damaged"))
	equal(t, "copies of damaged files", len(kept), 4)
}

func TestDamageThatTheUpstreamCannotMend(t *testing.T) {
	h := hubIn(newWorld(t), noMargin)
	w, relay, primary := h.World, h.relay, h.publisher
	start := relay.Status().Spool.StartLSN
	h.subscriber.Disable("s")
	for range 2 {
		h.commit("INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 10000) i")
		relay.AwaitDurable(primary.Flushed())
		relay.Stop()
		relay.Start()
	}
	relay.Run("slot", "create", "sound")
	sound := relay.AwaitSlot("sound", "placed", owned).FlushLSN
	acknowledged := "confirmed_flush_lsn >= '" + relay.Status().Feeds[0].EndLSN.String() + "'"
	primary.Await(harness.SlotQuery("walrelay_f1", acknowledged), "t")
	w.Until("the primary has removed it", func() bool {
		primary.Insert(1)
		primary.RemoveWAL()
		return primary.Exec("SELECT min(name) > pg_walfile_name('"+(start+1).String()+"') FROM pg_ls_waldir()") == "t"
	})
	relay.Stop()
	for _, pattern := range []string{"wal/*.sst", "feeds/1/*.sst"} {
		paths, _ := filepath.Glob(filepath.Join(relay.Dir, pattern))
		w.Must(os.Truncate(paths[0], 100))
	}
	relay.Start()

	c := w.Connect(relay).Start("%s", start)
	equal(t, "the stream", c.Read(), "ERROR XX001; ready")
	equal(t, "bytes served", len(c.WAL), 0)
	relay.Await("notes on both", func(s admin.Status) bool {
		return len(s.Spool.Damage) == 2 && s.Spool.Damage[0].Note != "" && s.Spool.Damage[1].Note != ""
	})
	contains(t, relay.Run("status"), "damaged", "no longer has this WAL", "revived with walrelay resync")
	changes := w.ConnectLogical(relay).StartChanges("s", 0)
	equal(t, "the subscriber's stream", changes.Read()+changes.Kinds(), "ERROR XX001; ready")
	catchUp(w, relay, "sound", sound, primary.Insert(1))
}

// The upstream can send only the second of two damaged transactions again, which leaves a hole for the first.
func TestAFeedIsMendedInPart(t *testing.T) {
	w := newWorld(t)
	h := hub{World: w, publisher: w.Publisher()}
	h.relay = w.Relay(h.publisher, "--upstream-ack", "downstream")
	relay, publisher := h.relay, h.publisher
	takenOver(w, publisher, relay, "s")
	takenOver(w, publisher, relay, "dropped")
	relay.AwaitFeeds(1)
	h.insert(1)
	c := w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(publisher.Flushed())
	middle := c.Reached()
	relay.Run("slot", "drop", "dropped")
	c.Report(protocol.StandbyStatus{Write: middle, Flush: middle}, protocol.Horizon{})
	publisher.Await(harness.SlotQuery("walrelay_f1", "confirmed_flush_lsn = '"+middle.String()+"'"), "t")
	c.Close()
	h.insert(2)
	end := publisher.Flushed()
	relay.Stop()
	tables, _ := filepath.Glob(filepath.Join(relay.Dir, "feeds/1/*.sst"))
	w.Must(os.Truncate(tables[len(tables)-1], 100))
	relay.Start()
	hole := func(s admin.Status) bool { return len(s.Spool.Damage) == 1 && s.Spool.Damage[0].EndLSN == middle }

	waiting := relay.Await("has tried to mend it", func(s admin.Status) bool {
		return len(s.Spool.Damage) > 0 && s.Spool.Damage[0].Note != ""
	})
	if hole(waiting) || !strings.Contains(waiting.Spool.Damage[0].Note, "--purge") {
		t.Errorf("while a dropped slot needs the first transaction: %+v", waiting.Spool.Damage)
	}
	relay.Run("slot", "drop", "dropped", "--purge")
	relay.Await("has a hole", hole)
	relay.AwaitFed(end)
	relay.Stop()
	relay.Start()

	equal(t, "the hole shows after a restart", hole(relay.Status()), true)
	equal(t, "what follows it",
		kindsSent(w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(end)), "BRIC")
}
