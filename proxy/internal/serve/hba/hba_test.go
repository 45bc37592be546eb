package hba

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

func load(t *testing.T, content string) (Rules, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "hba.conf")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path)
}

func TestWhatCannotBeHonouredIsRefused(t *testing.T) {
	for line, cause := range map[string]string{
		"hots all all all trust":                                "connection type",
		"host all all 10.0.0.1/32":                              "before its method",
		"host all all 10.0.0.1 trust":                           "10.0.0.1/32",
		"host all all 10.0.0.1 255.0.255.0 trust":               "invalid mask",
		"host all all 10.0.0.1/33 trust":                        "invalid address",
		"host all all 10.0.0.300 trust":                         "invalid address",
		"host all all 10.0.0.1/32,10.0.0.2/32 trust":            "one address",
		"host all +admins all reject":                           "groups",
		"host samerole all all reject":                          "groups",
		"host all /( all reject":                                "regexp",
		"host all all all ldap ldapbindpasswd=hunter2":          `no method "ldap"`,
		"host all all all trust ldapbindpasswd=hunter2":         "no option",
		"host all all all cert":                                 "hostssl",
		"host all all all peer":                                 "local",
		"host all all all trust clientcert=verify-ca":           "hostssl",
		"hostssl all all all cert clientcert=verify-ca":         "invalid clientcert",
		"hostssl all all all cert map=names":                    `no option "map"`,
		"host all \"ann all reject":                             "not closed",
		"host all \u201cann\u201d all reject":                   "U+201C",
		"host all ann\u00a0 all reject":                         "U+00A0",
		"include missing":                                       "no such file",
		"include_directory x":                                   "unknown directive",
		"host all \\\n all \\\n all scram # a continued record": `no method "scram"`,
	} {
		_, err := load(t, "local all all trust\r\n"+line)
		if err == nil || !strings.Contains(err.Error(), "hba.conf:2: ") || !strings.Contains(err.Error(), cause) ||
			strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", line, err)
		}
	}
	for content, cause := range map[string]string{
		"# nothing": "no rules", "include hba.conf": "itself", "local @hba.conf all trust": "itself",
	} {
		if _, err := load(t, content); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: %v", content, err)
		}
	}
}

func TestAddressesBeyondLoopback(t *testing.T) {
	rules, err := load(t, `host replication all 10.1.2.3/16 reject
		host replication all 10.0.0.0 255.0.0.0 scram-sha-256
		host replication "a""b" fe80::/64 trust`)
	if err != nil {
		t.Fatal(err)
	}
	for address, want := range map[string]Method{
		"10.1.255.1": Reject, "::ffff:10.1.0.1": Reject, "10.2.0.1": SCRAM, "11.0.0.1": "",
		"fe80::1%eth0": Trust, "fe81::1": "",
	} {
		rule, _, _ := rules.Match(t.Context(), Client{Address: netip.MustParseAddr(address), Role: `a"b`})
		if rule.Method != want {
			t.Errorf("%s: got %q, want %q", address, rule.Method, want)
		}
	}
}

// FuzzParse checks that no line is passed over, that words read the same when written out again, and that each
// rule can be honoured.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		"hostssl replication,\"a b\" /^x$ 10.0.0.0 255.0.0.0 cert clientname=DN # c\\\nlocal all all peer",
		"# a comment\r\n\r\nlocal sameuser all ident\rhost all \"all\",\"a\"\"b\" ::1/128 md5\n",
		"host all all 10.1.2.3/16 reject\nhostnossl all ann, bob samenet trust\n" +
			"hostnogssenc all all .example.com scram-sha-256",
		"hostssl all all \\\n fe80::1 ffff:ffff:: trust clientcert=verify-ca",
		"hostgssenc d\"b, #\"x \"\" all trust",
		"host all +admins all reject",
		"host all \"ann all reject",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		records, err := lex("file", []byte(content))
		if err != nil {
			return
		}
		lines := slices.DeleteFunc(textfile.Lines([]byte(content)), func(line string) bool {
			line = strings.TrimLeft(line, " \t,")
			return line == "" || line[0] == '#'
		})
		if !strings.Contains(content, `\`) && len(records) != len(lines) {
			t.Fatalf("%d lines became %d records", len(lines), len(records))
		}
		for _, r := range records {
			if again, err := lexLine(written(r)); err != nil || !reflect.DeepEqual(again, r.fields) {
				t.Fatalf("%+v came back as %+v, %v", r.fields, again, err)
			}
		}
		rules, err := parse(records)
		if err != nil {
			return
		}
		if len(rules) != len(records) {
			t.Fatalf("%d records became %d rules", len(records), len(rules))
		}
		for _, r := range rules {
			if !honourable(r) {
				t.Fatalf("got %+v", r)
			}
		}
	})
}

// written quotes all of a word, or all but the first character of one that may be a keyword.
func written(r record) (line string) {
	for _, f := range r.fields {
		var words []string
		for _, t := range f {
			_, bare := utf8.DecodeRuneInString(t.text)
			if t.quoted {
				bare = 0
			}
			words = append(words, t.text[:bare]+`"`+strings.ReplaceAll(t.text[bare:], `"`, `""`)+`"`)
		}
		line += strings.Join(words, ",") + " "
	}
	return line
}

// honourable reports whether a rule has all that matching it and logging in by it rely on.
func honourable(r Rule) bool {
	hasAddress := r.address.prefix.IsValid() || r.address.name.text != ""
	methods := map[Method]bool{
		Trust: true, Reject: true, SCRAM: true, Peer: r.kind == local, Cert: r.ClientCert == VerifyFull,
	}
	return methods[r.Method] && (r.ClientCert == "" || r.NeedsTLS()) && hasAddress == (r.kind != local) &&
		len(r.databases) > 0 && len(r.roles) > 0
}
