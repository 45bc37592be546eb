package integration

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// past is a primary with a backup, and a relay that has the WAL since then.
type past struct {
	*harness.World
	t               *testing.T
	primary         *harness.Server
	relay           *harness.Relay
	backup, scratch string
	salvages        int
}

func newPast(t *testing.T, beforeBackup ...string) *past {
	w := newWorld(t)
	if w.Version < 16 {
		t.Skip("a standby cannot decode before PostgreSQL 16")
	}
	p := &past{World: w, t: t, primary: w.Publisher(), scratch: w.Dir()}
	p.relay = w.Relay(p.primary)
	// A transaction with more subtransactions than a snapshot holds must not stall the scratch server.
	open := p.primary.Session()
	_, err := open.Try("BEGIN; " + strings.Repeat("SAVEPOINT s; INSERT INTO t (id) SELECT -1 - count(*) FROM t; ", 70))
	w.Must(err)
	for _, sql := range beforeBackup {
		p.primary.Exec(sql)
	}
	p.backup = p.primary.Backup()
	p.primary.Exec(snapshotNow)
	_, err = open.Try("ROLLBACK")
	w.Must(err)
	p.primary.Exec(snapshotNow)
	return p
}

// mark returns a position that a salvage can begin at.
func (p *past) mark() protocol.LSN {
	p.primary.Exec("SELECT pg_log_standby_snapshot()")
	return p.primary.LSN("SELECT pg_current_wal_insert_lsn()")
}

func (p *past) args(slot string, more ...string) []string {
	return append([]string{
		"salvage", "--backup", p.backup, "--database", "postgres", "--publication", "p", "--slot", slot,
		"--bin-dir", p.BinDir(), "--scratch-dir", p.scratch,
	}, more...)
}

// salvage runs walrelay salvage and returns its report. The exit status must say whether it stopped short, and
// nothing may be left behind.
func (p *past) salvage(more ...string) (s admin.Salvage) {
	p.t.Helper()
	p.salvages++
	p.relay.AwaitDurable(p.primary.Flushed())
	result := p.relay.Try(p.args(fmt.Sprint("salvaged", p.salvages), append(more, "--json")...)...)
	if json.Unmarshal([]byte(result.Stdout), &s) != nil || (result.Status == 0) != (s.Problem == nil) {
		p.t.Fatalf("%+v", result)
	}
	contains(p.t, result.Stderr, "copying the backup")
	equal(p.t, "scratch directories", p.leftovers(), 0)
	return s
}

func (p *past) leftovers() int {
	entries, err := os.ReadDir(p.scratch)
	p.Must(err)
	return len(entries)
}

// rendered returns a line for each transaction with changes, without what differs between two runs of one history.
func rendered(changes []protocol.XLogData) (transactions []string) {
	line := ""
	for _, m := range changes {
		switch kind := protocol.OutputKind(m.Data[0]); kind {
		case protocol.OutInsert, protocol.OutUpdate, protocol.OutDelete:
			line += fmt.Sprintf("%c%q ", kind, m.Data[5:])
		case protocol.OutTruncate:
			line += "T "
		case protocol.OutCommit:
			if line != "" {
				transactions, line = append(transactions, line), ""
			}
		default:
		}
	}
	return transactions
}

// read drains a salvaged slot, and lets through whatever it is held before.
func (p *past) read(s admin.Salvage) *harness.Client {
	p.t.Helper()
	c := p.ConnectLogical(p.relay).StartChanges(string(s.Slot), 0)
	for _, d := range s.Doubtful {
		p.relay.AwaitSlot(s.Slot, fmt.Sprint("held before ", d.XID), func(slot admin.Slot) bool {
			return slot.Gate != nil && slot.Gate.Hold != nil && slot.Gate.Hold.XID == d.XID &&
				strings.Contains(slot.Gate.Hold.Cause, "salvage")
		})
		p.relay.Run("slot", "resume", string(s.Slot))
	}
	return c.ReadTo(s.EndLSN)
}

const (
	vacuumCatalogs = "VACUUM (FREEZE) pg_class, pg_attribute, pg_type, pg_publication, pg_publication_rel, pg_depend"
	snapshotNow    = "SELECT pg_log_standby_snapshot()"
)

func insertRows(n int) string {
	return fmt.Sprintf("INSERT INTO t (v) SELECT 'row ' || i FROM generate_series(1, %d) i", n)
}

