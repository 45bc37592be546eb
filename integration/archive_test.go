package integration

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// awaitArchived waits until the archive has all that the relay has, which is at least the WAL before lsn.
func awaitArchived(relay *harness.Relay, lsn protocol.LSN) {
	relay.Await(fmt.Sprint("the archive reaches ", lsn), func(s admin.Status) bool {
		lacks := func(f admin.Feed) bool { return f.State == "streaming" && f.ArchivedLSN < lsn }
		return s.Archive.EndLSN >= lsn && s.Archive.BehindSince.IsZero() && !slices.ContainsFunc(s.Feeds, lacks)
	})
}

// awaitCold waits until only the archive has a slot's next change.
func awaitCold(relay *harness.Relay, name protocol.SlotName) {
	relay.Await(fmt.Sprint("the spool has given up the backlog of ", name), func(s admin.Status) bool {
		slot := s.Slots[slices.IndexFunc(s.Slots, func(slot admin.Slot) bool { return slot.Name == name })]
		if slot.Type == "physical" {
			return s.Spool.CachedLSN > slot.FlushLSN
		}
		return slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool {
			return slices.Contains(f.Slots, name) && f.CachedLSN > slot.FlushLSN
		})
	})
}

// loseDirectory kills a relay, and returns another with its settings and its old directory.
func loseDirectory(w *harness.World, relay *harness.Relay) (old *harness.Relay) {
	relay.Kill()
	old = w.NewRelay(relay, slices.Clone(relay.Flags)...)
	old.Conninfo = relay.Conninfo
	w.Must(os.Rename(relay.Dir, old.Dir))
	return old
}

// refusedStart returns the log of a relay that must not start.
func refusedStart(t *testing.T, relay *harness.Relay) string {
	t.Helper()
	relay.Launch()
	if relay.Wait() == 0 {
		t.Errorf("the relay has run")
	}
	return relay.Log()
}

// restore builds a relay's directory anew, once the upstream has seen the old relay go.
func restore(w *harness.World, relay *harness.Relay) {
	w.Eventually(func() error {
		if result := relay.Restore(); result.Status != 0 {
			return fmt.Errorf("walrelay restore: %+v", result)
		}
		return nil
	})
	relay.Start()
}

// restartWith restarts a relay with other flags.
func restartWith(relay *harness.Relay, flags ...string) {
	relay.Stop()
	relay.Flags = flags
	relay.Start()
}

// documentedUnder returns the first block of code below a heading of a page.
func documentedUnder(w *harness.World, page, heading, language string) string {
	content, err := os.ReadFile(filepath.Join("..", "docs", page))
	w.Must(err)
	_, section, _ := strings.Cut(string(content), "\n## "+heading+"\n")
	_, rest, _ := strings.Cut(section, "```"+language+"\n")
	block, _, _ := strings.Cut(rest, "```")
	return block
}

