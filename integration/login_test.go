package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// loginResult tries to log in, and returns "ok" or the SQLSTATE of the refusal.
func loginResult(w *harness.World, e harness.Endpoint, options ...string) string {
	c, err := w.TryConnect(e, options...)
	if err != nil {
		return refusal(err)
	}
	c.Close()
	return "ok"
}

func TestOnlyTheUpstreamRoleLogsIn(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec(fmt.Sprintf("CREATE ROLE other LOGIN REPLICATION PASSWORD '%s'", harness.Password))
	relay := w.Relay(primary)
	primary.Stop()
	relay.Kill()
	relay.Start() // No client has logged in yet.

	equal(t, "the upstream role", loginResult(w, relay), "ok")
	equal(t, "a wrong password", loginResult(w, relay, "password=wrong"), "28P01")
	equal(t, "another role", loginResult(w, relay, "user=other"), "28P01")
	equal(t, "SQL", loginResult(w, relay, "replication=false"), "08006")
	equal(t, "a database that it has not used", loginResult(w, relay, "replication=database"), "57P03")
}

func TestRightsLostUpstreamAreLostInTheRelay(t *testing.T) {
	for change, codes := range map[string]string{"NOLOGIN": "28000", "NOREPLICATION": "42501", "PASSWORD 'new'": "28P01"} {
		t.Run(change, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			relay := w.Relay(primary)
			relay.Stop()
			primary.Exec("ALTER ROLE replicator " + change)
			relay.Start()

			equal(t, "with the upstream up", loginResult(w, relay), codes)
			primary.Stop()
			relay.Kill()
			relay.Start()
			equal(t, "with the upstream down", loginResult(w, relay), "57P03")
		})
	}
}

func TestTrustLendsNoCredentialsToOtherRoles(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec(fmt.Sprintf("CREATE ROLE guarded LOGIN REPLICATION PASSWORD '%s'; CREATE ROLE open LOGIN REPLICATION; "+
		"CREATE ROLE plain LOGIN",
		harness.Password))
	primary.WriteFile("pg_hba.conf", []byte(`
host all postgres 127.0.0.1/32 trust
host replication open,plain 127.0.0.1/32 trust
host replication all 127.0.0.1/32 scram-sha-256`))
	primary.Stop()
	primary.Start()
	relay := w.NewRelay(primary, "--auth", "trust")
	relay.Env = []string{"PGPASSWORD=" + harness.Password}
	relay.Start()

	for role, want := range map[string]string{harness.Role: "ok", "open": "ok", "guarded": "28P01", "plain": "42501"} {
		equal(t, role, loginResult(w, relay, "password=''", "user="+role), want)
	}

	passwordless := w.NewRelay(primary, "--name", "passwordless")
	passwordless.Conninfo = fmt.Sprintf("host=127.0.0.1 port=%d user=open passfile=/none", primary.Port())
	passwordless.Launch()
	equal(t, "exit status", passwordless.Wait(), 2)
	contains(t, passwordless.Log(), "no password is known", "The password file cannot be read: open /none", "--auth trust")
}

func TestWaysToNameTheUpstream(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	const odd = `o'dd pass\wörd:@/`
	primary.Exec("CREATE ROLE odd LOGIN REPLICATION PASSWORD $$" + odd + "$$")
	port := primary.Port()
	passfile := w.File("passfile", fmt.Sprintf("127.0.0.1:%d:replication:%s:%s\n", port, harness.Role, harness.Password))
	bare := fmt.Sprintf("host=127.0.0.1 port=%d user=%s", port, harness.Role)
	const oddLogin = `user=odd password='o\'dd pass\\wörd:@/'`

	for name, c := range map[string]struct {
		conninfo, login string
		env             []string
	}{
		"uri": {
			conninfo: fmt.Sprintf("postgresql://%s:%s@127.0.0.1:%d/postgres", harness.Role, harness.Password, port),
		},
		"variables": {
			conninfo: "host=127.0.0.1",
			env:      []string{fmt.Sprint("PGPORT=", port), "PGUSER=" + harness.Role, "PGPASSWORD=" + harness.Password},
		},
		"passfile":     {conninfo: bare + " passfile=" + passfile},
		"pgpassfile":   {conninfo: bare, env: []string{"PGPASSFILE=" + passfile}},
		"environment":  {env: []string{"WALRELAY_UPSTREAM=" + harness.Conninfo(primary)}},
		"odd_password": {conninfo: bare + " " + oddLogin, login: oddLogin},
		"second_host": {
			conninfo: harness.Conninfo(primary) + fmt.Sprintf(" host=127.0.0.1,127.0.0.1 port=%d,%d", w.Vacant().Port(), port),
		},
		// What pg_basebackup -R writes has keywords that only libpq knows.
		"recovery_conf": {conninfo: w.Standby(primary, "").Exec("SHOW primary_conninfo")},
	} {
		relay := w.NewRelay(primary, "--name", name)
		relay.Conninfo, relay.Env = c.conninfo, c.env
		relay.Start()
		relay.AwaitState("streaming")
		equal(t, name, loginResult(w, relay, c.login), "ok")
		relay.Stop()
	}
}

func TestFullUpstreamIsNoOutage(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("max_wal_senders = 3")
	relay := w.Relay(primary, oftenRechecked...)
	awaitSyncState(primary, "walrelay_settings", "async")
	var hog *harness.Client
	w.Until("the last walsender", func() bool { hog, _ = w.TryConnect(primary); return hog != nil })

	w.Until("the end of the verdict", func() bool { return loginResult(w, relay) == "57P03" })
	awaitWithdrawn(w, relay, 1)
	hog.Close()
	relay.AwaitLog("admits a role again")
	primary.Stop()
	equal(t, "in a later outage", loginResult(w, relay), "ok")
}

func TestAnotherKindOfLoginIsNoOutage(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.NewRelay(primary)
	relay.Conninfo += " require_auth=scram-sha-256"
	relay.Start()
	relay.AwaitState("streaming")
	relay.Stop()
	primary.SetRules("host replication all 127.0.0.1/32 password")
	relay.Start()

	equal(t, "with the upstream up", loginResult(w, relay), "57P03")
	primary.Stop()
	equal(t, "in an outage", loginResult(w, relay), "ok")
}
