package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// With no wal_sender_timeout, a primary that waits for the relay would wait for ever.
func TestPrimaryShutsDownWithADeadStandby(t *testing.T) {
	for _, mode := range []string{"spool", "downstream"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary("wal_sender_timeout = 0", "log_min_messages = debug2")
			relay := w.Relay(primary, "--upstream-ack", mode)
			alive, dead := w.Standby(relay, "alive"), w.Standby(relay, "dead")
			dead.Kill()
			held := relay.AwaitSlot("dead", "inactive", inactive).FlushLSN
			primary.Insert(1000)

			primary.Stop()

			_, control, _ := strings.Cut(w.Run("pg_controldata", primary.Dir), "Latest checkpoint location:")
			alive.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() > '%s'", strings.Fields(control)[0]), "t")
			_, shutdown, _ := strings.Cut(primary.Log(), "received fast shutdown request")
			if n := strings.Count(shutdown, "sending replication keepalive"); n > 10 {
				t.Errorf("the primary sent %d keepalives while it shut down", n)
			}
			relay.Stop()
			primary.Start()
			if mode == "downstream" {
				primary.Expect(relaySlot("restart_lsn <= '%s'", held), "t")
			}
		})
	}
}

func TestIdleLinksStayUp(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_sender_timeout = 3s")
	relay := w.Relay(primary)
	// This standby speaks only when asked, or when it has heard nothing for a while.
	standby := w.Standby(relay, "s1", "wal_receiver_timeout = 3s", "wal_receiver_status_interval = 1h")
	const sender, receiver = "SELECT pid FROM pg_stat_replication WHERE application_name = 'walrelay'",
		"SELECT pid FROM pg_stat_wal_receiver"
	senderPID, receiverPID, since := primary.Exec(sender), standby.Exec(receiver), primary.Exec("SELECT now()")

	primary.Await(fmt.Sprintf("SELECT now() > '%s'::timestamptz + 5 * current_setting('wal_sender_timeout')::interval",
		since), "t")

	primary.Expect(sender, senderPID)
	standby.Expect(receiver, receiverPID)
}

func TestStalledUpstreamLink(t *testing.T) {
	for name, timeout := range map[string]string{"the primary times out later": "8s", "the primary never times out": "0"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary("wal_sender_timeout = " + timeout)
			link := w.Link(primary)
			relay := w.Relay(link, "--upstream-timeout", "1s")

			link.Stall()

			relay.AwaitDurable(primary.Insert(100))
			contains(t, relay.Log(), "the upstream is silent")
			if timeout != "0" {
				contains(t, relay.Log(), `replication slot \"walrelay\" is active`)
			}
		})
	}
}

func TestStalledConsumerLink(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, "--consumer-timeout", "4s")
	link := w.Link(relay)
	standby := w.Standby(link, "s1", "wal_receiver_timeout = 1s")

	link.Stall()
	primary.WriteSegments(20) // More than the socket takes, so the relay's write blocks.

	standby.AwaitEqual(primary)
	contains(t, standby.Log(), "terminating walreceiver due to timeout")
	contains(t, relay.Log(), "disconnecting a silent consumer")
}

func TestOlderCopyOfTheDataDirectory(t *testing.T) {
	// restore leaves the relay stopped, on a copy that is some segments behind the standby.
	restore := func(w *harness.World, primary *harness.Server) (*harness.Relay, *harness.Server) {
		relay, older := w.Relay(primary), w.Path("copy")
		standby := w.Standby(relay, "s1")
		relay.Stop()
		w.CopyDir(relay.Dir, older)
		relay.Start()
		end := primary.WriteSegments(4)
		standby.AwaitEqual(primary)
		primary.Await(relaySlot("restart_lsn >= '%s'", end), "t")
		relay.Stop()
		w.Must(os.RemoveAll(relay.Dir))
		w.Must(os.Rename(older, relay.Dir))
		primary.RemoveWAL()
		primary.Insert(10)
		return relay, standby
	}
	t.Run("the upstream has the WAL", func(t *testing.T) {
		w := newWorld(t)
		primary := w.Primary("wal_keep_size = 1GB")
		relay, standby := restore(w, primary)
		relay.Start()
		standby.AwaitEqual(primary)
	})
	t.Run("the WAL is gone", func(t *testing.T) {
		w := newWorld(t)
		primary := w.Primary()
		relay, standby := restore(w, primary)
		before, acknowledged := standby.Exec(harness.Digest), primary.Exec(relaySlot("restart_lsn"))
		relay.Start()

		end := relay.AwaitState("halted").Spool.EndLSN
		gap := fmt.Sprintf("gap in WAL: the spool ends at %s", end)
		contains(t, relay.Run("status"), gap, "hint")
		standby.AwaitLog(gap)
		standby.Expect(harness.Digest, before)
		primary.Expect(relaySlot("restart_lsn"), acknowledged)
		// What lies before the gap is still served.
		c := w.Connect(relay).Start("%s", end-100)
		c.ReadUntil(func() bool { return len(c.WAL) == 100 })
	})
}

