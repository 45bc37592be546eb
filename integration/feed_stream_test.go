package integration

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func sameMessage(a, b protocol.XLogData) bool {
	return a.Start == b.Start && a.ServerEnd == b.ServerEnd && bytes.Equal(a.Data, b.Data)
}

// transcript is a stream's whole items. Type and Relation messages are folded into the
// changes that they apply to, so that it does not matter where they repeat.
type transcript struct {
	lines []string
	end   protocol.LSN
	// direct says that the stream comes straight from PostgreSQL, whose version 18 sends stray messages.
	direct bool
}

// add takes in what one connection brought, and drops a last item that is cut short.
func (tr *transcript) add(t *testing.T, changes []protocol.XLogData) {
	t.Helper()
	var (
		item        []string
		types       string
		definitions = map[uint32]string{}
	)
	for _, m := range changes {
		if protocol.OutputKind(m.Data[0]) == protocol.OutStreamAbort && tr.direct {
			continue
		}
		message, err := pglogrepl.Parse(m.Data)
		if err != nil {
			t.Fatal(err)
		}
		line, end := fmt.Sprintf("%s %s %q", m.Start, m.ServerEnd, m.Data), protocol.LSN(0)
		switch message := message.(type) {
		case *pglogrepl.TypeMessage:
			types += line
			continue
		case *pglogrepl.RelationMessage:
			definitions[message.RelationID], types = types+line, ""
			continue
		case *pglogrepl.BeginMessage:
			if len(item) > 0 {
				t.Fatalf("a Begin inside a transaction: %s", line)
			}
		case *pglogrepl.CommitMessage:
			end = protocol.LSN(message.TransactionEndLSN)
		case *pglogrepl.LogicalDecodingMessage:
			if !message.Transactional {
				end = protocol.LSN(message.LSN)
			}
		case *pglogrepl.TruncateMessage:
			for _, id := range message.RelationIDs {
				line += definitions[id]
			}
		case *pglogrepl.InsertMessage, *pglogrepl.UpdateMessage, *pglogrepl.DeleteMessage:
			line += definitions[binary.BigEndian.Uint32(m.Data[1:])]
		}
		item = append(item, line)
		if end != 0 {
			tr.lines, tr.end, item = append(tr.lines, item...), end, nil
		}
	}
}

func (tr *transcript) expect(t *testing.T, want *transcript) {
	t.Helper()
	for i := range min(len(tr.lines), len(want.lines)) {
		if tr.lines[i] != want.lines[i] {
			t.Fatalf("message %d:\n got %.600s\nwant %.600s", i, tr.lines[i], want.lines[i])
		}
	}
	equal(t, "messages", len(tr.lines), len(want.lines))
}

// randomStatement returns SQL for a writer to run on its own table, or on the table that all writers share.
func randomStatement(rng *rand.Rand, writer, step int) string {
	own := fmt.Sprint("w", writer)
	return []string{
		fmt.Sprintf("INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, %d)", 1+rng.IntN(400)),
		fmt.Sprintf("INSERT INTO %s (m, v) VALUES ('sad', repeat(md5(random()::text), %d))", own, rng.IntN(3000)),
		"INSERT INTO parted VALUES (1), (11), (2)",
		"UPDATE " + own + " SET m = 'fine' WHERE id % 3 = 0",
		"DELETE FROM " + own + " WHERE id % 5 = 1",
		"COPY t (v) FROM PROGRAM 'seq 1 300'",
		"SAVEPOINT s; INSERT INTO " + own + " (v) SELECT generate_series(1, 500); ROLLBACK TO s",
		"SAVEPOINT s; INSERT INTO " + own + " (v) VALUES ('kept'); RELEASE s",
		fmt.Sprintf("ALTER TABLE %s ADD c%d mood", own, step),
		"ALTER TABLE " + own + " REPLICA IDENTITY " + []string{"FULL", "DEFAULT"}[rng.IntN(2)],
		"TRUNCATE " + own,
		fmt.Sprintf("SELECT pg_logical_emit_message(%t, 'note', 'step %d')", rng.IntN(2) == 0, step),
		"COMMIT; BEGIN", "COMMIT; BEGIN", "COMMIT; BEGIN", "COMMIT; BEGIN", "ROLLBACK; BEGIN",
	}[rng.IntN(17)]
}