func TestALostRelayIsRestoredFromItsArchive(t *testing.T) {
	w := newWorld(t)
	store, primary := w.ObjectStore(), w.Publisher("autovacuum = off")
	gateway := w.Gateway(store)
	archive := harness.ArchiveFlags(gateway, "some prefix/ü")
	relay := watch(t, w, primary, append(archive, "--spool-retain=0", "--upstream-margin=0", "--consumer-timeout=4s")...)
	standby := w.Standby(relay, "standby")
	live, held := w.Subscriber(relay, "live"), w.Subscriber(relay, "held")
	relay.AwaitSlot("held", "owned", owned)
	backup := w.Backup(primary)
	relay.Run("slot", "pause", "held")
	standby.Stop()
	mistake := primary.Commit("INSERT INTO t VALUES (-1, 'mistake')")
	primary.Insert(5000)
	primary.WriteSegments(3)
	awaitCold(relay.Relay, "held")
	awaitCold(relay.Relay, "standby")
	equal(t, "the first transaction in the queue", fmt.Sprint(relay.Queue("held")[0].XID), mistake)
	relay.Run("queue", "skip", "held", "--xid", mistake)
	archived := primary.Exec(harness.Digest)
	awaitArchived(relay.Relay, primary.Flushed())

	// The store stalls. Live consumers go on.
	resume := gateway.Stall()
	primary.WriteSegments(2)
	live.AwaitSame(primary, "t")
	relay.awaitProblem(admin.KindArchiveDown, "archive", "the archive cannot be used")
	unconfirmed := relay.Try("slot", "set", "live", "--max-size", "1GB")
	contains(t, unconfirmed.Stdout+unconfirmed.Stderr, "the archive has not confirmed")
	primary.Await(relaySlot("restart_lsn >= '%s'", primary.Insert(1)), "t")
	old := loseDirectory(w, relay.Relay)
	resume()
	primary.RemoveWAL()

	// With no relay at all, the archive is a restore_command.
	fetch := fmt.Sprintf(`restore_command = '%s wal fetch %%f %%p "%s" %s'`, w.Program(), archive[0], archive[1])
	recovered := w.Restore(backup, "recovery.signal", fetch)
	recovered.Start()
	recovered.Await("SELECT pg_is_in_recovery()", "f")
	contains(t, recovered.Log(), "restored log file")
	recovered.Expect("SELECT count(*) >= "+strings.Split(archived, "|")[0]+" FROM t", "t")
	recovered.Kill()

	contains(t, refusedStart(t, relay.Relay), "is that of another data directory", "walrelay restore")
	primary.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	settings := w.File("walrelay.toml", fmt.Sprintf("[upstream]\nconninfo = %q\n[archive]\nurl = %q\nendpoint = %q\n",
		relay.Conninfo, strings.TrimPrefix(archive[0], "--archive-url="), harness.Address(gateway)))
	steps := strings.NewReplacer(
		"/etc/walrelay/walrelay.toml", settings+" --archive-endpoint http://"+harness.Address(gateway),
		"systemctl start walrelay", "").Replace(documentedUnder(w, "relay-gone.md", "With an archive", "sh"))
	contains(t, relay.Shell(w.Dir(), steps), "restored the relay walrelay", "slots: 3")

	// Consumers that read through a stalled store wait, for longer than the relay's timeout, and stay connected.
	resume = gateway.Stall()
	relay.Start()
	contains(t, relay.Run("audit"), "skip", "restored the relay")
	relay.AwaitSlot("held", "paused", func(s admin.Slot) bool { return s.Gate.State == "paused" })
	standby.Start()
	relay.Run("slot", "resume", "held")
	const receivers = "SELECT pid FROM pg_stat_wal_receiver UNION SELECT pid FROM pg_stat_subscription"
	active := func(s admin.Slot) bool { return s.Active }
	relay.AwaitSlot("standby", "active", active)
	relay.AwaitSlot("held", "active", active)
	waiting := standby.Exec(receivers) + " " + held.Exec(receivers)
	primary.Insert(10)
	live.AwaitSame(primary, "t")
	primary.Exec("SELECT pg_sleep(5)")
	held.Expect(rowCount, "0")
	resume()
	standby.AwaitEqual(primary)
	held.Await(harness.Digest, primary.Exec(strings.Replace(harness.Digest, "FROM t", "FROM t WHERE id <> -1", 1)))
	equal(t, "the consumers' processes", standby.Exec(receivers)+" "+held.Exec(receivers), waiting)
	refused := w.NewRelay(primary, archive...)
	contains(t, refused.Restore().Stderr, "seems to be running")

	// The old relay is fenced by the archive, and by the upstream if it cannot reach that.
	blind := w.NewRelay(primary, harness.ArchiveFlags(w.Vacant(), "some prefix/ü")...)
	w.CopyDir(old.Dir, blind.Dir)
	contains(t, refusedStart(t, old), "was replaced")
	contains(t, refusedStart(t, blind), "was replaced")

	// Once all is said, the relay makes no request.
	awaitArchived(relay.Relay, primary.Flushed())
	w.Until("the requests end", func() bool {
		before := gateway.Requests()
		primary.Exec("SELECT pg_sleep(3)")
		return gateway.Requests() == before
	})
	equal(t, "verified", verified(t, w, relay.Relay).OK, true)
	equal(t, "problems", fmt.Sprint(relay.Status().Problems), "[]")
}