// A step that begins with "one: " or "two: " runs in that session, whose transaction can last over several.
var histories = []struct {
	name  string
	steps []string
	// stops says that salvage gets through the history only with --past-cleanup, and doubtful is how many
	// transactions it then lists as doubtful. mayStop allows either outcome, since any query can prune a
	// catalog's page.
	stops, mayStop bool
	doubtful       int
}{
	{name: "changes of every kind", steps: []string{
		insertRows(110), "UPDATE t SET v = 'changed' WHERE id % 3 = 0",
		"DELETE FROM t WHERE id % 5 = 0", "UPDATE t SET id = -id WHERE id = 1",
		"INSERT INTO t (v) SELECT string_agg(md5(i::text), '') FROM generate_series(1, 5000) i",
		"UPDATE t SET id = 1000 WHERE length(v) > 1000",
		"one: BEGIN; " + insertRows(2) + "; SAVEPOINT s; " + insertRows(3) + "; ROLLBACK TO s", insertRows(1),
		"SELECT pg_switch_wal()", "one: COMMIT",
	}},
	{name: "a table is rewritten", mayStop: true, steps: []string{
		insertRows(2), "VACUUM FULL t", insertRows(2), "ALTER TABLE t ALTER id TYPE bigint", insertRows(2),
		"TRUNCATE t", insertRows(2),
	}},
	{name: "DDL, a snapshot, VACUUM", steps: []string{
		insertRows(100), "ALTER TABLE t ADD a int DEFAULT 7", insertRows(100), "ALTER TABLE t DROP a", snapshotNow,
		vacuumCatalogs, insertRows(10),
	}},
	{name: "DDL, VACUUM at once", stops: true, steps: []string{
		insertRows(30), "ALTER TABLE t ADD b int DEFAULT 8", insertRows(100), "ALTER TABLE t DROP b",
		vacuumCatalogs, insertRows(80),
	}},
	// No horizon covers the catalog rows that one transaction wrote and deleted.
	{name: "a transaction needs its own dead rows", steps: []string{
		"CREATE TABLE u (id int)", insertRows(1), snapshotNow, vacuumCatalogs,
		"BEGIN; ALTER PUBLICATION p ADD TABLE u; INSERT INTO u VALUES (1); ALTER PUBLICATION p DROP TABLE u; " +
			insertRows(1) + "; COMMIT", snapshotNow, snapshotNow, "VACUUM pg_publication_rel", insertRows(1),
	}},
	{name: "temporary tables", stops: true, steps: slices.Repeat([]string{
		strings.Repeat("CREATE TEMPORARY TABLE scrap (a int PRIMARY KEY, b text); COMMIT; "+insertRows(10)+
			"; DROP TABLE scrap; COMMIT; ", 12), vacuumCatalogs,
	}, 3)},
	{name: "a catalog is rewritten", mayStop: true, steps: []string{
		insertRows(5), snapshotNow, "VACUUM FULL pg_publication_rel", insertRows(5),
	}},
	{name: "a publication changes in an open transaction", stops: true, doubtful: 1, steps: []string{
		insertRows(50), "two: BEGIN; ALTER PUBLICATION p SET (publish = 'update')", "one: BEGIN; " + insertRows(1),
		"two: COMMIT", vacuumCatalogs,
		"ALTER PUBLICATION p SET (publish = 'insert')", insertRows(30), "one: COMMIT", insertRows(30),
		"ALTER PUBLICATION p SET (publish = 'insert, update, delete, truncate')",
	}},
}

func live(w *harness.World, s *harness.Server, steps []string) protocol.LSN {
	sessions := map[string]*harness.Session{"one": s.Session(), "two": s.Session()}
	for _, step := range steps {
		if name, sql, _ := strings.Cut(step, ": "); sessions[name] != nil {
			_, err := sessions[name].Try(sql)
			w.Must(err)
		} else {
			s.Exec(step)
		}
	}
	s.Exec("SELECT pg_logical_emit_message(true, 'end', '')") // Its commit flushes whole records.
	return s.Flushed()
}

