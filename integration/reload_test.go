package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestReload(t *testing.T) {
	w := newWorld(t)
	h, before, after := hub{World: w, publisher: w.Publisher()}, w.Authority(), w.Authority()
	primary, file := h.publisher, w.File("walrelay.toml", "")
	passfile := w.File("passfile", "*:*:*:*:"+harness.Password)
	configure := func(shown *harness.Certificate, more string) {
		overwrite(w, file, fmt.Sprintf("tls.cert_file = %q\ntls.key_file = %q\n"+
			"upstream.conninfo = 'host=127.0.0.1 port=%d user=%s passfile=%s'\n%s",
			shown.File, shown.KeyFile, primary.Port(), harness.Role, passfile, more))
	}
	configure(before.Issue("relay"), "")
	relay := w.NewRelay(primary, "--config", file)
	h.relay, relay.Conninfo = relay, ""
	relay.Start()
	h.subscriber = w.Subscriber(relay, "s", quickFlush)
	relay.AwaitSlot("s", "taken over", owned)
	const worker = "SELECT pid FROM pg_stat_subscription"
	streaming, renewed := h.subscriber.Exec(worker), after.IssueUntil("relay", time.Now().AddDate(0, 2, 0))

	// A new certificate, password, limit and rule, and what takes a restart.
	primary.Exec("ALTER ROLE replicator PASSWORD 'rotated'")
	overwrite(w, passfile, "*:*:*:*:rotated")
	configure(renewed, "name = 'other'\nspool.max_size = '2GB'\nlog.level = 'debug'\n[[slot]]\nname = 's'\ndelay = '1h'")
	equal(t, "reloaded", relay.Reload(), true)
	status := relay.Await("the new limit", func(s admin.Status) bool { return s.Spool.MaxSizeBytes == 2<<30 })
	equal(t, "pending", strings.Join(status.Settings.PendingRestart, ","), "name")
	equal(t, "expiry", status.Settings.CertificateExpires.Unix(), renewed.NotAfter.Unix())
	equal(t, "the new password and certificate", loginResult(w, relay, after.Verified(), "password=rotated"), "ok")
	equal(t, "the old password", loginResult(w, relay), "28P01")
	contains(t, loginResult(w, relay, before.Verified(), "password=rotated"), "unknown authority")
	primary.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")
	relay.AwaitGate("s", "delayed", h.insert(1)[0])
	contains(t, relay.Run("audit"), "a reload changed its rule to a delay of 1h")

	// Nothing of a bad file takes effect.
	for bad, cause := range map[string]string{
		"spool.retain = 'soon'": "walrelay.toml:5: spool.retain",
		fmt.Sprintf("auth.hba_file = %q", w.File("hba.conf", "host all all all ldap")): "hba.conf:1: the relay has no method",
		fmt.Sprintf("auth.users_file = %q", w.Path("users")):                           "no such file",
	} {
		configure(before.Issue("relay"), "spool.max_size = '3GB'\n"+bad)
		equal(t, "reloaded", relay.Reload(), false)
		contains(t, relay.Run("status"), "reload_refused", cause, "2048 MB", "delayed")
		equal(t, "the certificate in force", loginResult(w, relay, after.Verified(), "password=rotated"), "ok")
	}

	configure(after.IssueUntil("relay", time.Now().Add(-time.Hour)), "")
	equal(t, "reloaded with an expired certificate", relay.Reload(), false)
	configure(renewed, fmt.Sprintf("auth.users_file = %q", w.File("users", `"other" "pw"`)))
	overwrite(w, passfile, "")
	equal(t, "reloaded without the password", relay.Reload(), false)
	overwrite(w, passfile, "*:*:*:*:rotated")
	equal(t, "reloaded", relay.Reload(), true)
	h.subscriber.Await(rowIDs, "1")
	h.subscriber.Expect(worker, streaming)
	lacks(t, relay.Run("status"), "reload_refused", "restart_pending")
	lacks(t, relay.Log(), "rotated")
}
