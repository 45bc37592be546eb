package auth

import (
	"strings"
	"testing"
)

const (
	someKey      = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="
	someVerifier = "SCRAM-SHA-256$8192:c2FsdA==$" + someKey + ":" + someKey
)

func TestUsersFile(t *testing.T) {
	users, err := parseUsers("users", []byte("; a comment\r\n\r\n\"a\"\"b\"\t\"p \"\"w\" \"\"\r\n  \"v\" \""+someVerifier+"\"\r\"none\" \"\""))
	if v := users["v"].verifier; err != nil || len(users) != 3 || users[`a"b`].password != `p "w` || v == nil || v.Iters != 8192 || v.Salt != "salt" {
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
		if err == nil || !strings.HasPrefix(err.Error(), "users:2: ") || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func FuzzParseUsers(f *testing.F) {
	f.Add(`"a""b" "` + someVerifier + `"`)
	f.Fuzz(func(t *testing.T, content string) {
		users, _ := parseUsers("users", []byte(content))
		for role, s := range users {
			if role == "" || strings.HasPrefix(s.password, mechanism) || s.verifier != nil && len(s.verifier.StoredKey) != keyLen {
				t.Errorf("%q: %+v", role, s)
			}
		}
	})
}
