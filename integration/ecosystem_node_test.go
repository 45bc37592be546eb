//go:build ecosystem

package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// nodeProgram installs the packages that the lock file pins, from whichever registry npm is configured for. It
// returns a way to run consume.js.
func nodeProgram(t *testing.T, w *harness.World) func(source harness.Endpoint, args ...string) string {
	dir := w.Dir()
	w.Must(os.CopyFS(dir, os.DirFS("testdata/ecosystem/node")))
	install := exec.CommandContext(t.Context(), "npm", "ci",
		"--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline")
	install.Dir = dir
	if out, err := install.CombinedOutput(); err != nil {
		t.Fatalf("npm ci: %v: %s", err, out)
	}
	path, err := exec.LookPath("node")
	w.Must(err)
	node := w.Installed(path)
	node.Env = []string{"PGPASSWORD=" + harness.Password}
	return func(source harness.Endpoint, args ...string) string {
		first := []string{filepath.Join(dir, "consume.js"), "127.0.0.1", fmt.Sprint(source.Port())}
		return node.Run(append(first, args...)...)
	}
}

// The library acknowledges one byte past each message, so past a commit's end and inside the next record. A message
// of wal2json has a position before its commit, so there the last transaction comes again, directly too.
func TestEcosystemPgLogicalReplication(t *testing.T) {
	for plugin, afterRestart := range map[string]string{"pgoutput": "1", "wal2json": "2"} {
		t.Run(plugin, func(t *testing.T) {
			w := newWorld(t)
			consume, publisher := nodeProgram(t, w), w.Publisher()
			relay := w.Relay(publisher)
			publisher.Exec(fmt.Sprintf(
				"SELECT pg_create_logical_replication_slot(name, '%s') FROM unnest('{direct,relayed}'::text[]) name", plugin))
			asDirectly := func(transactions string) string {
				t.Helper()
				direct := consume(publisher, "direct", plugin, transactions)
				equal(t, "the messages and the slot's position", consume(relay, "relayed", plugin, transactions), direct)
				publisher.Await(harness.SlotQuery("direct", "active"), "f")
				relay.AwaitSlot("relayed", "is idle", inactive)
				return direct
			}
			publisher.Exec("INSERT INTO t VALUES (1, 'first'), (2, 'second')")
			publisher.Exec("UPDATE t SET v = 'changed' WHERE id = 1; SELECT pg_logical_emit_message(true, 'note', 'hello')")

			contains(t, asDirectly("2"), "first", "changed", `"note"`, "confirmed ")

			// A new process has no position, so the slot's position decides.
			relay.Stop()
			publisher.Exec("INSERT INTO t VALUES (3, 'third')")
			relay.Start()
			rest := asDirectly(afterRestart)
			contains(t, rest, "third")
			lacks(t, rest, "second")
		})
	}
}
