package integration

import (
	"fmt"
	"os"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// knock sends a start-up packet, and returns the relay's first answer. The connection stays open.
func knock(w *harness.World, relay *harness.Relay) (*harness.Client, pgproto3.BackendMessage) {
	c := w.Dial(relay)
	packet, err := (&pgproto3.StartupMessage{
		ProtocolVersion: pgproto3.ProtocolVersion30,
		Parameters:      map[string]string{"user": harness.Role, "replication": "true"},
	}).Encode(nil)
	w.Must(err)
	_, _ = c.Conn.Write(packet) // The relay may have answered and hung up already.
	answer, err := pgproto3.NewFrontend(c.Conn, nil).Receive()
	w.Must(err)
	return c, answer
}

func TestClientsCannotTakeTheSpoolsDescriptors(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.NewRelay(publisher, "--auth-timeout", "5min")
	relay.OpenFiles = 1024
	relay.Start()
	live := ownFeed(w, publisher, relay, "live")

	var crowd []*harness.Client
	refused := 0
	for range 980 {
		c, answer := knock(w, relay)
		crowd = append(crowd, c)
		if refusal, is := answer.(*pgproto3.ErrorResponse); is {
			refused++
			equal(t, "the refusal", refusal.Code, "53300")
			contains(t, refusal.Detail, "limit of 1024 open files")
		}
	}
	if refused == 0 || refused > 780 {
		t.Fatalf("%d of 980 clients were refused", refused)
	}
	for range 100 { // These never send a byte.
		crowd = append(crowd, w.Dial(relay))
	}
	_, answer := knock(w, relay)
	contains(t, fmt.Sprintf("%+v", answer), "53300")

	relay.AwaitDurable(publisher.WriteNoise(20)) // The spool flushes, and so opens new files.
	equal(t, "the live stream", live.ReadTo(publisher.Insert(1)).Kinds(), "BRICBIC")
	contains(t, checked(t, w, relay.Dir), "warning open_files: the limit of 1024 open files", "LimitNOFILE")
	for _, c := range crowd {
		c.Close()
	}
	w.Eventually(func() error {
		_, err := w.TryConnect(relay)
		return err
	})
	lacks(t, relay.Log(), "too many open files", "XX000")
}

func TestAFeedThatWouldNotFitTheDescriptorsIsRefused(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.NewRelay(publisher, unshared)
	relay.OpenFiles = 340 // That is room for three feeds.
	relay.Start()
	openFiles := func() int {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", relay.PID()))
		w.Must(err)
		return len(entries)
	}
	idleFeeds(w, publisher, relay, "a")
	before := openFiles()
	idleFeeds(w, publisher, relay, "b", "c")
	relay.AwaitFed(publisher.Insert(1))
	w.Until("two feeds keep to their descriptors", func() bool { return openFiles()-before <= 2*16 })

	logicalSlot(publisher, "late")
	late := w.ConnectLogical(relay).StartChanges("late", 0)
	equal(t, "the tunnelled stream", late.ReadTo(publisher.Insert(1)).Kinds(), "BRIC")
	contains(t, relay.Log(), "limit of 340 open files leaves no room for another feed")
	late.Close()
	// Its takeover could otherwise get the room that is made below.
	contains(t, w.ConnectLogical(relay).Run("DROP_REPLICATION_SLOT late WAIT"), "complete DROP_REPLICATION_SLOT")
	rekeyed := w.ConnectLogical(relay)
	equal(t, "a change of key",
		rekeyed.Run("START_REPLICATION SLOT a LOGICAL 0/0 (proto_version '1', publication_names 'a,b')"),
		"ERROR 53400; ready")
	contains(t, rekeyed.Error.Message, "open files")

	relay.Run("slot", "drop", "c")
	ownFeed(w, publisher, relay, "d").Close()
	contains(t, relay.Refused("slot", "restore", "c"), "a new feed was needed")

	relay.Stop()
	relay.OpenFiles = 300
	relay.Launch()
	equal(t, "the exit status under a lower limit", relay.Wait(), 2)
	contains(t, relay.Log(), "too low for a spool with 3 feeds")
	lacks(t, relay.Log(), "too many open files")
}
