package auth

import (
	"encoding/base64"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

const (
	someKey      = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="
	someVerifier = "SCRAM-SHA-256$8192:c2FsdA==$" + someKey + ":" + someKey
)

func TestUsersFile(t *testing.T) {
	content := "; a comment\r\n\r\n\"a\"\"b\"\t\"p \"\"w\" \"\"\r\n  \"v\" \"" + someVerifier + "\"\r\"none\" \"\""
	users, err := parseUsers("users", []byte(content))
	v := users["v"].verifier
	if err != nil || len(users) != 3 || users[`a"b`].password != `p "w` ||
		v == nil || v.Iters != 8192 || v.Salt != "salt" {
		t.Errorf("got %+v, %v", users, err)
	}
	for line, cause := range map[string]string{
		`ann hunter2`:       "double quotes",
		`"ann" "hunter2`:    "double quotes",
		`"ann" "hunter2"x"`: "double quotes",
		`"first" "hunter2"`: "twice",
		`"ann" "md5` + strings.Repeat("a", 32) + `"`:  "MD5",
		`"ann" "SCRAM-SHA-256$4096:hunter2"`:          "malformed",
		`"ann" "` + someVerifier[:100] + `"`:          "malformed",
		`"` + strings.Repeat("a", 64) + `" "hunter2"`: "63 bytes",
	} {
		_, err := parseUsers("users", []byte("\"first\" \"pw\"\n"+line))
		if err == nil || !strings.HasPrefix(err.Error(), "users:2: ") || !strings.Contains(err.Error(), cause) ||
			strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

// FuzzParseUsers checks that each line gives one role or an error that names it, and that the roles read the same
// when written out again.
func FuzzParseUsers(f *testing.F) {
	for _, seed := range []string{
		`"a""b" "` + someVerifier + `"`,
		"; a comment\r\n# another\n\n  \"ann\"\t\"p \"\"w\" ignored\r\"none\" \"\"\n",
		"\"zo\u00eb\" \" spaces \"\n\"bob\" \"md5\"",
		"\"ann\" \"x\"\n\"ann\" \"y\"",
		`"ann" "md5` + strings.Repeat("0", 32) + `"`,
		`"ann" " ` + someVerifier + `"`,
		`"ann" "` + strings.Replace(someVerifier, "8192", "0", 1) + `"`,
		`"` + strings.Repeat("a", maxRoleLen) + "\" \"\xff\"",
	} {
		f.Add(seed)
	}
	placed := regexp.MustCompile(`^users:[1-9]\d*: `)
	quote := func(text string) string { return `"` + strings.ReplaceAll(text, `"`, `""`) + `"` }
	encode := base64.StdEncoding.EncodeToString
	f.Fuzz(func(t *testing.T, content string) {
		users, err := parseUsers("users", []byte(content))
		if err != nil {
			if users != nil || !placed.MatchString(err.Error()) {
				t.Fatalf("got %v, %v", users, err)
			}
			return
		}
		lines := slices.DeleteFunc(textfile.Lines([]byte(content)), func(line string) bool {
			line = strings.TrimSpace(line)
			return line == "" || line[0] == ';' || line[0] == '#'
		})
		if len(users) != len(lines) {
			t.Fatalf("%d lines became %d roles", len(lines), len(users))
		}
		var written strings.Builder
		for role, s := range users {
			// Whoever has read pg_authid could log in with a hash that was taken for a password.
			if role == "" || len(role) > maxRoleLen || strings.HasPrefix(s.password, mechanism) ||
				md5Hash.MatchString(s.password) {
				t.Fatalf("%q: %+v", role, s)
			}
			text := s.password
			if v := s.verifier; v != nil {
				text = fmt.Sprintf("%s$%d:%s$%s:%s",
					mechanism, v.Iters, encode([]byte(v.Salt)), encode(v.StoredKey), encode(v.ServerKey))
				if s.password != "" || v.Iters < 1 || len(v.StoredKey) != keyLen || len(v.ServerKey) != keyLen {
					t.Fatalf("%q: %+v", role, v)
				}
			}
			fmt.Fprintln(&written, quote(role), quote(text))
		}
		if again, err := parseUsers("users", []byte(written.String())); err != nil || !reflect.DeepEqual(again, users) {
			t.Fatalf("%s came back as %+v, %v", &written, again, err)
		}
	})
}