func TestStandbyOfflineThroughTwoPromotions(t *testing.T) {
	w := newWorld(t)
	current := w.Primary("wal_keep_size = 1GB")
	link := w.Link(current)
	relay := w.Relay(link)
	offline, archive := w.Standby(relay, "offline"), w.Dir()
	w.Spawn("pg_receivewal", "--dbname", harness.Conninfo(relay), "--directory", archive, "--no-sync")
	offline.Stop()

	for _, name := range []string{"second", "third"} {
		next := w.Standby(current, name)
		relay.AwaitDurable(current.WriteSegments(2))
		current.Stop()
		next.Promote()
		link.Switch(next)
		current = next
		relay.AwaitDurable(current.WriteSegments(2))
	}
	want := current.Exec(harness.Digest)
	current.Stop()
	relay.Kill()
	relay.Start()
	offline.Start()

	offline.Await(harness.Digest, want)
	equal(t, "the standby's history files", compareFiles(t, filepath.Join(offline.Dir, "pg_wal"), current, "*.history"), 2)
	third := "00000003" + strings.Repeat("?", 16)
	w.Until("pg_receivewal has two segments of timeline 3", func() bool {
		paths, _ := filepath.Glob(filepath.Join(archive, third))
		return len(paths) >= 2
	})
	compareFiles(t, archive, current, third)
	equal(t, "pg_receivewal's history files", compareFiles(t, archive, current, "*.history"), 2)
	contains(t, relay.Log(), "was created again")
}

func TestSynchronousRelayKeepsEveryAcknowledgedCommit(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	lagging := w.Standby(relay, "s1")
	lagging.Stop()
	primary.Configure("synchronous_standby_names = 'walrelay'")
	primary.Await("SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walrelay'", "sync")

	// Without the relay a commit waits, so it is the relay that lets the others through.
	relay.Kill()
	committed := make(chan error)
	go func() { _, err := primary.Try("INSERT INTO t (v) VALUES ('waited')"); committed <- err }()
	primary.Await("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'", "1")
	relay.Start()
	w.Must(<-committed)
	session := primary.Session()
	for range 200 {
		_, err := session.Try("INSERT INTO t (v) VALUES ('acknowledged')")
		w.Must(err)
	}
	relay.Kill()
	primary.Kill()

	relay.Start()
	lagging.Start()
	lagging.Await("SELECT count(*) FROM t", "201")
}

func TestAbandonedStandbyHoldsXminUntilLetGo(t *testing.T) {
	abandon := func(t *testing.T, flags ...string) (*harness.Server, *harness.Relay) {
		w := newWorld(t)
		primary := w.Primary()
		relay := w.Relay(primary)
		standby := w.Standby(relay, "abandoned", "hot_standby_feedback = on")
		xmin := holdSnapshot(w, standby).xmin
		primary.Await(relaySlot("xmin"), xmin)
		standby.Kill()
		relay.AwaitSlot("abandoned", "inactive", inactive)
		primary.Insert(1)

		contains(t, relay.Run("status"), xmin+", held by abandoned")
		primary.Expect(relaySlot("xmin"), xmin)
		relay.Stop()
		relay.Flags = flags
		relay.Start()
		return primary, relay
	}
	t.Run("by the timeout", func(t *testing.T) {
		primary, relay := abandon(t, "--feedback-xmin-timeout", "1s")
		primary.Await(relaySlot("xmin IS NULL"), "t")
		relay.AwaitSlot("abandoned", "still holds WAL", func(s admin.Slot) bool { return s.Xmin == 0 && s.FlushLSN != 0 })
	})
	t.Run("by a drop", func(t *testing.T) {
		primary, relay := abandon(t)
		relay.Run("slot", "drop", "abandoned")
		primary.Await(relaySlot("xmin IS NULL"), "t")
	})
}

func TestForkSetsTheSpoolsEndAside(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 1GB")
	link := w.Link(primary)
	relay := w.Relay(link)
	behind, heir := w.Standby(relay, "behind"), w.Standby(primary, "heir")
	behind.Stop()
	primary.Insert(100)
	heir.AwaitEqual(primary)
	heir.Promote()
	lost := primary.WriteSegments(3)
	relay.Run("slot", "create", "ahead")
	ahead := w.Connect(relay).Start("SLOT ahead %s", segment.Floor(lost))
	relay.AwaitDurable(lost)
	ahead.Report(protocol.StandbyStatus{Write: lost, Flush: lost}, protocol.Horizon{})
	primary.Kill()

	link.Switch(heir)
	relay.Await("timeline 2", func(s admin.Status) bool { return s.Spool.Timeline == 2 })
	heir.Insert(100)
	behind.Start()

	behind.AwaitEqual(heir)
	contains(t, relay.Log(), "WAL past the fork is set aside", "a consumer has WAL past the fork")
	equal(t, "the stream past the fork", ahead.Next(), "copy done")
	relay.AwaitSlot("ahead", "cut back", func(s admin.Slot) bool { return s.FlushLSN < segment.Floor(lost) })
}