func TestCommitsDoNotWaitForTheArchive(t *testing.T) {
	w := newWorld(t)
	primary, dir := w.Publisher(), w.Dir()
	relay := w.Relay(primary, "--archive-url=file://"+dir, "--upstream-margin=0")
	subscriber := w.Subscriber(relay, "s")
	feed := relay.AwaitFeeds(1)[0].Name
	relay.AwaitSlot("s", "owned", owned)
	subscriber.Disable("s")
	primary.Exec(fmt.Sprintf("ALTER SYSTEM SET synchronous_standby_names = '2 (walrelay, %s)'", feed))
	primary.Exec("SELECT pg_reload_conf()")
	primary.Await("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'", "2")
	awaitArchived(relay, primary.Insert(100))

	w.Must(os.Rename(dir, dir+".away"))
	end := primary.WriteSegments(3)
	primary.Await(harness.SlotQuery(string(feed), fmt.Sprintf("confirmed_flush_lsn >= '%s'", end)), "t")
	// The relay makes a feed that the archive never hears of.
	w.ConnectLogical(relay).Run("CREATE_REPLICATION_SLOT late LOGICAL pgoutput NOEXPORT_SNAPSHOT")
	late := w.ConnectLogical(relay, "DateStyle=German").StartChanges("late", 0)
	late.ReadTo(primary.Insert(1)).Close()
	relay.AwaitFeeds(2)
	loseDirectory(w, relay)
	primary.RemoveWAL()
	w.Must(os.Rename(dir+".away", dir))

	restore(w, relay)
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	primary.Insert(1)
	subscriber.AwaitSame(primary, "t")
	primary.Await(slotNames, "late,walrelay,walrelay_a0,walrelay_a1,walrelay_f1,walrelay_g1")

	// An older copy of the directory does not undo a command.
	relay.Stop()
	outdated := w.NewRelay(primary, relay.Flags...)
	w.CopyDir(relay.Dir, outdated.Dir)
	relay.Start()
	relay.Run("slot", "set", "s", "--max-size", "1GB")
	contains(t, refusedStart(t, outdated), "is an older copy of what the archive has")

	// Without an archive, its slots go. So do those of one that was never reached.
	end = primary.Insert(1)
	relay.AwaitSlot("s", "caught up", func(s admin.Slot) bool { return s.FlushLSN >= end })
	restartWith(relay)
	primary.Await(slotNames, "late,walrelay,walrelay_f1,walrelay_g1")
	restartWith(relay, "--archive-url=file://"+w.Path("unmounted"))
	primary.Await(slotNames, "late,walrelay,walrelay_a0,walrelay_a1,walrelay_f1,walrelay_g1")
	restartWith(relay)
	primary.Await(slotNames, "late,walrelay,walrelay_f1,walrelay_g1")
}

