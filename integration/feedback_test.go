package integration

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// snapshot is a long query on a standby.
type snapshot struct {
	*harness.Session
	xmin, digest string
}

// holdSnapshot turns hot_standby_feedback on, and opens a transaction.
func holdSnapshot(w *harness.World, standby *harness.Server) snapshot {
	standby.Configure("hot_standby_feedback = on", "max_standby_streaming_delay = 0")
	s := snapshot{Session: standby.Session()}
	var err error
	s.xmin, err = s.Try("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_snapshot_xmin(pg_current_snapshot())::xid")
	w.Must(err)
	s.digest, err = s.Try(harness.Digest)
	w.Must(err)
	return s
}

// vacuum removes every old row version that the primary does not know to be needed.
func vacuum(primary *harness.Server) {
	primary.Exec("UPDATE t SET v = md5(v)")
	primary.Exec("VACUUM (TRUNCATE false) t")
	primary.Insert(1)
}

// newXID uses up a transaction ID, and returns it.
func newXID(w *harness.World, primary *harness.Server) protocol.FullXID {
	xid, err := strconv.ParseUint(primary.Exec("SELECT pg_current_xact_id()"), 10, 64)
	w.Must(err)
	return protocol.FullXID(xid)
}

// streamFrom starts a stream at the spool's end, on a new slot unless the name is empty.
func streamFrom(w *harness.World, relay *harness.Relay, slot string) *harness.Client {
	if slot != "" {
		relay.Run("slot", "create", slot)
		slot = "SLOT " + slot
	}
	return w.Connect(relay).Start("%s %s", slot, relay.Status().Spool.EndLSN)
}

func awaitHorizon(primary *harness.Server, want protocol.Horizon) {
	primary.Await(relaySlot("coalesce(xmin, '0'), coalesce(catalog_xmin, '0')"),
		fmt.Sprintf("%d|%d", want.Xmin.XID(), want.CatalogXmin.XID()))
}

func TestLongQuerySurvivesVacuumAndRelayRestarts(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(w.Vacant())
	relay := w.Relay(primary)
	link.Switch(relay)
	standby := w.Standby(link, "s1")
	primary.Insert(1000)
	standby.AwaitEqual(primary)
	query := holdSnapshot(w, standby)
	primary.Await(relaySlot("xmin"), query.xmin)

	vacuum(primary)
	standby.AwaitEqual(primary)
	// The standby stays away, so only the stored xmin protects it.
	link.Switch(w.Vacant())
	for _, stop := range []func(){relay.Kill, relay.Stop} {
		stop()
		vacuum(primary)
		relay.Start()
		primary.Await(relaySlot("restart_lsn >= '%s'", primary.Insert(1)), "t")
		vacuum(primary)
	}
	link.Switch(relay)
	standby.AwaitEqual(primary)

	digest, err := query.Try(harness.Digest)
	w.Must(err)
	equal(t, "what the query sees", digest, query.digest)

	// The same vacuum does cancel a query that feedback does not protect.
	standby.Configure("hot_standby_feedback = off")
	primary.Await(relaySlot("xmin IS NULL"), "t")
	vacuum(primary)
	standby.AwaitLog("conflict with recovery")
}

func TestOldestOfEachXminGoesUpstream(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	// Just before the end of epoch 6, so that the newer IDs are the smaller numbers.
	primary.Exec("ALTER DATABASE template0 ALLOW_CONNECTIONS true")
	jumpToXID(w, primary, 1<<30, 2<<30, 3<<30, 1<<32-1<<15)
	relay := w.Relay(primary)
	older, old := newXID(w, primary), newXID(w, primary)
	primary.Exec("DO $$ BEGIN FOR i IN 1..33000 LOOP PERFORM pg_current_xact_id(); ROLLBACK; END LOOP; END $$")
	young := newXID(w, primary)
	if old.Epoch() != 6 || young.Epoch() != 7 {
		t.Fatalf("epochs %d and %d", old.Epoch(), young.Epoch())
	}
	a := streamFrom(w, relay, "a")
	b := streamFrom(w, relay, "b")
	silent := streamFrom(w, relay, "silent")
	slotless := streamFrom(w, relay, "")
	var none protocol.StandbyStatus

	silent.Report(none, protocol.Horizon{})
	a.Report(none, protocol.Horizon{Xmin: young, CatalogXmin: old})
	awaitHorizon(primary, protocol.Horizon{Xmin: young, CatalogXmin: old})
	b.Report(none, protocol.Horizon{Xmin: old, CatalogXmin: young})
	awaitHorizon(primary, protocol.Horizon{Xmin: old, CatalogXmin: old})
	slotless.Report(none, protocol.Horizon{Xmin: older})
	awaitHorizon(primary, protocol.Horizon{Xmin: older, CatalogXmin: old})

	slotless.Close()
	a.Report(none, protocol.Horizon{})
	awaitHorizon(primary, protocol.Horizon{Xmin: old, CatalogXmin: young})
}

// jumpToXID takes a primary through transaction IDs of epoch 6, freezing all rows at each.
func jumpToXID(w *harness.World, primary *harness.Server, steps ...uint32) {
	for _, xid := range steps {
		w.Run("vacuumdb", append(primary.ClientArgs(), "--all", "--freeze")...)
		primary.Stop()
		w.Run("pg_resetwal", "--epoch", "6", "--next-transaction-id", fmt.Sprint(xid), primary.Dir)
		primary.WriteFile(fmt.Sprintf("pg_xact/%04X", xid>>20), make([]byte, 256<<10))
		primary.Start()
	}
}

