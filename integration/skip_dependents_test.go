package integration

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestSkipIsRefusedIfLaterChangesBuildOnIt(t *testing.T) {
	h := newHub(t)
	relay := h.relay
	h.commit("INSERT INTO t SELECT i, 'good' FROM generate_series(1, 3) i")
	h.subscriber.AwaitEqual(h.publisher)
	relay.Run("slot", "pause", "s")
	bad := h.commit("UPDATE t SET v = 'bad' WHERE id < 3")
	innocent := h.commit("UPDATE t SET id = 20 WHERE id = 2")
	unrelated := h.commit("UPDATE t SET v = 'other' WHERE id = 3")
	repair := h.commit("UPDATE t SET v = 'good' WHERE v = 'bad'")
	skip := func(flags ...string) []string { return append([]string{"queue", "skip", "s"}, flags...) }

	refusal := relay.Refused(skip("--xid", bad+","+repair)...)
	contains(t, refusal, "transaction "+innocent, "--force")
	lacks(t, refusal, "transaction "+unrelated)
	contains(t, relay.Run(skip("--xid", bad+","+repair, "--dry-run")...), "transaction "+innocent+" at", "builds on")
	equal(t, "dependents", xidsOf(harness.Decode[admin.Outcome](relay, skip("--xid", bad, "--dry-run")...).Dependents),
		innocent+","+repair)
	equal(t, "skips after a refusal and dry runs", xidsOf(relay.Queue("s", "--skipped")), "")

	// One command at a time gets no further, and neither does taking a skip back.
	relay.Run(skip("--xid", bad, "--force")...)
	contains(t, relay.Run("audit", "s"), "forced", "transaction "+innocent)
	contains(t, relay.Refused(skip("--xid", repair)...), "transaction "+innocent)
	relay.Run(skip("--xid", unrelated)...)
	relay.Run(skip("--xid", innocent+","+repair)...)
	contains(t, relay.Refused("queue", "unskip", "s", "--xid", innocent), "transaction "+innocent)
	relay.Run("queue", "unskip", "s", "--xid", unrelated)
	relay.Run("slot", "resume", "s")
	h.insert(4)
	h.subscriber.Await("SELECT string_agg(id || coalesce(v, ''), ',' ORDER BY id) FROM t", "1good,2good,3other,4")
}

func TestWhatBuildsOnASkip(t *testing.T) {
	w := newWorld(t)
	publisher := w.Primary("wal_level = logical")
	publisher.Exec("CREATE PUBLICATION p FOR ALL TABLES")
	const (
		keyed = "CREATE TABLE @ (id int PRIMARY KEY, v int, big text); ALTER TABLE @ ALTER big SET STORAGE EXTERNAL"
		full  = keyed + "; ALTER TABLE @ REPLICA IDENTITY FULL"
		// The key is stored out of line, so an update that leaves it alone has it only in the old row.
		longKey = "CREATE TABLE @ (id int, v int, big text PRIMARY KEY); ALTER TABLE @ ALTER big SET STORAGE EXTERNAL"
		keyless = "CREATE TABLE @ (id int, v int, big text)"
		big     = "repeat('x', 2400)"
	)
	// A step that begins with - is skipped. A step that begins with ! depends on a skipped one.
	cases := map[string][]string{
		"inserted": {
			keyed, "-INSERT INTO @ VALUES (5)", "INSERT INTO @ VALUES (6)", "!UPDATE @ SET v = 1 WHERE id = 5",
			"!DELETE FROM @ WHERE id = 5",
		},
		"deleted": {keyed, "-DELETE FROM @ WHERE id = 1", "UPDATE @ SET v = 1", "!UPDATE @ SET id = 1"},
		"toasted": {keyed, "-UPDATE @ SET big = big || 'y' WHERE id = 1", "!UPDATE @ SET v = 1 WHERE id = 1"},
		"long_key": {
			longKey, "-UPDATE @ SET v = 1 WHERE id = 1", "UPDATE @ SET v = 2 WHERE id = 2", "!UPDATE @ SET v = 2 WHERE id = 1",
		},
		"rescued": {
			keyed, "-DELETE FROM @", "INSERT INTO @ VALUES (9)",
			"-INSERT INTO @ VALUES (1), (2)", "UPDATE @ SET v = 1 WHERE id > 1",
		},
		"full_row": {
			full, "-UPDATE @ SET v = 1 WHERE id = 1", "DELETE FROM @ WHERE id = 2", "!UPDATE @ SET id = 7", "!DELETE FROM @",
		},
		"full_fixed": {full, "-UPDATE @ SET v = 1", "-UPDATE @ SET v = 0", "UPDATE @ SET v = 2"},
		"no_key": {
			keyless, "-INSERT INTO @ VALUES (5)", "INSERT INTO @ VALUES (5)",
			"!ALTER TABLE @ REPLICA IDENTITY FULL; DELETE FROM @ WHERE id = 5",
		},
		"truncated": {keyed, "-TRUNCATE @", "!INSERT INTO @ VALUES (1)", "TRUNCATE @", "INSERT INTO @ VALUES (1)"},
		"renamed":   {keyed, "-UPDATE @ SET v = 1", "!ALTER TABLE @ RENAME TO @2; UPDATE @2 SET v = 2"},
	}
	for name, steps := range cases {
		publisher.Exec(strings.ReplaceAll(steps[0]+"; INSERT INTO @ VALUES (1, 0, "+big+"), (2, 0, '')", "@", name))
	}
	relay := w.Relay(publisher)
	publisher.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	w.ConnectLogical(relay).StartChanges("s", 0).Close()
	for name, steps := range cases {
		xids := map[byte][]string{}
		for _, step := range steps[1:] {
			xids[step[0]] = append(xids[step[0]], publisher.Commit(strings.ReplaceAll(strings.TrimLeft(step, "-!"), "@", name)))
		}
		outcome := harness.Decode[admin.Outcome](relay, "queue", "skip", "s", "--dry-run",
			"--xid", strings.Join(xids['-'], ","))
		equal(t, name, xidsOf(outcome.Dependents), strings.Join(xids['!'], ","))
	}

	// Parts of a transaction count for themselves, also against its other parts.
	xid := publisher.Commit("INSERT INTO t VALUES (1), (2); INSERT INTO no_key VALUES (1); " +
		"UPDATE t SET v = '' WHERE id = 1")
	later := publisher.Commit("DELETE FROM t WHERE id = 1")
	contains(t, relay.Refused("queue", "skip", "s", "--xid", xid, "--row", "1"), "transaction "+xid, "transaction "+later)
	contains(t, relay.Refused("queue", "skip", "s", "--xid", xid, "--table", "t"), "transaction "+later)
	relay.Run("queue", "skip", "s", "--xid", xid, "--row", "2,3")
}