// TestSalvageEqualsARealSlot has a twin of the primary live each history too. A slot on the primary itself
// would keep the very catalog rows whose loss is to be tested.
func TestSalvageEqualsARealSlot(t *testing.T) {
	p := newPast(t)
	twin := p.Publisher()
	for i, h := range histories {
		from := p.mark()
		twin.Exec(fmt.Sprintf("SELECT FROM pg_create_logical_replication_slot('reference%d', 'pgoutput')", i))
		to, twinEnd := live(p.World, p.primary, h.steps), live(p.World, twin, h.steps)
		reference := p.ConnectLogical(twin).StartChanges(fmt.Sprint("reference", i), 0).ReadTo(twinEnd)
		reference.Close()
		want, span := rendered(reference.Changes), []string{"--from", from.String(), "--to", to.String()}

		s := p.salvage(span...)
		c := p.read(s)
		got := rendered(c.Changes)
		stopped, prefix := s.Problem != nil, len(got) > 0 && len(got) <= len(want) && slices.Equal(got, want[:len(got)])
		if !prefix || stopped != h.stops && !h.mayStop || !stopped && len(got) < len(want) {
			t.Errorf("%s: %d of %d transactions (a prefix: %t), and the problem %v",
				h.name, len(got), len(want), prefix, s.Problem)
		}
		if !stopped {
			continue
		}
		contains(t, s.Problem.Message+s.Problem.Hint, "salvage stopped at "+s.EndLSN.String(), "--past-cleanup")
		equal(t, h.name+": the stream's end", c.Read(), "ERROR 55000; ready")

		s = p.salvage(append(span, "--past-cleanup")...)
		got = rendered(p.read(s).Changes)
		equal(t, h.name+": doubtful transactions", len(s.Doubtful), h.doubtful)
		if h.doubtful > 0 { // The doubtful transaction has a single row, and may be missing.
			single := func(line string) bool { return strings.Count(line, `I"`) == 1 }
			got, want = slices.DeleteFunc(got, single), slices.DeleteFunc(want, single)
		}
		if s.Problem != nil || !slices.Equal(got, want) {
			t.Errorf("%s, past cleanup: %d of %d transactions, and the problem %v", h.name, len(got), len(want), s.Problem)
		}
	}
}

func TestSalvageAcrossAPromotionIntoTheLiveFeed(t *testing.T) {
	p := newPast(t)
	first, relay, subscriber := p.primary, p.relay, p.Primary(quickFlush)
	standby := p.Standby(first, "")
	first.Exec(insertRows(3)) // The subscriber is not to get these.
	first.Exec("DELETE FROM t")
	p.mark()
	from := first.Exec("SELECT to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.US\"Z\"')")
	first.Exec("SELECT FROM pg_create_logical_replication_slot('reference', 'pgoutput')")
	first.Exec(insertRows(20))
	fork := first.WriteSegments(2)
	reference := p.ConnectLogical(first).StartChanges("reference", 0).ReadTo(fork)
	reference.Close()
	first.Stop()
	standby.Promote()
	p.primary = standby
	relay.Follow(standby)
	standby.Exec(insertRows(20))

	// Up to the fork it is the same cluster, so even the positions are those of the real slot.
	early := p.read(p.salvage("--from", from, "--to", fork.String())).Changes
	equal(t, "the messages", fmt.Sprint(withoutTimes(early)), fmt.Sprint(withoutTimes(reference.Changes)))

	// The relay gets an archive, and then only that has the WAL.
	restartWith(relay, "--archive-url=file://"+p.Dir(), "--spool-retain=0")
	relay.Run("slot", "drop", "salvaged1", "--purge")
	standby.WriteSegments(3)
	relay.Await("the spool is past the fork", func(s admin.Status) bool { return s.Spool.CachedLSN > fork })
	s := p.salvage("--from", from)
	standby.Exec(insertRows(20))
	equal(t, "it joins", s.Joins, relay.AwaitSlot(s.Slot, "listed", owned).Feed)
	relay.AwaitFed(standby.Flushed())
	queue := relay.Queue(string(s.Slot))
	equal(t, "queued", uint64(len(queue)), s.Transactions+1)
	contains(t, relay.Run("queue", "show", string(s.Slot), "--xid", fmt.Sprint(queue[0].XID), "--sql"),
		"INSERT INTO", "row 20")
	relay.Run("queue", "stop-before", string(s.Slot), "--xid", fmt.Sprint(queue[1].XID))
	subscriber.Subscribe(relay, "s", "p", "create_slot = false, copy_data = false, slot_name = "+string(s.Slot))
	subscriber.Await(rowCount, "20")
	relay.Crash()
	subscriber.Stop()
	subscriber.Start()
	relay.Run("slot", "resume", string(s.Slot))
	standby.Exec("UPDATE t SET v = 'live'")
	subscriber.AwaitSame(standby, "t")
}