func TestUpstreamThatDoesNotContinueTheSpool(t *testing.T) {
	type scene struct {
		primary *harness.Server
		link    *harness.Link
		relay   *harness.Relay
	}
	// Each case returns a server that the relay must refuse once the link leads there.
	for problem, impostor := range map[string]func(*harness.World, scene) *harness.Server{
		"another database system": func(w *harness.World, _ scene) *harness.Server {
			return w.PrimaryWithSegments(16)
		},
		"differs from the spool's, on the same timeline": func(w *harness.World, _ scene) *harness.Server {
			restored := w.Primary("wal_keep_size = 1GB")
			restored.Insert(5000)
			return restored
		},
		"behind the spool's timeline 2": func(w *harness.World, s scene) *harness.Server {
			promoteBehind(w.Standby(s.primary, "heir"), s.link, s.relay)
			return s.primary
		},
		"their history files differ": func(w *harness.World, s scene) *harness.Server {
			heir := w.Standby(s.primary, "heir")
			promoteBehind(heir, s.link, s.relay)
			rival := w.Standby(s.primary, "rival")
			rival.Promote()
			return rival
		},
	} {
		t.Run(problem, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary("wal_keep_size = 1GB")
			link := w.Link(primary)
			relay := w.Relay(link)
			relay.AwaitDurable(primary.Insert(100))
			server := impostor(w, scene{primary: primary, link: link, relay: relay})

			link.Switch(server)

			status := relay.AwaitState("halted")
			contains(t, status.Upstream.Problem.Message, problem)
			equal(t, "a base backup", w.Connect(relay).Run("BASE_BACKUP"), "ERROR 55000; ready")
			server.WriteSegments(2)
			relay.Stop()
			relay.Start()
			equal(t, "the spool's end", relay.AwaitState("halted").Spool.EndLSN, status.Spool.EndLSN)
		})
	}
}

func TestAStandbyThatHasYetToFollowAPromotionIsNoDeadEnd(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 1GB")
	link := w.Link(primary)
	relay := w.Relay(link)
	late := w.Standby(primary, "late")
	promoteBehind(w.Standby(primary, "heir"), link, relay)

	link.Switch(late)

	status := relay.Await("the older timeline", func(s admin.Status) bool {
		return s.Upstream.Problem != nil && strings.Contains(s.Upstream.Problem.Message, "is on timeline 1")
	})
	equal(t, "the state", status.Upstream.State, "connecting")
}

func promoteBehind(heir *harness.Server, link *harness.Link, relay *harness.Relay) {
	heir.Promote()
	link.Switch(heir)
	relay.Await("timeline 2", func(s admin.Status) bool {
		return s.Spool.Timeline == 2 && s.Upstream.State == "streaming"
	})
}

func TestRestoredPrimaryIsCaughtAtASegmentBoundary(t *testing.T) {
	w := newWorld(t)
	primary, restored := w.Primary(), w.Primary("wal_keep_size = 1GB")
	link := w.Link(primary)
	relay := w.Relay(link)
	restored.WriteSegments(3)
	primary.Insert(100)
	primary.Exec("SELECT pg_switch_wal()")
	end := segment.Floor(primary.Flushed())
	relay.AwaitDurable(end)

	link.Switch(restored)
	contains(t, relay.AwaitState("halted").Upstream.Problem.Message, "differs from the spool's")

	// The right server need not have the segment before the boundary any more.
	primary.RemoveWAL()
	link.Switch(primary)
	relay.AwaitDurable(primary.Insert(1))
}

func TestAllConnectionsGoToTheHostThatStreams(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	first := w.Standby(primary, "")
	first.Stop()
	relay := w.NewRelay(primary)
	relay.Conninfo += fmt.Sprintf(" host=127.0.0.1,127.0.0.1 port=%d,%d", first.Port(), primary.Port())
	relay.Start()
	relay.AwaitState("streaming")
	first.Start()

	relay.Run("slot", "create", "s1")
	relay.Run("slot", "release", "s1")

	primary.Expect(slotNames, "s1,walrelay")
	first.Await(slotNames, "walrelay") // That is the copy of the relay's own slot.
}

func TestConsumerThatStopsReadingAfterItsLastWordTimesOut(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, "--consumer-timeout", "3s")
	from := primary.Flushed()
	relay.Run("slot", "create", "done")
	relay.Run("slot", "create", "canceled")
	relay.AwaitDurable(primary.WriteSegments(40))
	done, canceled := w.Connect(relay).Start("SLOT done %s", from), w.Connect(relay).Start("SLOT canceled %s", from)
	var before []admin.Consumer
	relay.Await("full sockets", func(s admin.Status) bool {
		defer func() { before = s.Consumers }()
		return slices.EqualFunc(before, s.Consumers, func(a, b admin.Consumer) bool { return a.SentLSN == b.SentLSN })
	})

	done.Send(&pgproto3.CopyDone{})
	canceled.Cancel(relay, canceled.SecretKey)

	relay.AwaitSlot("done", "inactive", inactive)
	relay.AwaitSlot("canceled", "inactive", inactive)
}
