package integration

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// startsFrom says which position a consumer names when it starts a stream.
type startsFrom string

const (
	// A subscriber names the end of its last transaction, and Debezium the last position that it has confirmed.
	fromLastCommit    startsFrom = "its last commit"
	fromLastConfirmed startsFrom = "what it confirmed"
	fromTheSlot       startsFrom = "no position"
)

// survivor is a consumer of a relay that is lost again and again.
type survivor struct {
	slot        protocol.SlotName
	publication string
	names       startsFrom
	// created is where its slot began. committed and confirmed are how far it has come, and zero at first.
	created, committed, confirmed protocol.LSN
	paused                        bool
	// keptUp says that it has been within the margin, with no gate, since a ledger had that.
	keptUp bool
	// interrupted says that the relay has ended since its last stream.
	interrupted bool
}

// losses is a random history of a relay with neither a mirror nor an archive.
type losses struct {
	*harness.World
	t         *testing.T
	random    *rand.Rand
	publisher *harness.Server
	relay     *harness.Relay
	// open is a session that may be in a transaction.
	open      *harness.Session
	consumers []*survivor
	made      int
	// shortMargin says that consumers fall beyond the margin all the time.
	shortMargin bool
	tally       map[string]int
}

// TestRandomLossesOfTheRelay compares what consumers get across recoveries with a slot on the primary. Each gets that
// without a gap, or is held, and none that has kept up is held.
// WALRELAY_TEST_LOSSES says how many losses there are, and WALRELAY_TEST_SEED fixes the steps.
func TestRandomLossesOfTheRelay(t *testing.T) {
	count, err := strconv.Atoi(cmp.Or(os.Getenv("WALRELAY_TEST_LOSSES"), "3"))
	if err != nil {
		t.Fatal(err)
	}
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("WALRELAY_TEST_SEED"), "1"), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	w := newWorld(t)
	l := &losses{World: w, t: t, random: rand.New(rand.NewPCG(seed, 0)), tally: map[string]int{}}
	l.publisher = w.Publisher("max_replication_slots = 30", "max_wal_senders = 30")
	l.publisher.Exec(twoTables + "CREATE PUBLICATION pab FOR TABLE a, b")
	logicalSlot(l.publisher, "reference")
	l.open, l.relay = l.publisher.Session(), w.Relay(l.publisher)
	for _, names := range slices.Repeat([]startsFrom{fromLastCommit, fromLastConfirmed, fromTheSlot}, 2) {
		l.consumers = append(l.consumers, l.newConsumer(names))
	}
	for range count {
		for range 8 + l.random.IntN(16) {
			l.step()
		}
		l.lose()
	}
	l.commitOpen()
	for _, c := range l.consumers {
		l.steer(c, false)
		l.stream(c, true)
	}
	l.relay.Await("has no leftovers", func(s admin.Status) bool { return len(s.Upstream.Leftovers) == 0 })
	t.Logf("seed %d: %v", seed, l.tally)
	if l.tally["went on"] == 0 || l.tally["transactions"] == 0 {
		t.Error("nothing was compared after a recovery")
	}
}

func (l *losses) newConsumer(names startsFrom) *survivor {
	l.made++
	l.commitOpen() // A new slot would wait for it.
	c := &survivor{
		slot: protocol.SlotName(fmt.Sprint("c", l.made)), names: names,
		publication: []string{"pa", "pb", "pab"}[l.random.IntN(3)],
	}
	c.created = l.publisher.LSN("SELECT lsn FROM pg_create_logical_replication_slot('" + string(c.slot) + "', 'pgoutput')")
	l.stream(c, true)
	return c
}

func (l *losses) commitOpen() {
	_, err := l.open.Try("COMMIT")
	l.Must(err)
}

func (l *losses) step() {
	c := l.consumers[l.random.IntN(len(l.consumers))]
	insert := fmt.Sprintf("INSERT INTO %c VALUES (%d)", "aab"[l.random.IntN(3)], l.random.Int32())
	switch n := l.random.IntN(24); {
	case n < 6:
		l.publisher.Exec(insert)
	case n < 8:
		l.publisher.Insert(1) // No consumer gets that.
	case n < 9:
		_, err := l.open.Try("BEGIN; " + insert)
		l.Must(err)
	case n < 10:
		l.commitOpen()
	case n < 11:
		l.publisher.RemoveWAL()
	case n < 13:
		l.steer(c, !c.paused)
	case n < 14:
		l.t.Log("the relay crashes")
		l.relay.Crash()
		l.relay.AwaitState("streaming")
		for _, c := range l.consumers {
			c.keptUp, c.interrupted = false, true
		}
	case n < 16:
		for _, c := range l.consumers {
			l.stream(c, true)
		}
	default:
		l.stream(c, l.random.IntN(4) > 0)
	}
}

func (l *losses) steer(c *survivor, pause bool) {
	if c.paused == pause {
		return
	}
	l.t.Logf("%s: paused = %t", c.slot, pause)
	c.paused, c.keptUp = pause, false
	l.relay.Run("slot", map[bool]string{true: "pause", false: "resume"}[pause], string(c.slot))
}