// writeAtRandom runs three writers at once, of which one may replay from an origin.
func writeAtRandom(w *harness.World, publisher *harness.Server, seed uint64, steps int, origin bool) (wait func()) {
	var writers sync.WaitGroup
	failures := make([]error, 3)
	for writer := range failures {
		session, rng := publisher.Session(), rand.New(rand.NewPCG(seed, uint64(writer)))
		script := []string{"BEGIN"}
		if writer == 0 && origin {
			script = []string{"SELECT pg_replication_origin_session_setup('elsewhere')", "BEGIN"}
		}
		for step := range steps {
			script = append(script, randomStatement(rng, writer, step))
		}
		writers.Go(func() {
			for _, sql := range append(script, "COMMIT") {
				_, failures[writer] = session.Try(sql)
				if failures[writer] != nil {
					return
				}
			}
		})
	}
	return func() {
		writers.Wait()
		w.Must(errors.Join(failures...))
	}
}

// randomPublisher starts a primary with the tables of randomStatement, which streams or spills most transactions.
func randomPublisher(w *harness.World) *harness.Server {
	publisher := w.Publisher("logical_decoding_work_mem = 64kB")
	publisher.Exec(`CREATE TYPE mood AS ENUM ('sad', 'fine'); SELECT pg_replication_origin_create('elsewhere');
		CREATE TABLE parted (id int) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF parted DEFAULT;
		CREATE TABLE w0 (id serial PRIMARY KEY, m mood, v text); CREATE TABLE w1 (LIKE w0 INCLUDING ALL);
		CREATE TABLE w2 (LIKE w0 INCLUDING ALL);
		ALTER PUBLICATION p ADD TABLE w0, w1, w2, parted; ALTER PUBLICATION p SET (publish_via_partition_root)`)
	return publisher
}

func TestStreamEqualsADirectSlots(t *testing.T) {
	variants := []string{"messages 'true'", "messages 'true', binary 'true'"}
	if site.Version >= 16 {
		variants = append(variants, "origin 'none'")
	}
	for seed, options := range variants {
		t.Run(options, func(t *testing.T) {
			w := newWorld(t)
			publisher := randomPublisher(w)
			relay := w.Relay(publisher)
			logicalSlot(publisher, "direct")
			publisher.Exec("SELECT pg_copy_logical_replication_slot('direct', 'relayed')")
			w.ConnectLogical(relay).StartChanges("relayed", 0, options).Close()
			wait, rng := writeAtRandom(w, publisher, uint64(seed), 250, true), rand.New(rand.NewPCG(uint64(seed), 9))

			// Reconnect, mostly in the middle of a transaction, and now and then kill the relay.
			got, want := transcript{}, transcript{direct: true}
			for round := range 12 {
				relay.AwaitSlot("relayed", "inactive", inactive)
				if round > 5 {
					publisher.Insert(1500) // The writers may have finished.
				}
				c, enough := w.ConnectLogical(relay).StartChanges("relayed", got.end, options), 1+rng.IntN(1500)
				c.ReadUntil(func() bool { return len(c.Changes) >= enough })
				got.add(t, c.Changes)
				c.Close()
				if round%4 == 1 {
					relay.Kill()
					relay.Start()
				}
			}
			wait()
			end := publisher.Insert(1)
			relay.AwaitSlot("relayed", "inactive", inactive)
			got.add(t, w.ConnectLogical(relay).StartChanges("relayed", got.end, options).ReadTo(end).Changes)

			want.add(t, w.ConnectLogical(publisher).StartChanges("direct", 0, options).ReadTo(end).Changes)
			got.expect(t, &want)
		})
	}
}

// PostgreSQL 18 sends a Stream Abort here, though nobody asked for streaming.
func TestLargeRollbackThatIsDecodedLate(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("logical_decoding_work_mem = 64kB")
	logicalSlot(publisher, "s")
	publisher.Exec("BEGIN; SAVEPOINT a; INSERT INTO t VALUES (0); RELEASE a; " +
		"INSERT INTO t SELECT generate_series(1, 5000); ROLLBACK")
	end := publisher.Insert(1)

	c := w.ConnectLogical(w.Relay(publisher)).StartChanges("s", 0).ReadTo(end)

	equal(t, "messages", c.Kinds(), "BRIC")
}