func TestTheSpoolIsACacheOfTheArchive(t *testing.T) {
	w := newWorld(t)
	primary, dir := w.Publisher(), w.Dir()
	settings := w.File("walrelay.toml", "")
	relay := watch(t, w, primary, "--archive-url=file://"+dir, "--spool-max-size=64MB", "--config="+settings)
	live, away := w.Standby(relay, "live"), w.Standby(relay, "away")
	away.Stop()
	first := relay.AwaitSlot("away", "inactive", inactive).FlushLSN
	awaitArchived(relay.Relay, primary.Flushed())
	older := w.Dir()
	manifest, err := os.ReadFile(filepath.Join(dir, "manifest"))
	w.Must(errors.Join(err, os.WriteFile(filepath.Join(older, "manifest"), manifest, 0o600)))
	for range 8 {
		awaitArchived(relay.Relay, primary.WriteNoise(10))
	}
	awaitCold(relay.Relay, "away")
	primary.RemoveWAL()
	equal(t, "parked", relay.AwaitSlot("away", "inactive", inactive).Parked == nil, true)
	flags := relay.Flags
	restartWith(relay.Relay, append(slices.Clone(flags), "--archive-url=file://"+older)...)
	contains(t, relay.Status().Archive.Problem.Message, `is an older copy, and lacks what replication slot "away" needs`)
	relay.Stop()
	relay.Flags = flags
	withoutArchive := w.NewRelay(primary)
	withoutArchive.Dir = relay.Dir
	contains(t, refusedStart(t, withoutArchive), `slot "away" needs what only the archive`)

	// An object is missing, and so is a table of the spool whose WAL the primary no longer has.
	objects, err := filepath.Glob(filepath.Join(dir, "wal", "*"))
	w.Must(err)
	missing := objects[len(objects)/4]
	w.Must(os.Rename(missing, filepath.Join(dir, "kept")))
	tables, err := filepath.Glob(filepath.Join(relay.Dir, "wal", "*.sst"))
	w.Must(err)
	flip(w, tables[len(tables)/2], false)
	inArchive := func(d admin.Damage) bool { return d.InArchive }
	damage := verified(t, w, relay.Relay).Damage
	if len(damage) != 2 || slices.IndexFunc(damage, inArchive) != 1 {
		t.Fatalf("verify has found %+v", damage)
	}
	relay.Start()
	away.Start()
	away.AwaitLog("is missing")
	relay.awaitProblem(admin.KindArchiveDamaged, "the archive's WAL at "+damage[1].StartLSN.String(), "is damaged")
	if replayed := away.LSN("SELECT pg_last_wal_receive_lsn()"); replayed > damage[1].StartLSN {
		t.Errorf("the standby has got to %s, past %+v", replayed, damage[1])
	}
	w.Must(os.Rename(filepath.Join(dir, "kept"), missing))
	away.AwaitEqual(primary)
	w.Until("no damage is left", func() bool { return verified(t, w, relay.Relay).OK })

	// With the store gone, a full spool gives up what no slot needs. The archive then gets that from the primary.
	w.Must(os.Rename(dir, dir+".away"))
	lacking := primary.Flushed()
	for range 8 {
		end := primary.WriteNoise(10)
		relay.AwaitSlot("away", "caught up", func(s admin.Slot) bool { return s.FlushLSN >= end })
	}
	relay.Await("the WAL has a hole", func(s admin.Status) bool { return s.Spool.StartLSN > lacking })
	live.AwaitEqual(primary)
	primary.RemoveWAL()
	w.Must(os.Rename(dir+".away", dir))
	relay.Await("the WAL is whole again", func(s admin.Status) bool { return s.Spool.StartLSN <= first })
	primary.Await(harness.SlotQuery("walrelay_a0",
		fmt.Sprintf("restart_lsn >= '%s'", segment.Floor(primary.Flushed()))), "t")
	relay.Run("slot", "create", "past", "--at", first.String())
	client := w.Connect(relay).Start("%s", segment.Floor(lacking))
	client.ReadUntil(func() bool { return len(client.WAL) > 20<<20 })
	client.Close()
	relay.Run("slot", "create", "later", "--at", lacking.String())

	w.Must(os.WriteFile(settings, []byte("[archive]\nretain = \"1s\"\n"), 0o600))
	relay.Reload()
	relay.Await("a slot holds the archive", func(s admin.Status) bool { return s.Spool.StartLSN <= first })
	w.Eventually(func() error {
		if result := relay.Try("slot", "drop", "past", "--purge"); result.Status != 0 {
			return fmt.Errorf("%+v", result)
		}
		return nil
	})
	relay.Await("the archive is trimmed to the next slot", func(s admin.Status) bool {
		return s.Spool.StartLSN == segment.Floor(lacking)-protocol.LSN(segment)
	})
	w.Until("the objects are deleted", func() bool {
		_, err := os.Stat(missing)
		return os.IsNotExist(err)
	})

	// The primary invalidates the archive's slot. That costs no consumer anything, and the slot is made anew.
	w.Must(os.Rename(dir, dir+".away"))
	primary.Await(relaySlot("restart_lsn >= '%s'", primary.WriteSegments(7)), "t")
	primary.Exec("ALTER SYSTEM SET max_slot_wal_keep_size = '4MB'")
	primary.Exec("SELECT pg_reload_conf()")
	w.Until("the slot is lost", func() bool {
		primary.Exec("CHECKPOINT")
		return primary.Exec(harness.SlotQuery("walrelay_a0", "wal_status")) == "lost"
	})
	restartWith(relay.Relay, flags...) // Otherwise the next look at the slot is half a minute away.
	relay.awaitProblem(admin.KindArchiveSlot, "slot walrelay_a0", "only this relay has what the archive lacks")
	primary.Await(harness.SlotQuery("walrelay_a0", "wal_status"), "reserved")
	primary.Await(relaySlot("restart_lsn >= '%s'", primary.Insert(1)), "t")
	away.AwaitEqual(primary)
	w.Must(os.Rename(dir+".away", dir))
	awaitArchived(relay.Relay, primary.Flushed())
	relay.Await("the problem is over", func(s admin.Status) bool { return !s.Archive.Slots[0].Lost })
}