// The primary logs each feedback message with its sender, which shows what held the
// horizon at every moment.
func TestFallingXminIsNeverUnprotected(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("log_min_messages = debug2", "log_disconnections = on")
	relay := w.Relay(primary)
	low, high := newXID(w, primary), newXID(w, primary)
	streamFrom(w, relay, "first").Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: high})
	awaitHorizon(primary, protocol.Horizon{Xmin: high})
	const guards = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'walrelay_guard'"
	primary.Await(guards, "0")
	before := len(primary.Log())

	streamFrom(w, relay, "second").Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: low})

	awaitHorizon(primary, protocol.Horizon{Xmin: low})
	primary.Await(guards, "0")
	events := regexp.MustCompile(
		`walrelay(_guard)?: DEBUG:  hot standby feedback xmin \d+|walrelay_guard: LOG:  disconnection`)
	equal(t, "what the primary saw", strings.Join(events.FindAllString(primary.Log()[before:], -1), "\n"), fmt.Sprintf(
		`walrelay_guard: DEBUG:  hot standby feedback xmin %[1]d
walrelay: DEBUG:  hot standby feedback xmin 0
walrelay: DEBUG:  hot standby feedback xmin %[1]d
walrelay_guard: LOG:  disconnection`, low.XID()))
}

func TestXminStaysIfNoGuardCanConnect(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("max_wal_senders = 4")
	relay := w.Relay(primary)
	low, high := newXID(w, primary), newXID(w, primary)
	c := streamFrom(w, relay, "s1")
	c.Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: high})
	awaitHorizon(primary, protocol.Horizon{Xmin: high})
	primary.Await("SELECT count(*) FROM pg_stat_replication WHERE application_name <> 'walrelay_settings'", "1")
	awaitSyncState(primary, "walrelay_settings", "async")
	hog := w.Connect(primary)
	w.Connect(primary)

	c.Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: low})

	relay.Await("a warning", func(s admin.Status) bool { return strings.Contains(s.Upstream.Warning, "max_wal_senders") })
	primary.Expect(relaySlot("xmin"), fmt.Sprint(high.XID()))
	hog.Close()
	awaitHorizon(primary, protocol.Horizon{Xmin: low})
	relay.Await("no warning", func(s admin.Status) bool { return s.Upstream.Warning == "" })
}

func TestXminTimeoutKeepsCatalogXminAndSparesActiveSlots(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, "--feedback-xmin-timeout", "1s")
	old, young := newXID(w, primary), newXID(w, primary)
	streamFrom(w, relay, "stays").Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: young})
	leaves := streamFrom(w, relay, "leaves")
	leaves.Report(protocol.StandbyStatus{}, protocol.Horizon{Xmin: old, CatalogXmin: old})
	awaitHorizon(primary, protocol.Horizon{Xmin: old, CatalogXmin: old})

	leaves.Close()

	awaitHorizon(primary, protocol.Horizon{Xmin: young, CatalogXmin: old})
}

func TestPositionsInEachAckMode(t *testing.T) {
	// flush and apply are indexes into three positions: the slow slot's, the quick slot's, and the spool's end.
	for name, c := range map[string]struct {
		flags        []string
		flush, apply int
	}{
		"spool":                  {nil, 2, 0},
		"downstream":             {[]string{"--upstream-ack", "downstream"}, 0, 0},
		"spool, ack_slots":       {[]string{"--upstream-ack-slots", "quick"}, 2, 1},
		"downstream, ack_slots":  {[]string{"--upstream-ack", "downstream", "--upstream-ack-slots", "quick,absent"}, 1, 1},
		"downstream, none count": {[]string{"--upstream-ack", "downstream", "--upstream-ack-slots", "absent"}, 2, 2},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			relay := w.Relay(primary, c.flags...)
			slow, quick := streamFrom(w, relay, "slow"), streamFrom(w, relay, "quick")
			first, second, end := primary.Insert(10), primary.Insert(10), primary.Insert(10)
			relay.AwaitDurable(end)

			slow.Report(protocol.StandbyStatus{Write: end, Flush: first, Apply: first - 8}, protocol.Horizon{})
			quick.Report(protocol.StandbyStatus{Write: end, Flush: second, Apply: second - 8}, protocol.Horizon{})
			equal(t, "a warning", relay.Status().Upstream.Warning != "", strings.Contains(fmt.Sprint(c.flags), "absent"))
			slow.Close() // A slot counts while its consumer is away.

			flush := []string{fmt.Sprintf("'%s'", first), fmt.Sprintf("'%s'", second), "sent_lsn"}[c.flush]
			apply := []string{fmt.Sprintf("'%s'", first-8), fmt.Sprintf("'%s'", second-8), "sent_lsn"}[c.apply]
			primary.Await(fmt.Sprintf(`SELECT write_lsn = sent_lsn, flush_lsn = %s, replay_lsn = %s, restart_lsn = flush_lsn
				FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid`, flush, apply), "t|t|t|t")
		})
	}
}

func TestSynchronizedStandbySlotsForceDownstreamAck(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, "--upstream-timeout", "2s")
	relay.Run("slot", "create", "s1")
	held := relay.Status().Slots[0].FlushLSN

	primary.Configure("synchronized_standby_slots = 'walrelay'")

	relay.Await("ack = downstream", func(s admin.Status) bool { return s.Upstream.Ack == "downstream" })
	primary.Await(fmt.Sprintf(`SELECT write_lsn >= '%s', restart_lsn
		FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid`, primary.Insert(100)), "t|"+held.String())
}
