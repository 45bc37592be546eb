package integration

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	mayPrepare = "max_prepared_transactions = 20"
	twoPhaseOn = ", two_phase 'on'"
	oneRow     = "INSERT INTO t (v) VALUES ('prepared')"
)

func preparingPublisher(w *harness.World) *harness.Server {
	publisher := w.Publisher(mayPrepare, smallWorkMem, "max_replication_slots = 40", "max_wal_senders = 40")
	publisher.Exec("CREATE TABLE unpublished (i int); SELECT pg_replication_origin_create('elsewhere')")
	return publisher
}

func prepare(publisher *harness.Server, gid, sql string) {
	publisher.Exec(fmt.Sprintf("BEGIN; %s; PREPARE TRANSACTION '%s'", sql, gid))
}

// slotPair are a slot that is read from a relay, and one that is treated alike on the primary.
type slotPair struct {
	t         *testing.T
	w         *harness.World
	publisher *harness.Server
	relay     *harness.Relay
	name      string
	// publications is p if it is empty.
	publications string
	// releasing says that the relay may end a stream as soon as that has confirmed.
	releasing bool
}

func newSlotPair(
	t *testing.T, w *harness.World, publisher *harness.Server, relay *harness.Relay, name string,
) slotPair {
	logicalSlot(publisher, name)
	publisher.Exec(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', '%[1]s_direct')", name))
	return slotPair{t: t, w: w, publisher: publisher, relay: relay, name: name}
}

// withoutRolledBack takes the changes out of the PREPAREs that a stream goes on to roll back. PostgreSQL stops decoding
// those as soon as it notices the rollback.
func withoutRolledBack(changes []protocol.XLogData) []protocol.XLogData {
	rolledBack, within := map[protocol.XID]bool{}, false
	for _, m := range changes {
		if t, err := protocol.ParseTwoPhase(m.Data); err == nil && t.Kind == protocol.OutRollbackPrepared {
			rolledBack[t.XID] = true
		}
	}
	return slices.DeleteFunc(changes, func(m protocol.XLogData) bool {
		t, err := protocol.ParseTwoPhase(m.Data)
		if err == nil {
			within = t.Kind == protocol.OutBeginPrepare && rolledBack[t.XID]
		}
		return err != nil && within
	})
}

// read streams a slot up to a position, confirms that, and returns the messages other than definitions.
func (s slotPair) read(from harness.Endpoint, slot, options string, end protocol.LSN) (lines []string, kinds string) {
	c := s.w.ConnectLogical(from).Start("SLOT %s LOGICAL 0/0 (proto_version '3', publication_names '%s'%s)",
		slot, cmp.Or(s.publications, "p"), options).ReadTo(end)
	for _, m := range withoutRolledBack(c.Changes) {
		if kind := m.Data[0]; kind != 'R' && kind != 'Y' && kind != 'A' {
			if kind == 'B' || kind == 'b' { // A PREPARE begins at its first record, and a commit at its first row.
				m.Start = 0
			}
			lines, kinds = append(lines, fmt.Sprintf("%s %q", m.Start, m.Data)), kinds+string(kind)
		}
	}
	c.Report(protocol.StandbyStatus{Write: end, Flush: end, Apply: end}, protocol.Horizon{})
	if s.releasing && slot == s.name {
		return lines, kinds
	}
	c.Send(&pgproto3.CopyDone{})
	contains(s.t, c.Read(), "ready")
	c.Close()
	return lines, kinds
}

// expectSame reads both slots up to the present, and returns the kinds of the messages that both had.
func (s slotPair) expectSame(options string) string {
	s.t.Helper()
	return s.expectSameFrom(s.relay, options)
}

func (s slotPair) expectSameFrom(from harness.Endpoint, options string) string {
	s.t.Helper()
	end := s.publisher.Insert(1)
	want, wantKinds := s.read(s.publisher, s.name+"_direct", options, end)
	got, gotKinds := s.read(from, s.name, options, end)
	short := strings.NewReplacer(strings.Repeat("I", 100), "")
	if !slices.Equal(got, want) {
		s.t.Fatalf("slot %s differs from a direct one: got %s (%d), want %s (%d)",
			s.name, short.Replace(gotKinds), len(got), short.Replace(wantKinds), len(want))
	}
	return strings.TrimSuffix(short.Replace(gotKinds), "BIC")
}

// expectSameBeforeRelease is expectSame for a stream whose confirmation completes the slot's release.
func (s slotPair) expectSameBeforeRelease() string {
	s.t.Helper()
	s.releasing = true
	return s.expectSame("")
}

func (s slotPair) turnOff() {
	const alter = "ALTER_REPLICATION_SLOT %s (TWO_PHASE false)"
	contains(s.t, s.w.ConnectLogical(s.relay).Run(alter, s.name), "complete")
	contains(s.t, s.w.ConnectLogical(s.publisher).Run(alter, s.name+"_direct"), "complete")
}

func (s slotPair) await(what string, holds func(admin.Slot) bool) admin.Slot {
	s.t.Helper()
	return s.relay.AwaitSlot(protocol.SlotName(s.name), what, holds)
}

func TestPreparedTransactionsEqualADirectSlots(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	const wideMargin = "--upstream-margin=1h" // Beyond it, two-phase would count from later on than directly.
	relay := w.Relay(publisher, wideMargin)
	leaf := w.Relay(relay, "--name", "leaf", wideMargin)
	var all []slotPair
	for i, source := range []*harness.Relay{relay, relay, relay, leaf, leaf} {
		s := newSlotPair(t, w, publisher, source, fmt.Sprint("s", i))
		s.expectSame("")
		s.await("taken over", owned)
		all = append(all, s)
	}
	bodies := []string{
		oneRow, oneRow, manyRows, "INSERT INTO unpublished VALUES (1)", "SELECT",
		"SAVEPOINT s; " + manyRows + "; ROLLBACK TO s; " + oneRow,
	}
	random, seen := rand.New(rand.NewPCG(18, 2)), ""
	var open []string
	for step := range 120 {
		s := all[random.IntN(len(all))]
		switch n := random.IntN(20); {
		case n < 6 && len(open) < 8:
			open = append(open, fmt.Sprint("g", step))
			prepare(publisher, open[len(open)-1], bodies[random.IntN(len(bodies))])
		case n < 11 && len(open) > 0:
			i := random.IntN(len(open))
			publisher.Exec([]string{"ROLLBACK", "COMMIT", "COMMIT"}[random.IntN(3)] + " PREPARED '" + open[i] + "'")
			open = slices.Delete(open, i, i+1)
		case n == 11:
			relay.AwaitFed(publisher.Flushed()) // The feeds then have to compare their last item.
			relay.Crash()
			relay.AwaitState("streaming")
		case n == 12 && site.Version >= 18:
			s.turnOff()
		case n < 16 && s.name != "s0":
			seen += s.expectSame(twoPhaseOn)
		default:
			seen += s.expectSame("")
		}
	}
	for _, gid := range open {
		publisher.Exec("COMMIT PREPARED '" + gid + "'")
	}
	for _, s := range all {
		seen += s.expectSame("")
	}
	contains(t, seen, "bIPK", "bP", "r", "BIC")
	lacks(t, relay.Log()+leaf.Log(), "cannot use what the upstream sent", "differ from the feed's")
}

func TestATwoPhaseSlotIsTakenOverAndReleasedWithATransactionPrepared(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher)
	s := newSlotPair(t, w, publisher, relay, "s")
	prepare(publisher, "early", oneRow)
	equal(t, "before two-phase", s.expectSameFrom(publisher, ""), "")
	prepare(publisher, "sent", oneRow)
	equal(t, "directly", s.expectSameFrom(publisher, twoPhaseOn), "bIP")

	s.expectSame("")

	if site.Version < 18 { // It does not tell which of the two the consumer has had.
		equal(t, "why it stays", s.await("listed", inactive).OnUpstream.Reason, "prepared")
	} else {
		s.await("taken over", owned)
	}
	publisher.Exec("COMMIT PREPARED 'sent'")
	publisher.Exec("COMMIT PREPARED 'early'")
	equal(t, "the commits", s.expectSame(""), "KbIPK")
	w.Until("taken over", func() bool {
		s.expectSame("")
		return s.await("inactive", inactive).State != admin.Tunnelled && len(relay.Status().Feeds) > 0
	})
	equal(t, "two-phase", s.await("taken over", owned).TwoPhase, true)
	const peek = "SELECT string_agg(lsn || encode(data, 'hex'), ',') FROM " +
		"pg_logical_slot_peek_binary_changes('%s', NULL, NULL, 'proto_version', '1', 'publication_names', 'p')"
	prepare(publisher, "held", oneRow)
	equal(t, "in SQL", outcome(w.Login(relay), fmt.Sprintf(peek, "s")), publisher.Exec(fmt.Sprintf(peek, "s_direct")))
	passed := publisher.Flushed()
	relay.AwaitFed(passed) // A two-phase feed acknowledges only where one of its blocks ends.
	equal(t, "from the spool", s.expectSame(""), "bIP")
	publisher.Await(harness.SlotQuery("walrelay_f1", "confirmed_flush_lsn >= '"+passed.String()+"'"), "t")

	release := relay.Begin("slot", "release", "s")

	s.await("waiting", func(s admin.Slot) bool { return strings.Contains(s.Note, "waiting for the prepared transaction") })
	publisher.Exec("COMMIT PREPARED 'held'")
	prepare(publisher, "across", oneRow)
	equal(t, "while it waits", s.expectSameBeforeRelease(), "KbIP")
	equal(t, "the release's exit status", release.Wait(), 0)
	publisher.Exec("COMMIT PREPARED 'across'")
	prepare(publisher, "after", oneRow)
	equal(t, "directly again", s.expectSameFrom(publisher, ""), "KbIP")
}