func TestResumingInTheSpoolGetsTheDefinitionOfThatTime(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "s")
	logicalSlot(publisher, "direct")
	positions := []protocol.LSN{publisher.Insert(1), publisher.Insert(1)}
	publisher.Exec("CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE t ADD m mood")
	positions = append(positions, publisher.Insert(1), publisher.Insert(1))
	publisher.Exec("ALTER TABLE t DROP m")
	end := publisher.Insert(1)

	for _, from := range append(positions, positions[0]-8) {
		var got, want transcript
		for source, tr := range map[harness.Endpoint]*transcript{relay: &got, publisher: &want} {
			c := w.ConnectLogical(source).StartChanges(map[bool]string{true: "s", false: "direct"}[tr == &got], from).ReadTo(end)
			tr.add(t, c.Changes)
			c.Send(&pgproto3.CopyDone{})
			c.Read()
		}
		got.expect(t, &want)
	}
}

func TestKeepaliveNeverPassesAnUndeliveredTransaction(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "s")
	for range 5 {
		publisher.Insert(10_000)
	}
	end := publisher.Flushed()
	relay.AwaitFed(end)

	c := w.ConnectLogical(relay, "options='-c wal_sender_timeout=10s'").StartChanges("s", 0)
	promised := protocol.LSN(0)
	amidData := 0
	c.ReadUntil(func() bool {
		for _, m := range c.Changes {
			if m.Data[0] == 'C' && protocol.LSN(binary.BigEndian.Uint64(m.Data[2:])) < promised {
				t.Fatalf("a keepalive said %s before the commit that ends at %s", promised, m.Start)
			}
		}
		for _, k := range c.Keepalives {
			promised, amidData = max(promised, k.Sent), amidData+1
			c.Write(protocol.StandbyStatus{}.Append(nil, time.Now()))
		}
		c.Changes, c.Keepalives = nil, nil
		return promised >= end
	})
	if amidData < 4 {
		t.Errorf("only %d keepalives came", amidData)
	}
}

func TestTextFollowsTheConsumersSettings(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("ALTER TABLE t ADD at timestamptz, ADD b bytea")
	relay := w.Relay(publisher)
	clients := map[string]*harness.Client{
		"2020-02-01 00:00:00+00":  w.ConnectLogical(relay, "options='-c timezone=UTC'"),
		"01.02.2020 09:00:00 JST": w.ConnectLogical(relay, "datestyle=German timezone=Asia/Tokyo"),
		`\377`:                    w.ConnectLogical(relay),
		"caf\xe9":                 w.ConnectLogical(relay, "client_encoding=latin1"),
	}
	clients[`\377`].Run("SET bytea_output = escape")
	n := 0
	for _, c := range clients {
		n++
		c.Run("CREATE_REPLICATION_SLOT s%d LOGICAL pgoutput", n)
		c.StartChanges(fmt.Sprint("s", n), 0)
	}
	publisher.Exec(`INSERT INTO t VALUES (1, 'café', '2020-02-01 00:00+00', '\xff')`)

	end := publisher.Flushed()
	for want, c := range clients {
		c.ReadTo(end)
		contains(t, string(c.Changes[strings.IndexByte(c.Kinds(), 'I')].Data), want)
	}
	relay.AwaitFeeds(4)
	contains(t, relay.Run("feed", "list"), "bytea_output=escape", "client_encoding=LATIN1")
}

