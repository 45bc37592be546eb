package lives

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// sharingLife is a sharing history that is being played, in a new database and with a new relay.
type sharingLife struct {
	t *testing.T
	w *harness.World
	// name is that of the database, the relay and a replication origin. It begins the name of every slot.
	name   string
	server harness.Endpoint
	relay  *harness.Relay
	// second is the session of a transaction that stays open.
	publisher, second *database
	// consumers has all that ever joined, by their numbers.
	consumers []*consumer
	// shared has, for each slot, the ranges that it was seen to have from a feed with several shares.
	shared map[protocol.SlotName][]span
	counts sharingCounts
}

func (l *sharingLife) createDatabase() {
	admin := &database{w: l.w, server: l.server, name: "postgres"}
	l.t.Cleanup(admin.close)
	create := "CREATE DATABASE " + l.name
	if l.w.Version >= 15 {
		create += " STRATEGY file_copy"
	}
	l.run(admin, create)
	l.run(admin, fmt.Sprintf("SELECT pg_replication_origin_create('%s')", l.name))
	l.t.Cleanup(func() {
		admin.await(fmt.Sprintf(`SELECT count(pg_drop_replication_slot(slot_name)) = 0 FROM pg_replication_slots
			WHERE slot_name ~ '^%s(_|$)'`, l.name))
		admin.exec("DROP DATABASE " + l.name + " (FORCE)")
		admin.exec(fmt.Sprintf("SELECT pg_replication_origin_drop('%s')", l.name))
	})
	l.publisher = &database{w: l.w, server: l.server, name: l.name}
	l.second = &database{w: l.w, server: l.server, name: l.name}
	l.t.Cleanup(l.publisher.close)
	l.t.Cleanup(l.second.close)
}

func (l *sharingLife) startRelay() {
	l.shared = map[protocol.SlotName][]span{}
	// No backlog gets beyond this margin, however slow the machine is.
	l.relay = l.w.Relay(l.server, "--name", l.name, "--auth", "trust", "--upstream-margin", "1h")
	l.t.Cleanup(func() {
		l.relay.Signal(syscall.SIGCONT)
		for _, c := range l.consumers {
			c.disconnect()
		}
	})
}

// run runs SQL once. It must succeed.
func (l *sharingLife) run(db *database, sql string) string {
	rows, err := db.try(sql)
	l.w.Must(err)
	return rows
}

func (l *sharingLife) lsn(query string) protocol.LSN {
	lsn, err := protocol.ParseLSN(l.run(l.publisher, query))
	l.w.Must(err)
	return lsn
}

func (l *sharingLife) flushed() protocol.LSN { return l.lsn("SELECT pg_current_wal_flush_lsn()") }

// join creates a slot and its twin on the publisher. The relay takes the former over.
func (l *sharingLife) join(r request) {
	name := fmt.Sprint(l.name, "_c", len(l.consumers))
	c := &consumer{slot: slotAddress{l.relay, l.name, name}, twin: slotAddress{l.server, l.name, name + "_twin"}}
	l.consumers = append(l.consumers, c)
	from := l.lsn(fmt.Sprintf("SELECT lsn FROM pg_create_logical_replication_slot('%s', 'pgoutput')", name))
	l.run(l.publisher, fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', '%s')", name, c.twin.name))
	c.stint = &stint{request: r, from: from, transcript: transcript{reached: from}}
	c.connect()
}

// ask has a consumer go on from where it is with another request. One whose stream has failed stays away.
func (l *sharingLife) ask(c *consumer, r request) {
	if last := l.endStint(c); last != nil && last.failure == nil {
		c.stint = &stint{request: r, from: last.reached, transcript: transcript{reached: last.reached}}
		c.connect()
	}
}

func (l *sharingLife) leave(c *consumer) {
	l.noteShares()
	l.endStint(c)
	l.w.Eventually(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
		defer cancel()
		conn, err := c.slot.connect(ctx, "")
		if err != nil {
			return err
		}
		return errors.Join(conn.Exec(ctx, "DROP_REPLICATION_SLOT "+c.slot.name+" WAIT").Close(), conn.Close(ctx))
	})
}

// endStint disconnects a consumer, and compares what it has got under its request with what its twin sends.
func (l *sharingLife) endStint(c *consumer) *stint {
	c.disconnect()
	s := c.stint
	if s == nil {
		return nil
	}
	c.stint = nil
	// A slow machine can make the relay tunnel a slot. Its blocks are then PostgreSQL's, which lack some of a whole
	// transaction's LSNs.
	tunnelled := fmt.Sprintf("a slot stays on the upstream\t{\"slot\": %q", c.slot.name)
	if s.streaming != "" && strings.Contains(l.relay.Log(), tunnelled) {
		l.counts.tunnelled++
		return s
	}
	direct := c.twin.readDirect(l.w, s.request, s.from, max(l.flushed(), s.reached))
	err := difference(direct, &s.transcript)
	if failure := direct.failure; err == nil && failure != nil && s.failure == nil && failure.change < s.passed {
		err = fmt.Errorf("only the direct stream failed, at %s: %w", failure.change, failure)
	}
	if err != nil {
		l.t.Fatalf("%s, from %s with %s: %v\nerrors: direct %v; relayed %v",
			c.slot.name, s.from, s.request, err, direct.failure, s.failure)
	}
	l.counts.add(s, l.shared[protocol.SlotName(c.slot.name)])
	return s
}

// lagging returns an error if a consumer that is connected has yet to reach a position.
func (l *sharingLife) lagging(end protocol.LSN) error {
	for _, c := range l.consumers {
		if p := c.status(); c.stop != nil && !p.failed && p.reached < end {
			return fmt.Errorf("%s is at %s, before %s; its last error: %s", c.slot.name, p.reached, end, p.lastError)
		}
	}
	return nil
}

func (l *sharingLife) catchUp() {
	end := l.flushed()
	l.w.Eventually(func() error { return l.lagging(end) })
	for _, c := range l.consumers {
		if c.stop != nil {
			c.stint.passed = end
		}
	}
	l.noteShares()
}

// linger waits for a condition that makes a history more telling, but that need not come about.
func (l *sharingLife) linger(limit time.Duration, holds func() bool) {
	began := time.Now()
	l.w.Until("the end of a limited wait", func() bool { return holds() || time.Since(began) > limit })
}

// overlap gives the consumers a moment to get the first part of a transaction before it ends.
func (l *sharingLife) overlap(open, beside, end string) {
	l.run(l.second, open)
	l.run(l.publisher, beside)
	flushed := l.flushed()
	l.linger(300*time.Millisecond, func() bool { return l.lagging(flushed) == nil })
	l.run(l.second, end)
}

// terminate ends the relay's streams of WAL or of changes, so that the one kind runs ahead of the other.
func (l *sharingLife) terminate(slotType string) {
	l.run(l.publisher, fmt.Sprintf(`SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
		WHERE slot_name ~ '^%s(_f|$)' AND slot_type = '%s'`, l.name, slotType))
}