func TestTwoPhaseIsTurnedOnAndOffBeyondTheMargin(t *testing.T) {
	needsVersion(t, 18)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher, "--upstream-margin", "0")
	s := newSlotPair(t, w, publisher, relay, "s")
	s.expectSame(twoPhaseOn)
	s.await("taken over", owned)
	passMargin := func() {
		end := publisher.Insert(1)
		publisher.Await(fmt.Sprintf("SELECT bool_and(confirmed_flush_lsn >= '%s') "+
			"FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%%'", end), "t")
	}
	prepare(publisher, "sent", oneRow)
	s.expectSame("")
	prepare(publisher, "large", manyRows+";"+oneRow)
	prepare(publisher, "empty", "INSERT INTO unpublished VALUES (1)")
	prepare(publisher, "undone", oneRow)
	prepare(publisher, "open", oneRow)
	publisher.Exec("SELECT pg_replication_origin_session_setup('elsewhere'); BEGIN; " + oneRow +
		"; PREPARE TRANSACTION 'foreign'")
	publisher.Insert(1)
	for _, sql := range []string{"COMMIT 'large'", "ROLLBACK 'undone'", "COMMIT 'empty'", "COMMIT 'sent'"} {
		publisher.Exec(strings.Replace(sql, " ", " PREPARED ", 1))
	}
	passMargin()

	s.turnOff()

	equal(t, "whole transactions", s.expectSame(""), "BICBICBICBIC")
	publisher.Exec("COMMIT PREPARED 'open'")
	equal(t, "one that was open", s.expectSame(""), "BIC")

	// The backlog stays as it was spooled, and what is open at its end comes late.
	prepare(publisher, "backlog", oneRow)
	publisher.Exec("COMMIT PREPARED 'backlog'")
	prepare(publisher, "late", oneRow)
	passMargin()
	_, kinds := s.read(relay, "s", twoPhaseOn, publisher.Flushed())
	equal(t, "the backlog", kinds, "BICBIC")
	publisher.Exec("COMMIT PREPARED 'late'")
	prepare(publisher, "new", oneRow)
	_, kinds = s.read(relay, "s", "", publisher.Flushed())
	equal(t, "after the backlog", kinds, "bIPKbIP")
}
