package integration

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// crashScene is a relay that is killed when it sends a certain command upstream.
type crashScene struct {
	t         *testing.T
	w         *harness.World
	publisher *harness.Server
	relay     *harness.Relay
	// got is what the consumer of the slot s has.
	got transcript
}

// until restarts the relay as needed, and repeats an attempt until it succeeds.
func (c *crashScene) until(what string, attempt func() bool) {
	c.t.Helper()
	c.w.Until(what, func() bool {
		if !c.relay.Running() {
			c.relay.Launch()
		}
		return attempt()
	})
}

// consume has a slot's consumer get and confirm all that the publisher has now.
func (c *crashScene) consume(slot, publication string, got *transcript) {
	c.t.Helper()
	end := c.publisher.Flushed()
	c.until(slot+" catches up", func() bool {
		client, err := c.w.TryConnect(c.relay, "replication=database dbname=postgres")
		if err != nil {
			return false
		}
		defer client.Close()
		const start = "START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names '%s')"
		if client.Run(start, slot, got.end, publication) != "copy both" {
			return false
		}
		done := client.TryReadTo(end)
		got.add(c.t, client.Changes)
		// After a kill the stream can start past its slot, which then follows only if the consumer stays for a while.
		c.w.Until(slot+" is confirmed, or its stream ends", func() bool {
			report := protocol.StandbyStatus{Flush: client.Reached(), ReplyRequested: true}
			_, _ = client.Conn.Write(report.Append(nil, time.Now()))
			status, _ := adminclient.New(c.relay.Dir).Status(c.t.Context())
			if !done || slices.ContainsFunc(status.Slots, func(s admin.Slot) bool {
				return string(s.Name) == slot && (s.FlushLSN >= end || s.State == admin.Tunnelled)
			}) {
				return true
			}
			client.Keepalives = nil
			done = client.TryReadTo(end)
			return !done
		})
		return done
	})
}

func TestSlotMovesSurviveAKillAtEachStep(t *testing.T) {
	const (
		copySlot, advance = "pg_copy_logical_replication_slot", "pg_replication_slot_advance"
		startFeed         = `START_REPLICATION SLOT "walrelay_f2"`
		dropOriginal      = `DROP_REPLICATION_SLOT "s"`
		dropFeed          = `DROP_REPLICATION_SLOT "walrelay_f`
	)
	// Each move starts with the slot s behind.
	moves := map[string]struct {
		ack   string
		steps []string
		// inRelay says that s is taken over before the move. Otherwise a newer slot is taken over.
		inRelay     bool
		publication string
	}{
		"takeover and merge":  {"spool", []string{copySlot, startFeed, dropOriginal, dropFeed}, false, "p"},
		"changed key":         {"downstream", []string{copySlot, startFeed, dropFeed}, true, "q"},
		"younger publication": {"spool", []string{"pg_logical_slot_peek_binary_changes", advance}, true, "younger"},
		"release":             {"downstream", []string{copySlot, advance, dropFeed}, true, "p"},
	}
	for name, move := range moves {
		for _, step := range move.steps {
			for _, sent := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s, %s, sent %t", name, step, sent), func(t *testing.T) {
					w := newWorld(t)
					publisher := w.Publisher()
					publisher.Exec("CREATE PUBLICATION q FOR TABLE t")
					link := w.Link(publisher)
					c := &crashScene{
						t: t, w: w, publisher: publisher, relay: w.Relay(link, "--upstream-ack", move.ack, "--spool-retain", "0"),
					}
					if move.inRelay {
						takenOver(w, publisher, c.relay, "s")
						publisher.Insert(2)
					} else {
						logicalSlot(publisher, "s")
						publisher.Insert(2)
						takenOver(w, publisher, c.relay, "newer")
					}
					publisher.Exec("CREATE PUBLICATION younger FOR TABLE t")
					victim := c.relay.Process
					link.Intercept(step, sent, func() { victim.Signal(syscall.SIGKILL) })

					want := "^walrelay_f[0-9]+$"
					if name == "release" {
						want = "^s$"
						c.release()
					}
					for range 2 {
						c.consume("s", move.publication, &c.got)
						publisher.Insert(1)
					}
					c.until("the upstream's slots match "+want, func() bool {
						return !victim.Running() && publisher.Exec(fmt.Sprintf("SELECT (%s) ~ '%s'", logicalSlots, want)) == "t"
					})
					c.consume("s", move.publication, &c.got)
					equal(t, "rows", strings.Count(strings.Join(c.got.lines, "\n"), ` "I`), 4)
				})
			}
		}
	}
}

// release hands the slot s back to the upstream. A copy of s holds the feed's upstream slot behind the
// consumer, so the release must advance the slot that it creates there.
func (c *crashScene) release() {
	outcome(c.w.Login(c.relay), "SELECT pg_copy_logical_replication_slot('s', 'anchor')")
	c.consume("s", "p", &c.got)
	operator := adminclient.New(c.relay.Dir)
	c.until("released", func() bool {
		slot, _ := operator.ReleaseSlot(c.t.Context(), "s")
		return slot.State == admin.Released
	})
	c.until("the copy is dropped", func() bool {
		_, err := operator.DropSlot(c.t.Context(), "anchor")
		return err == nil || protocol.CodeOf(err) == protocol.UndefinedObject
	})
}