// lose deletes the relay's directory and recovers, at times again in the middle of that.
func (l *losses) lose() {
	shortMargin := l.random.IntN(3) == 0
	l.relay.Flags = []string{"--upstream-margin", map[bool]string{true: "50ms", false: "1h"}[shortMargin]}
	for again := true; again; {
		l.relay.Lose()
		l.publisher.Exec(intoBothAtRandom)
		l.t.Logf("the relay is lost, and gets %v: %s", l.relay.Flags, l.relay.Recover())
		l.tally["losses"]++
		l.relay.Start()
		l.relay.AwaitState("streaming")
		again = l.random.IntN(4) == 0
		for _, c := range l.consumers {
			c.keptUp, c.interrupted = c.keptUp && !again && !l.shortMargin, true
		}
	}
	l.shortMargin = shortMargin
	for _, c := range l.consumers {
		info := l.relay.AwaitSlot(c.slot, "is listed", func(admin.Slot) bool { return true })
		if info.State != admin.Held {
			equal(l.t, string(c.slot)+" is paused", info.Gate != nil && info.Gate.State == "paused", c.paused)
		}
		if c.keptUp || l.random.IntN(2) == 0 {
			l.stream(c, true)
		}
	}
}

const intoBothAtRandom = "INSERT INTO a VALUES (random() * 2e9); INSERT INTO b VALUES (random() * 2e9)"

// stream has a consumer read up to the present, and confirm all or half of what it got.
func (l *losses) stream(c *survivor, confirmAll bool) {
	if c.paused {
		return
	}
	start := map[startsFrom]protocol.LSN{fromLastCommit: c.committed, fromLastConfirmed: c.confirmed}[c.names]
	// The commit has all that is open written out too.
	l.publisher.Exec("SELECT pg_logical_emit_message(true, 'not', 'published')")
	end, client := l.publisher.Flushed(), l.ConnectLogical(l.relay)
	answer := client.Run("START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names '%s')",
		c.slot, start, c.publication)
	if answer != "copy both" {
		client.Close()
		l.replace(c, client.Error.Message)
		return
	}
	got := commitsOf(client.ReadTo(end).Changes, end)
	l.compare(c, got, end)
	if c.interrupted {
		l.tally["went on"]++
	}
	if !confirmAll && len(got) > 1 {
		got = got[:len(got)/2]
		end = got[len(got)-1].end
	}
	if len(got) > 0 {
		c.committed = max(c.committed, got[len(got)-1].end)
	}
	c.confirmed = max(c.confirmed, end)
	client.Report(protocol.StandbyStatus{Write: end, Flush: end, Apply: end}, protocol.Horizon{})
	client.Close()
	info := l.relay.AwaitSlot(c.slot, "is inactive", func(s admin.Slot) bool { return owned(s) && !s.Active })
	// The slot does not follow at once if the stream began past it.
	c.interrupted = c.interrupted && info.FlushLSN < c.confirmed
	if !c.keptUp && confirmAll && !l.shortMargin && info.FlushLSN >= end {
		l.relay.AwaitFed(end)
		l.relay.Run("slot", "set", string(c.slot), "--delay", "default") // A command waits for the ledger.
		c.keptUp = true
	}
}

// replace gives a consumer whose stream was refused a new slot, if it was right to hold it.
func (l *losses) replace(c *survivor, refusal string) {
	l.t.Logf("%s, which names %s: %s", c.slot, c.names, refusal)
	if c.keptUp || !c.interrupted || !strings.Contains(refusal, "is held") {
		l.t.Fatalf("the stream was refused: %+v", *c)
	}
	l.tally["held"]++
	l.relay.AwaitSlot(c.slot, "is held", func(s admin.Slot) bool { return held(s) && !s.Active })
	l.relay.Run("slot", "drop", string(c.slot), "--purge")
	*c = *l.newConsumer(c.names)
}

// commit is a transaction's messages, without the tables' definitions.
type commit struct {
	end  protocol.LSN
	text string
}

// commitsOf returns the transactions with rows that end at or before a position.
func commitsOf(messages []protocol.XLogData, end protocol.LSN) (commits []commit) {
	var rows string
	for _, m := range messages {
		switch m.Data[0] {
		case 'I':
			rows += fmt.Sprintf("%s %x; ", m.Start, m.Data)
		case 'C':
			if rows != "" && m.Start <= end {
				commits = append(commits, commit{end: m.Start, text: fmt.Sprintf("%s%x", rows, m.Data)})
			}
			rows = ""
		}
	}
	return commits
}

// compare checks a stream against the primary's own slot. Only a consumer without a position may get anything again.
func (l *losses) compare(c *survivor, got []commit, end protocol.LSN) {
	direct := l.ConnectLogical(l.publisher)
	direct.Start("SLOT reference LOGICAL %s (proto_version '1', publication_names '%s')", c.created, c.publication)
	all := commitsOf(direct.ReadTo(end).Changes, end)
	direct.Close()
	l.publisher.Await(harness.SlotQuery("reference", "active"), "f")
	lacked := len(slices.DeleteFunc(slices.Clone(all), func(tx commit) bool { return tx.end <= c.committed }))
	mayRepeat := c.names == fromTheSlot && c.interrupted
	if len(got) < lacked || len(got) > lacked && !mayRepeat || !slices.Equal(got, all[max(len(all)-len(got), 0):]) {
		l.t.Fatalf("%+v lacked the last %d of\n%v\nand got\n%v", *c, lacked, all, got)
	}
	l.tally["transactions"] += len(got)
	l.tally["repeated"] += len(got) - lacked
}
