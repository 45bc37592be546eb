package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// exactly returns a line for each message of a stream. It leaves out the empty transactions
// of PostgreSQL 14, which its background work can add at any time.
func exactly(c *harness.Client) *transcript {
	tr, kinds := &transcript{}, c.Kinds()
	for i, m := range c.Changes {
		if !strings.HasPrefix(kinds[i:], "BC") && !strings.HasSuffix(kinds[:i+1], "BC") {
			tr.lines = append(tr.lines, fmt.Sprintf("%s %s %q", m.Start, m.ServerEnd, m.Data))
		}
	}
	return tr
}

// kindsSent returns the kinds of a stream's messages, without the empty transactions that only PostgreSQL 14 sends.
func kindsSent(c *harness.Client) string {
	if site.Version < 15 {
		return strings.ReplaceAll(c.Kinds(), "BC", "")
	}
	return c.Kinds()
}

// A walsender also forgets a definition when another session's DDL commits, wherever its decoding is then.
// So two of them agree only if both have decoded each statement before the next one runs.
func TestDefinitionsComeWhereADirectSlotSendsThem(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("autovacuum = off")
	publisher.Exec(`CREATE TYPE mood AS ENUM ('sad');
		CREATE TABLE u (id int PRIMARY KEY, m mood, n int NOT NULL DEFAULT 0);
		CREATE TABLE parted (id int) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF parted DEFAULT;
		ALTER PUBLICATION p ADD TABLE u, parted; ALTER PUBLICATION p SET (publish_via_partition_root)`)
	first := w.Relay(publisher, waitForMirror)
	mirror, cascade := w.Mirror(first, "second"), w.Relay(first, "--name", "cascade")
	for _, slot := range []string{"live", "backlog", "again", "mirrored"} {
		takenOver(w, publisher, first, slot)
	}
	takenOver(w, publisher, cascade, "cascaded")
	first.AwaitFeeds(1)
	logicalSlot(publisher, "direct")
	logicalSlot(publisher, "direct_again")
	direct := w.ConnectLogical(publisher).StartChanges("direct", 0)
	live := w.ConnectLogical(first).StartChanges("live", 0)
	cascaded := w.ConnectLogical(cascade).StartChanges("cascaded", 0)
	clients := []*harness.Client{direct, live, cascaded}
	var end protocol.LSN
	run := func(statements ...string) {
		for _, sql := range statements {
			publisher.Exec(sql)
			end = publisher.Flushed()
			for _, c := range clients {
				c.ReadTo(end)
			}
		}
	}
	const intoT, intoU = "INSERT INTO t (v) VALUES ('x')", "INSERT INTO u SELECT count(*) FROM u"

	run(intoT, intoU, intoU, "ALTER TABLE u ALTER n DROP NOT NULL", intoT, "INSERT INTO u VALUES (-1, NULL, NULL)", intoU,
		"INSERT INTO parted VALUES (1)", "INSERT INTO parted VALUES (2), (11)", "ANALYZE t",
		intoT+"; "+intoU, "TRUNCATE u", intoU)
	directAgain := w.ConnectLogical(publisher).StartChanges("direct_again", end)
	again := w.ConnectLogical(first).StartChanges("again", end)
	clients = append(clients, directAgain.ReadTo(end), again)
	run("TRUNCATE parted, t", intoU, intoU, intoT, "ALTER TABLE u ALTER n SET DEFAULT 1; "+intoU, intoU, intoU,
		"ALTER TABLE u ADD o mood", intoU, "ALTER PUBLICATION p SET (publish = 'insert')", intoT, intoU, intoT)

	want := exactly(direct)
	if repeats := strings.Count(direct.Kinds(), "R"); repeats < 15 {
		t.Fatalf("the direct slot has only %d Relation messages", repeats)
	}
	backlog := w.ConnectLogical(first).StartChanges("backlog", 0).ReadTo(end)
	mirror.AwaitFed(end)
	first.Kill()
	mirror.Run("mirror", "promote")
	mirrored := w.ConnectLogical(mirror).StartChanges("mirrored", 0).ReadTo(end)
	for name, c := range map[string]*harness.Client{
		"live": live, "backlog": backlog, "cascade": cascaded, "mirror": mirrored,
	} {
		t.Run(name, func(t *testing.T) { exactly(c).expect(t, want) })
	}
	t.Run("reconnected", func(t *testing.T) { exactly(again).expect(t, exactly(directAgain)) })
}

func TestADefinitionInASkippedTransactionComesWithTheNext(t *testing.T) {
	w := newWorld(t)
	h := hub{World: w, publisher: w.Publisher("autovacuum = off")}
	h.relay = w.Relay(h.publisher)
	takenOver(w, h.publisher, h.relay, "s")
	h.insert(1)
	h.commit("ALTER TABLE t ALTER v SET DEFAULT 'x'")
	h.relay.Run("queue", "skip", "s", "--xid", h.insert(2, 3, 4)[0])

	c := w.ConnectLogical(h.relay).StartChanges("s", 0).ReadTo(h.publisher.Flushed())

	equal(t, "messages", kindsSent(c), "BRIC"+"BRIC"+"BIC")
}

func TestAWideTableSpoolsLessThanIsSent(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	var columns []string
	for i := range 1598 {
		columns = append(columns, fmt.Sprintf("ADD column_%d int", i))
	}
	publisher.Exec("ALTER TABLE t " + strings.Join(columns, ", "))
	relay := w.NewRelay(publisher, "--upstream-physical", "false")
	relay.Start()
	takenOver(w, publisher, relay, "s")
	before := relay.Written()
	publisher.Exec("DO $$BEGIN FOR i IN 1..200 LOOP INSERT INTO t DEFAULT VALUES; COMMIT; END LOOP; END$$")
	relay.AwaitFed(publisher.Flushed())
	written := relay.Written() - before

	var sent, spooled int64
	for _, m := range w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(publisher.Insert(1)).Changes {
		sent += int64(len(m.Data))
	}
	relay.Stop()

	tables, _ := filepath.Glob(filepath.Join(relay.Dir, "feeds/1/*.sst"))
	definitions, _ := filepath.Glob(filepath.Join(relay.Dir, "feeds/1/*definitions-*"))
	for _, path := range slices.Concat(tables, definitions) {
		info, err := os.Stat(path)
		w.Must(err)
		spooled += info.Size()
	}
	t.Logf("%d bytes are spooled, %d written, and %d sent", spooled, written, sent)
	// Pebble's log takes each row once, uncompressed. A definition in each transaction would be twenty times as much.
	// The answers to AwaitFed count too, and a slow machine asks for more of them.
	if spooled == 0 || spooled >= sent || written >= 4*sent {
		t.Fail()
	}
}
