package upstream

import (
	"strings"
	"testing"
)

func TestRefusedConnectionStringsKeepTheirSecrets(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	for conninfo, cause := range map[string]string{
		"host=db password=hunter2 port=x":               "port",
		"host=db password='hunter2":                     "unterminated",
		"host=db password=my hunter2":                   "keyword/value",
		"host=db password=my hunter2=x":                 "connection option",
		"postgresql://u:hunter2%zz@db/":                 "URL",
		"postgresql://u:hunter2/x@db/":                  "",
		"host=db password=hunter2 sslmod=require":       "sslmod",
		"host=db password=hunter2 gssencmode=require":   "not supported",
		"host=db password=hunter2 sslcrl=revoked.pem":   "not supported",
		"host=db password=hunter2 hostaddr=name":        "numeric",
		"host=db sslrootcert= password=hunter2":         "no such file",
		"host=db sslcert=c sslkey= sslpassword=hunter2": "no such file",
		"host=db password=hunter2 sslmode=verify-ca":    "needs the authority's certificate",
		"host=db password=hunter2 sslrootcert=/none":    "open /none: no such file",
		"host=db\u00a0password=hunter2":                 "U+00A0",
		"user=r port=5432\u202fpassword=hunter2":        "U+202F",
		"host=db user=r\u3000password = hunter2":        "U+3000",
		"host=db user=r\u00a0\u00a0password=hunter2":    "U+00A0",
	} {
		_, err := NewDialer(conninfo, "walrelay")
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", conninfo, err)
		}
	}
}

func TestAPasswordFileThatCannotBeReadIsNamed(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("PGPASSWORD", "")
	for _, c := range []struct{ conninfo, variable, want string }{
		{conninfo: "host=db"},
		{conninfo: "host=db passfile=/none password=given"},
		{conninfo: "host=db user='passfile=/none'"},
		{
			conninfo: "host=db passfile='/no passfile'", variable: "/other",
			want: "open /no passfile: no such file or directory",
		},
		{conninfo: "host=db passfile= password=hunter2", want: `open a path with "=" in it: no such file`},
		{conninfo: "postgresql://db?passfile=/", want: "read /: is a directory"},
		{conninfo: "host=db", variable: "/other", want: "open /other: no such file or directory"},
	} {
		t.Setenv("PGPASSFILE", c.variable)
		d, err := NewDialer(c.conninfo, "walrelay")
		if err != nil {
			t.Fatal(err)
		}
		if got := d.WhyNoPassword(); !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestClientsInheritNoCredentials(t *testing.T) {
	relay, err := NewDialer("host=db user=relay password=secret options='-c role=admin'", "walrelay")
	if err != nil {
		t.Fatal(err)
	}
	client := relay.As("client", "").config()
	if client.User != "client" || client.Password != "" || len(client.RuntimeParams) != 0 ||
		client.SSLCertMode != "disable" {
		t.Errorf("got %+v", client)
	}
	if relay.Password() != "secret" || relay.config().RuntimeParams["options"] == "" {
		t.Error("the relay's own settings changed")
	}
}

func TestANoBreakSpaceMayBePartOfAValue(t *testing.T) {
	for conninfo, want := range map[string]string{
		"host=db password='a\u00a0b=c'":   "a\u00a0b=c",
		"password=a\u00a0b host=db":       "a\u00a0b",
		"postgres://r:a%C2%A0b=c@db/main": "a\u00a0b=c",
	} {
		source, err := parseConninfo(conninfo)
		if err != nil || source.Password != want {
			t.Errorf("%q: got %v, want the password %q", conninfo, err, want)
		}
	}
}