func TestAnArchiveOutlastsPromotions(t *testing.T) {
	w := newWorld(t)
	flags := []string{"--archive-url=file://" + w.Dir(), "--spool-retain=0"}
	h, heir := clonedPair(w, flags...)
	relay, publisher := h.relay, h.publisher
	backup := w.Backup(publisher)
	relay.Run("slot", "pause", "s")
	// An item that takes several pieces, and one more table definition.
	publisher.Exec("INSERT INTO t (v) SELECT repeat(md5(i::text), 30) FROM generate_series(1, 6000) i")
	both("ALTER TABLE t ADD note text", publisher, h.subscriber)
	publisher.WriteSegments(1)
	heir.AwaitEqual(publisher)
	heir.Detach()

	// What the promotion is going to lose is in the archive, and no longer in the spool.
	lost := publisher.Commit("INSERT INTO t VALUES (-1, 'lost')")
	end := publisher.Flushed()
	publisher.WriteSegments(3)
	relay.Await("the spool is past the fork", func(s admin.Status) bool {
		return s.Spool.CachedLSN >= end && s.Feeds[0].CachedLSN >= end
	})
	publisher.Kill()
	heir.Promote()
	aside := relay.Await("has forked", func(s admin.Status) bool { return len(s.Feeds) == 2 }).Feeds[1].Name
	awaitArchived(relay, heir.WriteSegments(4))

	// A mirror copies only the spool. Once promoted it reads the rest through the archive, and goes on writing that.
	mirror := w.Mirror(relay, "second", flags...)
	end = heir.Insert(100)
	mirror.Await("has the feed", func(s admin.Status) bool { return s.Feeds[0].EndLSN >= end && s.Spool.EndLSN >= end })
	relay.Kill()
	mirror.Run("mirror", "promote")
	mirror.AwaitState("streaming")
	awaitArchived(mirror, heir.WriteSegments(1))
	contains(t, refusedStart(t, relay), "was replaced")

	// The spool's feed is damaged, and mended from the archive.
	heir.RemoveWAL()
	mirror.Stop()
	flip(w, filepath.Join(mirror.Dir, "feeds", "1", "*.sst"), true)
	mirror.Start()
	w.Until("no damage is left", func() bool { return verified(t, w, mirror).OK })
	awaitArchived(mirror, heir.Insert(100))

	loseDirectory(w, mirror)
	heir.Insert(100)
	restore(w, mirror)
	equal(t, "set aside", fmt.Sprint(mirror.Queue(string(aside))[0].XID), lost)
	h.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'", harness.DatabaseConninfo(mirror)))
	mirror.Run("slot", "resume", "s")
	h.subscriber.AwaitSame(heir, "t")
	standby := w.Restore(backup, "standby.signal", fmt.Sprintf("primary_conninfo = '%s'", harness.Conninfo(mirror)))
	standby.Start()
	standby.AwaitEqual(heir)
}

func TestAStoreWithoutConditionalWritesIsRefused(t *testing.T) {
	w := newWorld(t)
	// No real server at hand ignores the conditions.
	careless := httptest.NewServer(http.HandlerFunc(func(answer http.ResponseWriter, request *http.Request) {
		switch request.Method {
		case http.MethodGet:
			answer.WriteHeader(http.StatusNotFound)
		case http.MethodDelete:
			answer.WriteHeader(http.StatusNoContent)
		default:
			answer.Header().Set("ETag", `"same"`)
		}
	}))
	defer careless.Close()
	for want, flags := range map[string][]string{
		"does not honour conditional writes": {"--archive-url=s3://bucket", "--archive-endpoint=" + careless.URL},
		"no such file or directory":          {"--archive-url=file://" + w.Path("unmounted")},
		"connection refused":                 harness.ArchiveFlags(w.Vacant(), "prefix"),
		"no login and no parameters":         {"--archive-url=s3://key:" + harness.Password + "@bucket"},
	} {
		contains(t, refusedStart(t, w.NewRelay(w.Vacant(), flags...)), want)
	}
}
