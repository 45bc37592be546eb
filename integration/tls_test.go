package integration

import (
	"crypto/tls"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// libpqLogin logs in with psql, and returns "ok" or psql's error. The options override those of Conninfo.
func libpqLogin(w *harness.World, e harness.Endpoint, options string) string {
	p := w.Spawn("psql", "--no-psqlrc", "--no-password",
		"--command", "IDENTIFY_SYSTEM", harness.Conninfo(e)+" replication=true "+options)
	if p.Wait() == 0 {
		return "ok"
	}
	return p.Log()
}

// verifier returns a role's line for a users file.
func verifier(s *harness.Server, role string) string {
	return s.Exec(fmt.Sprintf(`SELECT format('"%%s" "%%s"', rolname, rolpassword) FROM pg_authid WHERE rolname = '%s'`,
		role)) + "\n"
}

func overwrite(w *harness.World, path, content string) {
	w.Must(os.WriteFile(path, []byte(content), 0o600))
}

// secured is a relay's address with the options that a careful client uses.
type secured struct {
	harness.Endpoint
	options string
}

func (s secured) Options() string { return s.options }

func TestVerifiedAndBoundOnBothSides(t *testing.T) {
	w := newWorld(t)
	root, stranger := w.Authority(), w.Authority()
	primary := w.Primary(root.Issue("primary").ServerSettings(root)...)
	primary.Exec("CREATE ROLE keyed LOGIN REPLICATION PASSWORD 'own'")
	primary.SetRules("hostssl replication all 127.0.0.1/32 scram-sha-256")
	relay := w.NewRelay(primary,
		append(root.Issue("relay").RelayFlags(root), "--auth-users-file", w.File("users", verifier(primary, "keyed")))...)
	direct := ""
	if w.Version >= 17 {
		direct = " sslnegotiation=direct"
	}
	strict := root.Verified() + " channel_binding=require"

	relay.Conninfo = harness.Conninfo(primary) + stranger.Verified()
	relay.Start()
	relay.Await("a refused certificate", func(s admin.Status) bool {
		return s.Upstream.Problem != nil && strings.Contains(s.Upstream.Problem.Message, "certificate")
	})
	relay.Stop()
	relay.Conninfo = harness.Conninfo(primary) + strict + direct
	relay.Start()

	standby := w.Standby(secured{relay, strict + " user=keyed password=own"}, "s1")
	primary.Insert(50_000)
	standby.AwaitEqual(primary)
	contains(t, standby.Exec("SELECT conninfo FROM pg_stat_wal_receiver"), "sslmode=verify-full",
		"channel_binding=require", "user=keyed")
	const encrypted = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid) " +
		"WHERE application_name = 'walrelay'"
	primary.Expect(encrypted, "t")

	equal(t, "the relay's role", libpqLogin(w, relay, strict+direct), "ok")
	equal(t, "without binding", libpqLogin(w, relay, root.Verified()+" channel_binding=disable"), "ok")
	equal(t, "direct TLS", loginResult(w, relay, strict, "sslnegotiation=direct"), "ok")
	contains(t, libpqLogin(w, relay, strict+" password=wrong"), "password authentication failed")
	contains(t, libpqLogin(w, relay, strict+" user=keyed password=wrong"), "password authentication failed")
	contains(t, libpqLogin(w, relay, stranger.Verified()), "certificate verify failed")

	// Direct TLS is for those who ask for PostgreSQL, and nothing sent in the clear may pass for encrypted.
	other := w.Dial(relay)
	w.Must(tls.Client(other.Conn, &tls.Config{InsecureSkipVerify: true}).HandshakeContext(t.Context()))
	relay.AwaitLog("did not ask for the protocol")
	eager := w.Dial(relay)
	eager.Send(&pgproto3.SSLRequest{}, &pgproto3.Terminate{})
	equal(t, "data behind an SSL request", eager.Read(), "FATAL 08P01; closed")
}

func TestClientCertificates(t *testing.T) {
	w := newWorld(t)
	root := w.Authority()
	own, replica, revoked := root.Issue(harness.Role), root.Issue("replica"), root.Issue("replica")
	primary := w.Primary(root.Issue("primary").ServerSettings(root)...)
	primary.Exec("CREATE ROLE replica LOGIN REPLICATION PASSWORD 'own'")
	primary.SetRules(`hostssl replication replicator 127.0.0.1/32 cert
		hostssl all all 127.0.0.1/32 scram-sha-256
		hostssl replication replica 127.0.0.1/32 scram-sha-256`)
	rules := w.File("hba.conf", "hostssl replication all 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 cert")
	revocations := root.Revoke(revoked, time.Now().Add(time.Hour))
	relay := w.NewRelay(primary, append(root.Issue("relay").RelayFlags(root), "--tls-crl-file", revocations,
		"--auth-hba-file", rules, "--auth-users-file", w.File("users", `"replica" "own"`))...)
	relay.Conninfo += root.Verified() + own.Options()
	relay.Start()
	relay.AwaitState("streaming")

	asReplica := root.Verified() + " user=replica password=''"
	equal(t, "its own certificate", libpqLogin(w, relay, asReplica+replica.Options()), "ok")
	contains(t, libpqLogin(w, relay, asReplica), "requires a valid client certificate")
	contains(t, libpqLogin(w, relay, asReplica+own.Options()), "certificate authentication failed")
	contains(t, libpqLogin(w, relay, asReplica+" sslmode=disable"),
		"no entry in the relay's auth.hba_file", "no encryption")
	contains(t, libpqLogin(w, relay, asReplica+revoked.Options()), "SSL")
	relay.AwaitLog("is revoked")
	contains(t, libpqLogin(w, relay, asReplica+w.Authority().Issue("replica").Options()), "SSL")
	relay.AwaitLog("unknown authority")

	// A client in the relay's own role gets neither its certificate nor its password.
	asRelay := root.Verified() + own.Options() + " password=''"
	equal(t, "the upstream wants a certificate", loginResult(w, relay, asRelay), "28000")
	equal(t, "the upstream wants a password", loginResult(w, relay, asRelay, "replication=false dbname=postgres"), "28P01")

	overwrite(w, rules, "hostssl replication all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca")
	equal(t, "reloaded", relay.Reload(), true)
	equal(t, "any certificate and the password", loginResult(w, relay, asReplica, own.Options(), "password=own"), "ok")
	equal(t, "only the certificate", loginResult(w, relay, asReplica, own.Options()), "28P01")
	equal(t, "only the password", loginResult(w, relay, asReplica, "password=own"), "28000")

	for _, list := range []string{
		root.Revoke(revoked, time.Now().Add(-time.Minute)), w.Authority().Revoke(revoked, time.Now().Add(time.Hour)),
	} {
		w.Must(os.Rename(list, revocations))
		equal(t, "reloaded", relay.Reload(), true)
		contains(t, loginResult(w, relay, asReplica, replica.Options(), "password=own"), "bad certificate")
	}
	relay.AwaitLog("that is up to date")
	w.Must(os.Rename(root.Revoke(revoked, time.Now().Add(-time.Minute)), revocations))
	contains(t, relay.Try("check").Stdout, "in tls.crl_file ends on")
}