func TestLogicalCommandsAnswerAsPostgreSQLDoes(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE DATABASE other")
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "relayed")
	logicalSlot(publisher, "direct")
	relay.Run("slot", "create", "relayed_physical")
	original(publisher, "direct_physical")
	const start = "START_REPLICATION SLOT NAME LOGICAL 0/0 "
	commands := []string{
		"IDENTIFY_SYSTEM", "SHOW data_directory_mode", "SELECT pg_catalog.set_config('search_path', '', false);",
		"SHOW search_path",
		start + "(proto_version '1', publication_names 'p')", "SELECT 1/0", "", "BEGIN; SELECT 1", "COMMIT",
		"DO $$BEGIN RAISE NOTICE 'x'; END$$",
		start + "(proto_version '9', publication_names 'p')",
		start + "(proto_version '1', publication_names 'p', streaming 'on')",
		start + "(proto_version '1', publication_names 'p', nonsense '1')",
		start + "(proto_version '1', publication_names 'p,')",
		start + "(proto_version '1', publication_names 'p', binary 'true', binary 'true')", start + "(proto_version '1')",
		start + "(publication_names 'p')", start + "(proto_version '1', publication_names 'p', origin 'x')",
		"START_REPLICATION SLOT NAME 0/0", "START_REPLICATION SLOT NAME_physical LOGICAL 0/0",
		"START_REPLICATION SLOT absent LOGICAL 0/0",
		"START_REPLICATION SLOT walrelay_f1 LOGICAL 0/0 (proto_version '1', publication_names 'p')",
		"DROP_REPLICATION_SLOT walrelay_f1",
		"CREATE_REPLICATION_SLOT NAME LOGICAL pgoutput", "CREATE_REPLICATION_SLOT NAME PHYSICAL",
		"CREATE_REPLICATION_SLOT x LOGICAL absent",
	}
	if site.Version >= 15 {
		commands = append(commands, "READ_REPLICATION_SLOT NAME")
	}
	if site.Version >= 17 {
		commands = append(commands, "ALTER_REPLICATION_SLOT NAME (FAILOVER true)",
			"ALTER_REPLICATION_SLOT NAME (NONSENSE true)")
	}
	talk := func(source harness.Endpoint, name string) (answers []string) {
		elsewhere := w.ConnectLogical(source, "dbname=other").Run("%s", strings.ReplaceAll(commands[4], "NAME", name))
		named := strings.Split(strings.ReplaceAll(strings.Join(append(commands, "DROP_REPLICATION_SLOT NAME"), "\n"),
			"NAME", name), "\n")
		return append(converse(w.ConnectLogical(source), named), elsewhere,
			loginResult(w, source, "replication=database dbname=absent"))
	}

	want := talk(publisher, "direct")
	for i, got := range talk(relay, "relayed") {
		equal(t, append(commands, "drop", "another database", "a missing database")[i], got, want[i])
	}
}

func TestRecvlogicalResumesWithoutDuplicates(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	slot := []string{"--dbname", harness.DatabaseConninfo(relay), "--slot", "s"}
	w.Run("pg_recvlogical", append(slot, "--create-slot", "--plugin", "pgoutput")...)
	contains(t, relay.Run("slot", "list"), "tunnelled")

	for _, word := range []string{"first", "second", "third"} {
		publisher.Exec("INSERT INTO t (v) VALUES ('word " + word + "')")
		file := w.Path("changes")
		w.Run("pg_recvlogical", append(slot, "--start", "--no-loop", "--file", file, "--endpos", publisher.Flushed().String(),
			"--option", "proto_version=1", "--option", "publication_names=p")...)
		content, err := os.ReadFile(file)
		w.Must(err)
		contains(t, string(content), word)
		equal(t, "rows", strings.Count(string(content), "word "), 1)
		relay.AwaitSlot("s", "at rest", func(s admin.Slot) bool { return owned(s) && !s.Active })
		relay.Kill()
		relay.Start()
	}
	w.Run("pg_recvlogical", append(slot, "--drop-slot")...)
	equal(t, "slots", len(relay.Status().Slots), 0)
}

func TestPglogreplClientWithAnExportedSnapshot(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	conn := w.Login(relay, "replication=database").Conn
	publisher.Insert(3)

	slot, err := pglogrepl.CreateReplicationSlot(ctx, conn, "s", "pgoutput",
		pglogrepl.CreateReplicationSlotOptions{SnapshotAction: "EXPORT_SNAPSHOT"})
	w.Must(err)
	publisher.Exec("INSERT INTO t (v) VALUES ('after')")
	const countInSnapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '%s'; SELECT count(*) FROM t"
	copied, err := w.Login(relay).Try(fmt.Sprintf(countInSnapshot, slot.SnapshotName))
	w.Must(err)
	equal(t, "rows in the snapshot", copied, "3")
	w.Must(pglogrepl.StartReplication(ctx, conn, "s", 0, pglogrepl.StartReplicationOptions{
		PluginArgs: []string{"proto_version '2'", "publication_names 'p'", "streaming 'true'"},
	}))

	for {
		received, err := conn.ReceiveMessage(ctx)
		w.Must(err)
		if data := received.(*pgproto3.CopyData).Data; data[0] == pglogrepl.XLogDataByteID {
			message, err := pglogrepl.ParseV2(data[25:], false)
			w.Must(err)
			if insert, ok := message.(*pglogrepl.InsertMessageV2); ok {
				equal(t, "the first change", string(insert.Tuple.Columns[1].Data), "after")
				break
			}
		}
	}
	_, err = pglogrepl.SendStandbyCopyDone(ctx, conn)
	w.Must(err)
	publisher.Await(logicalSlots, "walrelay_f1")
}
