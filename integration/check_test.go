package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// checked runs check, and returns its warnings and failures, one to a line.
func checked(t *testing.T, w *harness.World, dir string, flags ...string) (text string) {
	t.Helper()
	result := w.Walrelay(append([]string{"check", "--json", "--data-dir", dir}, flags...)...)
	var report admin.Report
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil {
		t.Fatalf("check: %+v", result)
	}
	lacks(t, result.Stdout+result.Stderr, harness.Password, "PRIVATE KEY")
	for _, f := range report.Findings {
		if f.Level != admin.Passed {
			text += fmt.Sprintf("%s %s: %s; %s\n", f.Level, f.Topic, f.Message, f.Hint)
			equal(t, "a hint is missing: "+f.Message, f.Hint == "", false)
		}
	}
	if failed := strings.Contains("\n"+text, "\nfailure "); failed == report.OK || failed != (result.Status == 1) {
		t.Errorf("ok is %t and the exit status %d, with:\n%s", report.OK, result.Status, text)
	}
	return text
}

func TestCheck(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher("max_replication_slots = 5", "max_slot_wal_keep_size = 1GB")
	relay := w.NewRelay(primary)
	before := func(conninfo string, flags ...string) string {
		return checked(t, w, relay.Dir,
			append([]string{"--listen", harness.Address(relay), "--upstream", conninfo}, flags...)...)
	}
	// The temporary directory may be small, or in memory.
	aboutUpstream := func(text string) string {
		return strings.Join(slices.DeleteFunc(strings.SplitAfter(text, "\n"), func(line string) bool {
			return strings.HasPrefix(line, "warning data_directory")
		}), "")
	}

	// Before the first start.
	equal(t, "findings", aboutUpstream(before(relay.Conninfo)), "")
	primary.Expect(slotNames, "")
	_, err := os.Stat(relay.Dir)
	equal(t, "the data directory is still missing", os.IsNotExist(err), true)
	contains(t, relay.Try("check").Stderr, "no relay is running", "give the settings")
	contains(t, before(harness.Conninfo(w.Vacant()), "--listen", harness.Address(primary)),
		"failure connection", "failure listen")
	contains(t, before(relay.Conninfo+" x"), "failure settings")
	contains(t, before(relay.Conninfo+"x"), "failure physical_login", "Correct the password")
	contains(t, before(relay.Conninfo+" password='' passfile=/none", "--auth", "trust"), "failure physical_login",
		"The password file cannot be read")
	contains(t, before(harness.Hosts(w.Vacant(), primary)), "warning connection")
	contains(t, checked(t, w, filepath.Join(primary.Dir, "base"), "--upstream", relay.Conninfo), "failure data_directory")

	primary.Exec(fmt.Sprintf("CREATE ROLE plain LOGIN PASSWORD '%s' VALID UNTIL '%s'",
		harness.Password, time.Now().Add(72*time.Hour).Format(time.RFC3339)))
	contains(t, before(relay.Conninfo+" user=plain"), "failure physical_login",
		"ALTER ROLE plain REPLICATION;", "warning role")

	primary.Exec("SELECT pg_create_physical_replication_slot(n, true) FROM unnest('{walrelay_f7,a,b,c,idle}'::name[]) n")
	rules, err := os.ReadFile(filepath.Join(primary.Dir, "pg_hba.conf"))
	w.Must(err)
	primary.WriteFile("pg_hba.conf", []byte(strings.Replace(string(rules), "host replication", "#", 1)))
	root, soon := w.Authority(), time.Now().AddDate(0, 0, 5)
	server, client, own := root.IssueUntil("server", soon), root.IssueUntil("client", soon), root.IssueUntil("own", soon)
	primary.Configure(server.ServerSettings(root)...)
	if w.Version >= 18 {
		primary.Configure("idle_replication_slot_timeout = 1d")
	}
	primary.Configure("max_slot_wal_keep_size = -1", "synchronous_commit = local", "synchronous_standby_names = '*'")
	primary.Await("SHOW ssl", "on")
	secured := relay.Conninfo + root.Verified() + client.Options()
	text := before(secured, own.RelayFlags(root.IssueUntil("ca", time.Now().Add(-time.Hour)))...)
	contains(t, text, "failure physical_login", "host replication replicator 127.0.0.1/32 scram-sha-256",
		"failure free_slots", "Raise max_replication_slots to at least 8", `failure slots: slot "walrelay_f7"`,
		`warning slots: slot "idle" is inactive`,
		"warning max_slot_wal_keep_size", `failure certificate: certificate "CN=ca"`,
		`warning certificate: certificate "CN=own"`, `warning certificate: certificate "CN=client"`,
		`warning certificate: certificate "CN=server"`)
	equal(t, "the idle timeout is reported",
		strings.Contains(text, "warning idle_replication_slot_timeout"), w.Version >= 18)
	for _, mode := range []string{"verify-ca", "verify-full"} {
		contains(t, relay.Try("check", "--upstream", secured+" sslmode="+mode).Stdout, "the server's certificate verified")
	}
	lacks(t, relay.Try("check", "--upstream", relay.Conninfo).Stdout, "certificate verified")
	contains(t, before(relay.Conninfo+w.Authority().Verified()), "unknown authority", "sslrootcert")

	// A running relay, with only --data-dir.
	primary.WriteFile("pg_hba.conf", rules)
	primary.Configure("max_slot_wal_keep_size = 1GB", "synchronous_standby_names = ''", "ssl = off")
	primary.Await("SHOW ssl", "off")
	primary.Exec("SELECT pg_drop_replication_slot(n) FROM unnest('{walrelay_f7,a,b,c,idle}'::name[]) n")
	relay.Start()
	relay.AwaitState("streaming")
	primary.Exec("SELECT pg_create_physical_replication_slot('walrelay_f7', true)")
	w.ConnectLogical(relay).Run("CREATE_REPLICATION_SLOT sub LOGICAL pgoutput")
	w.ConnectLogical(relay).StartChanges("sub", 0)
	relay.AwaitSlot("sub", "taken over", owned)
	relay.AwaitFeeds(1)
	relay.Run("slot", "create", "twin")
	primary.Exec("SELECT pg_create_physical_replication_slot('twin', true)")
	text = checked(t, w, relay.Dir)
	contains(t, text, `slot "twin" exists on the upstream as well`,
		`slot "walrelay_f7" has one of the relay's names, and the relay does not know it`)
	lacks(t, text, "failure", `"walrelay"`, `"walrelay_f1"`)
	contains(t, relay.Run("check"), "the running relay's settings", harness.Address(primary)+":", "failures: 0")
	contains(t, before(relay.Conninfo, "--name", "other"), "failure settings: the data directory belongs to")
	primary.Exec("SELECT pg_create_physical_replication_slot('last')")
	lacks(t, checked(t, w, w.Path("cascade"), "--name", "cascade", "--listen", harness.Address(w.Vacant()),
		"--upstream", harness.Conninfo(relay)), "failure")
	mirror := w.Mirror(relay, "second")
	text = checked(t, w, mirror.Dir)
	contains(t, text, "does not name this one in mirror.wait_for")
	lacks(t, text, "failure")
	mirror.Stop()

	relay.Stop()
	primary.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	text = before(relay.Conninfo)
	contains(t, text, `warning slots: slot "walrelay" holds WAL while the relay is stopped`)
	lacks(t, text, "failure")
	primary.Kill()
	relay.Start()
	contains(t, checked(t, w, relay.Dir), "failure connection")
}
