package integration

import (
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// scramAttempt logs in with a wrong password. It returns all that the client sees but the nonce, the salt and
// the role's name, and separately the salt.
func scramAttempt(t *testing.T, w *harness.World, e harness.Endpoint, role string) (seen, salt string) {
	t.Helper()
	c := w.Dial(e)
	c.Send(&pgproto3.StartupMessage{
		ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": role, "replication": "true"},
	})
	seen = c.Read()
	c.Send(&pgproto3.SASLInitialResponse{AuthMechanism: "SCRAM-SHA-256", Data: []byte("n,,n=,r=abc")})
	message, err := c.Frontend.Receive()
	w.Must(err)
	challenge, is := message.(*pgproto3.AuthenticationSASLContinue)
	if !is {
		t.Fatalf("%s got %+v", role, message)
	}
	parts := regexp.MustCompile(`^(r=.*),s=(.*),(i=.*)$`).FindStringSubmatch(string(challenge.Data))
	c.Send(&pgproto3.SASLResponse{Data: []byte("c=biws," + parts[1] + ",p=AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=")})
	end := c.Read()
	c.Error.Message = regexp.MustCompile(`".*"`).ReplaceAllString(c.Error.Message, "ROLE")
	return fmt.Sprintf("%s; %d %d %s; %s %+v", seen, len(parts[1]), len(parts[2]), parts[3], end, c.Error), parts[2]
}

func TestRolesOfTheUsersFile(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_level = logical")
	primary.Exec("CREATE DATABASE private")
	primary.Exec(`REVOKE CONNECT ON DATABASE private FROM PUBLIC;
		CREATE ROLE keyed LOGIN REPLICATION PASSWORD 'pw';  CREATE ROLE "sp""elled" LOGIN REPLICATION PASSWORD 'p"w';
		CREATE ROLE plain LOGIN PASSWORD 'pw';              CREATE ROLE locked REPLICATION PASSWORD 'pw';
		CREATE ROLE stale LOGIN REPLICATION PASSWORD 'pw';  CREATE ROLE unlisted LOGIN REPLICATION PASSWORD 'pw'`)
	listed := verifier(primary, "plain") + verifier(primary, "locked") + verifier(primary, "stale") +
		`"sp""elled" "p""w"` + "\n"
	users := w.File("users", listed+verifier(primary, "keyed"))
	primary.Exec("ALTER ROLE stale PASSWORD 'new'")
	relay := w.Relay(primary, "--auth-users-file", users)

	const logical, ordinary = " replication=database dbname=postgres", " replication=false dbname=postgres"
	for options, want := range map[string]string{
		"user=keyed": "ok", "user=keyed" + logical: "ok", `user=sp"elled password=p"w`: "ok", "user=plain" + ordinary: "ok",
		"user=plain": "42501", "user=plain" + logical: "42501",
		"user=keyed" + logical + " dbname=private": "42501", "user=keyed" + ordinary + " dbname=private": "42501",
		"user=locked": "28000", "user=locked" + ordinary: "28000",
		"user=stale": "28P01", "user=stale" + ordinary: "28P01", "user=stale password=new": "28P01",
		"user=unlisted": "28P01", "user=keyed password=" + harness.Password: "28P01",
	} {
		equal(t, options, loginResult(w, relay, "password=pw", options), want)
	}
	relay.AwaitLog("copy it again")
	role, err := w.Login(relay, "user=plain password=pw").Try("SELECT session_user")
	w.Must(err)
	equal(t, "the upstream's session", role, "plain")

	known, knownSalt := scramAttempt(t, w, relay, "keyed")
	unknown, unknownSalt := scramAttempt(t, w, relay, "nobody")
	equal(t, "an unknown role and a wrong password", unknown, known)
	contains(t, known, "FATAL 28P01")

	// A verdict is for the password that the upstream saw.
	primary.Stop()
	relay.Kill()
	relay.Start()
	for role, want := range map[string]string{"keyed": knownSalt, "nobody": unknownSalt} {
		_, salt := scramAttempt(t, w, relay, role)
		equal(t, "the salt of "+role+" after a restart", salt, want)
	}
	equal(t, "in an outage", loginResult(w, relay, "user=keyed password=pw"), "ok")
	equal(t, "in an outage, without the right", loginResult(w, relay, "user=plain password=pw"), "57P03")
	overwrite(w, users, listed+`"keyed" "guess"`)
	equal(t, "reloaded", relay.Reload(), true)
	equal(t, "a password that the upstream never saw", loginResult(w, relay, "user=keyed password=guess"), "57P03")
	lacks(t, relay.Log(), "SCRAM-SHA-256$", "guess")
}

func TestHostRulesMeanWhatTheyMeanToPostgreSQL(t *testing.T) {
	w := newWorld(t)
	w.NeedCompleteBuild("GSSAPI")
	self, err := user.Current()
	w.Must(err)
	root, sockets := w.Authority(), w.Dir()
	reference := w.Primary(append(root.Issue("reference").ServerSettings(root),
		"unix_socket_directories = '"+sockets+"'")...)
	primary := w.Primary()
	roles := []string{"ann", "all", self.Username}
	users := ""
	for _, role := range roles {
		for _, s := range []*harness.Server{reference, primary} {
			s.Exec(fmt.Sprintf("CREATE ROLE %q LOGIN REPLICATION PASSWORD 'pw'", role))
		}
		users += fmt.Sprintf("%q \"pw\"\n", role)
	}
	for _, s := range []*harness.Server{reference, primary} {
		s.Exec("CREATE DATABASE ann")
		s.Exec("CREATE DATABASE replication")
	}
	rules := w.File("hba.conf", "local all all reject")
	relay := w.Relay(primary, append(root.Issue("relay").RelayFlags(root),
		"--auth-hba-file", rules, "--auth-users-file", w.File("users", users), "--unix-socket-directory", sockets)...)
	relay.Kill() // A killed relay leaves its socket behind.
	relay.Start()
	names := filepath.Join(sockets, "names")
	w.Must(os.WriteFile(names, []byte("nobody, ann # two\n"), 0o644))

	files := []string{
		"host all all 127.0.0.0/8 trust\nlocal replication all peer",
		`hostssl replication "all" 127.0.0.1 255.255.255.255 trust
		host "replication",sameuser ann samehost trust
		host replication all 10.0.0.0/8 trust
		hostgssenc all all all trust
		local postgres @` + names + ` md5`,
		`host replication ann ::1/128 reject  # Not this address.
		hostnossl replication, postgres \
			ann localhost reject
		hostnogssenc all,replication all 0.0.0.0/0 scram-sha-256`,
	}
	if w.Version >= 16 {
		included := filepath.Join(sockets, "more")
		w.Must(os.WriteFile(included, []byte("host /^(ann|rep) /^a.n$ samenet trust\n"), 0o644))
		files = append(files, "include_if_exists missing\ninclude "+included+"\nlocal replication /l trust")
	}
	outcomes := map[string]int{}
	for _, file := range files {
		reference.SetRules(file)
		overwrite(w, rules, file)
		equal(t, "reloaded", relay.Reload(), true)
		for _, way := range []string{"sslmode=disable", "sslmode=require", "host=" + sockets} {
			for _, kind := range []string{
				"dbname=postgres", "replication=database dbname=replication", "replication=false dbname=ann",
			} {
				for _, role := range roles {
					// Without a password, each method has an outcome of its own.
					options := way + " " + kind + " password='' user=" + role
					want := loginResult(w, reference, options)
					equal(t, options+" under\n"+file, loginResult(w, relay, options), want)
					outcomes[want]++
				}
			}
		}
	}
	if outcomes["ok"] < 10 || outcomes["28000"] < 10 || outcomes["28P01"] < 10 {
		t.Errorf("the rules test too little: %v", outcomes)
	}
}

func TestALoginHasItsTime(t *testing.T) {
	w := newWorld(t)
	root := w.Authority()
	relay := w.NewRelay(w.Vacant(), append(root.Issue("relay").RelayFlags(root), "--auth-timeout", "100ms")...)
	relay.Start()

	equal(t, "a silent client", w.Dial(relay).Read(), "FATAL 57014; closed")
	w.Dial(relay).Send(&pgproto3.SSLRequest{})
	relay.AwaitLog(`could not accept TLS`)
	info, err := os.Stat(filepath.Join(relay.Dir, "admin.sock"))
	w.Must(err)
	equal(t, "the admin socket's mode", info.Mode().Perm(), 0o600)
}
