//go:build ecosystem

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// jdbcProgram compiles Consume.java, which must have what the manual shows, and returns a way to run it.
func jdbcProgram(t *testing.T, w *harness.World) func(source harness.Endpoint, args ...string) string {
	source, err := os.ReadFile("testdata/ecosystem/Consume.java")
	w.Must(err)
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, text := range []string{"getReplicationAPI", "createReplicationSlot", "replicationStream"} {
		contains(t, words(string(source)), words(recipe(w, text)))
	}
	dir := w.Dir()
	file := filepath.Join(dir, "Consume.java")
	classPath := dir + ":" + w.Need("/usr/share/java/postgresql.jar", "libpostgresql-jdbc-java")
	w.Must(os.Rename(w.ToolFile("Consume.java", string(source)), file))
	w.Tool("javac", "default-jdk-headless").Run("-J-XX:-UsePerfData", "-classpath", classPath, file)
	java := w.Tool("java", "default-jdk-headless", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1",
		"-Duser.timezone=Asia/Tokyo", "-classpath", classPath, "Consume")
	java.Env = []string{"PGPASSWORD=" + harness.Password}
	return func(source harness.Endpoint, args ...string) string {
		return java.Run(append([]string{harness.Address(source)}, args...)...)
	}
}

func TestEcosystemJDBCLogical(t *testing.T) {
	w := newWorld(t)
	consume, publisher := jdbcProgram(t, w), w.Publisher()
	relay := w.Relay(publisher)
	consume(publisher, "direct", "create-logical")
	consume(relay, "relayed", "create-logical")
	publisher.Insert(3)
	publisher.Exec("UPDATE t SET v = 'changed' WHERE id = 1")
	publisher.Exec("DELETE FROM t WHERE id = 2")

	first := consume(relay, "relayed", "logical", "2")
	contains(t, first, "\nR ", "\nI ", "\nU ")
	equal(t, "the first two transactions", first, consume(publisher, "direct", "logical", "2"))
	relay.AwaitSlot("relayed", "is the relay's", func(s admin.Slot) bool { return owned(s) && inactive(s) })
	equal(t, "the feed's time zone", relay.AwaitFeeds(1)[0].Settings["timezone"], "Asia/Tokyo")

	// The client keeps no position, so the slot's position decides. That needs no primary.
	want := consume(publisher, "direct", "logical", "1")
	contains(t, want, "\nD ")
	relay.AwaitFed(publisher.Flushed())
	publisher.Stop()
	relay.Stop()
	relay.Start()
	equal(t, "the third transaction", consume(relay, "relayed", "logical", "1"), want)

	consume(relay, "relayed", "drop")
	equal(t, "slots", len(relay.Status().Slots), 0)
}

func TestEcosystemJDBCPhysical(t *testing.T) {
	w := newWorld(t)
	consume, primary := jdbcProgram(t, w), w.Primary("wal_keep_size = 1GB")
	relay := w.Relay(primary)
	consume(primary, "direct", "create-physical")
	consume(relay, "relayed", "create-physical")
	from, to := primary.Flushed(), primary.Insert(20000)

	got := consume(relay, "relayed", "physical", from.String(), to.String())
	contains(t, got, "WAL ")
	equal(t, "WAL", got, consume(primary, "direct", "physical", from.String(), to.String()))
	relay.AwaitSlot("relayed", "has moved", func(s admin.Slot) bool { return s.FlushLSN == to && inactive(s) })
	primary.Expect(slotNames, "direct,walrelay")

	consume(relay, "relayed", "drop")
	equal(t, "slots", len(relay.Status().Slots), 0)
}
