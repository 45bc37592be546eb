package upstream

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

// FuzzKeywordsAreReadAsPgconnReadsThem compares the value of "options", which is one that pgconn tells.
func FuzzKeywordsAreReadAsPgconnReadsThem(f *testing.F) {
	for _, seed := range []string{
		"", "options=a", "options = a options=b", `options='a \' b\\'user=u`, `options=a\ b\`, "options=''",
		"options= user=u", "user='options=a'", "user=u\voptions=a'b", "options=", "options=a=b\nuser=u",
		"postgres://db", "postgres://u:p?options=a@db/d?options=b+c%20d&user=u&", "postgresql://db/a@b?options= a ",
		"postgres://[::1]:1,b?%6fptions=a?b", "postgres://u?options=a@db", "postgres:///?options=a@b&options=",
	} {
		f.Add(seed)
	}
	f.Setenv("PGOPTIONS", "")
	allowed := pgconn.ParseConfigOptions{
		ConnStringAllowedKeys: []string{"options", "host", "port", "user", "password", "dbname"},
	}
	f.Fuzz(func(t *testing.T, conninfo string) {
		got := splitConninfo(conninfo)["options"]
		config, err := pgconn.ParseConfigWithOptions(conninfo, allowed)
		if err == nil && got != config.RuntimeParams["options"] {
			t.Errorf("%q: got %q, but pgconn has %q", conninfo, got, config.RuntimeParams["options"])
		}
	})
}

func TestTheClientCertificateIsTheOneThatAServerSees(t *testing.T) {
	home, port := isolate(t), certificateServer(t)
	expect := func(want, options string) {
		t.Helper()
		dialer := newDialer(t, "host=127.0.0.1 port=%d sslnegotiation=direct %s", port, options)
		chain, err := dialer.ClientCertificates(t.Context())
		must(t, err)
		conn, err := dialer.Dial(t.Context(), ForControl)
		must(t, err)
		defer conn.Close()
		if seen := conn.Parameters()["client"]; leafName(chain) != want || seen != want {
			t.Errorf("%q: got %q, and the server saw %q; want %q", options, leafName(chain), seen, want)
		}
	}
	named := func(name string) string { return writeCertificate(t, filepath.Join(home, name), name) }

	path := writeCertificate(t, filepath.Join(home, ".postgresql/postgresql.crt"), "default")
	expect("", "")
	must(t, os.Link(path, filepath.Join(home, ".postgresql/postgresql.key")))
	expect("default", "")

	path = named("variable")
	t.Setenv("PGSSLCERT", path)
	t.Setenv("PGSSLKEY", path)
	expect("variable", "")

	path = named("service")
	must(t, os.WriteFile(inHome(".pg_service.conf"), []byte("[s]\nsslcert="+path+"\nsslkey="+path+"\n"), 0o600))
	expect("service", "service=s")

	path = named("given")
	expect("given", "service=s sslcert="+path+" sslkey="+path)
	expect("", "service=s sslcert='' sslkey=''")
	expect("", "sslcertmode=disable")
}

func TestTheClientCertificateIsReadAsItIsNow(t *testing.T) {
	home := isolate(t)
	certificate, key := writeCertificate(t, filepath.Join(home, "crt"), "old"), filepath.Join(home, "key")
	content, err := os.ReadFile(certificate)
	must(t, err)
	must(t, os.WriteFile(key, content, 0o600))
	dialer := newDialer(t, "host=db sslcert=%s sslkey=%s", certificate, key)

	writeCertificate(t, certificate, "new")
	if _, err := dialer.ClientCertificates(t.Context()); err == nil {
		t.Error("a certificate passed that does not go with the key")
	}
	must(t, os.Remove(key))
	must(t, os.Link(certificate, key))
	if chain, err := dialer.ClientCertificates(t.Context()); err != nil || leafName(chain) != "new" {
		t.Errorf("got %q, %v", leafName(chain), err)
	}
	if chain, err := dialer.As("client", "").ClientCertificates(t.Context()); err != nil || chain != nil {
		t.Errorf("a client's dialer has %q, %v", leafName(chain), err)
	}
}

func TestTargetSessionAttrsPicksTheHost(t *testing.T) {
	isolate(t)
	ports := map[string]int{
		"primary":   trustingServer(t, map[string]string{"name": "primary"}),
		"standby":   trustingServer(t, map[string]string{"name": "standby", "in_hot_standby": "on"}),
		"read-only": trustingServer(t, map[string]string{"name": "read-only", "default_transaction_read_only": "on"}),
	}
	must(t, os.WriteFile(inHome(".pg_service.conf"), []byte("[s]\ntarget_session_attrs=read-write\n"), 0o600))
	for _, c := range []struct {
		options, variable, reaches string
		follows                    bool
	}{
		{reaches: "read-only", follows: true},
		{options: "target_session_attrs=primary", variable: "any", reaches: "read-only", follows: true},
		{options: "service=s", variable: "standby", reaches: "read-only", follows: true},
		{options: "service=s target_session_attrs=any", reaches: "standby"},
		{options: "target_session_attrs=read-only", reaches: "standby"},
		{variable: "any", reaches: "standby"},
		{variable: "standby", reaches: "standby"},
	} {
		t.Setenv("PGTARGETSESSIONATTRS", c.variable)
		dialer := newDialer(t, "host=127.0.0.1,127.0.0.1 port=%d,%d sslmode=disable %s",
			ports["standby"], ports["read-only"], c.options)
		conn, err := dialer.Dial(t.Context(), ForControl)
		must(t, err)
		if got := conn.Parameters()["name"]; got != c.reaches || dialer.Follows() != c.follows {
			t.Errorf("%+v: reached %s, follows %t", c, got, dialer.Follows())
		}
		conn.Close()
	}
	for kind, accepted := range map[sessionKind]string{
		primarySession: "primary read-only", standbySession: "standby",
		readWriteSession: "primary", readOnlySession: "standby read-only",
		"prefer-standby": "primary standby read-only",
	} {
		for name, port := range ports {
			dialer := newDialer(t, "host=127.0.0.1 port=%d sslmode=disable target_session_attrs=%s", port, kind)
			conn, err := dialer.Dial(t.Context(), ForControl)
			if err == nil {
				conn.Close()
			}
			if (err == nil) != strings.Contains(accepted, name) {
				t.Errorf("%s on the %s server: %v", kind, name, err)
			}
		}
	}
}