func withoutTimes(changes []protocol.XLogData) (lines []string) {
	for _, m := range changes {
		lines = append(lines, fmt.Sprintf("%s %x", m.Start, sha256.Sum256(m.Data))[:24])
	}
	return lines
}

func TestSalvageChecksFirstAndCleansUp(t *testing.T) {
	p := newPast(t, "ALTER DATABASE postgres SET default_transaction_isolation = serializable") // A standby refuses that.
	primary, relay := p.primary, p.relay
	digest := func() string {
		out, err := exec.CommandContext(t.Context(), "find", p.backup, "-printf", "%p %s %T@ %m\n").Output()
		p.Must(err)
		return string(out)
	}
	before, tooEarly, from := digest(), relay.Status().Spool.StartLSN+64, p.mark().String()
	primary.Exec("CREATE PUBLICATION young FOR TABLE t")
	end := primary.WriteSegments(3)
	relay.AwaitDurable(end)
	other := p.PrimaryWithSegments(16)

	for want, more := range map[string][]string{
		"is not a base backup":         {"--backup", p.Dir()},
		"server that is running":       {"--backup", primary.Dir},
		"is of the database system":    {"--backup", other.Backup()},
		"program postgres is not in":   {"--bin-dir", p.Dir()},
		"backup is not older":          {"--from", tooEarly.String()},
		"give --from as a position":    {"--from", "2001-01-01 00:00"},
		"no commit after --to":         {"--to", "2999-01-01 00:00"},
		"is inside the backup":         {"--scratch-dir", filepath.Join(p.backup, "base")},
		"nothing to salvage":           {"--from", (end + 1<<30).String()},
		"before --to":                  {"--to", (end + 1<<30).String()},
		"scratch server needs":         {"--scratch-dir", p.Volume(8).Dir},
		`"young" did not exist`:        {"--publication", "young"},
		`"nowhere" did not exist`:      {"--database", "nowhere"},
		"that could replicate":         {"--role", "nobody"},
		`"walrelay_f9" already exists`: {"--slot", "walrelay_f9"},
	} {
		args := p.args("refused", "--from", from)
		if i := slices.Index(args, more[0]); i >= 0 {
			args = slices.Delete(args, i, i+2)
		}
		contains(t, relay.Refused(append(args, more...)...), want)
	}

	// A relay that began later needs the older WAL from an archive.
	archive := p.Dir()
	for pos := segment.Floor(tooEarly); pos < segment.Floor(end); pos = segment.Next(pos) {
		relay.Run("wal", "fetch", segment.FileName(1, pos), filepath.Join(archive, segment.FileName(1, pos)))
	}
	p.relay = p.Relay(primary, "--name", "later")
	relay = p.relay
	contains(t, relay.Refused(p.args("refused", "--from", from)...), "the WAL is broken", "--wal-dir")
	whole := []string{"--from", from, "--to", end.String(), "--wal-dir", archive}
	equal(t, "transactions", p.salvage(whole...).Transactions > 0, true)

	for _, interrupt := range []func(*harness.Process){
		func(command *harness.Process) { command.Signal(syscall.SIGINT) },
		func(*harness.Process) { relay.Crash() },
	} {
		// The scratch server of this salvage cannot make progress.
		stuck := p.Dir()
		script := fmt.Sprintf("#!/bin/sh\ncase $1 in -D) exec sleep infinity; esac\nexec %s/postgres \"$@\"\n", p.BinDir())
		p.Must(os.WriteFile(filepath.Join(stuck, "postgres"), []byte(script), 0o755))
		args := p.args("interrupted", whole...)
		args[slices.Index(args, "--bin-dir")+1] = stuck
		command := relay.Begin(args...)
		p.Until("a scratch server", func() bool { return len(relay.Children()) > 0 && p.leftovers() > 0 })
		contains(t, relay.Refused(p.args("second", whole...)...), "another salvage")
		interrupt(command)
		equal(t, "exit status", command.Wait(), 1)
		p.Until("nothing is left", func() bool { return len(relay.Children())+p.leftovers() == 0 })
	}
	equal(t, "slots", len(relay.Status().Slots), 1)
	equal(t, "the backup is as it was", digest() == before, true)

	primary.Configure("wal_level = replica")
	primary.Stop()
	primary.Start()
	from = p.mark().String()
	relay.AwaitDurable(primary.Insert(1))
	contains(t, relay.Refused(p.args("refused", "--from", from, "--wal-dir", archive)...), "wal_level was not logical")
}
