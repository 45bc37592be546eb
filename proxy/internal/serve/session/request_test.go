package session

import (
	"regexp"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// FuzzReadOptions checks that any value gets through, in each way to write a setting, once it is escaped.
func FuzzReadOptions(f *testing.F) {
	for _, seed := range []string{"", "ISO, MDY", `a\b`, "a=b -c timezone=UTC", "\n\t\\"} {
		f.Add(seed)
	}
	special := regexp.MustCompile(`[\s\\]`)
	f.Fuzz(func(t *testing.T, value string) {
		for _, prefix := range []string{"-c Search_Path=", "-csearch_path=", " --search-path="} {
			got := readOptions(prefix + special.ReplaceAllString(value, `\$0`) + " -c a=b")
			if len(got) != 2 || got["search_path"] != value || got["a"] != "b" {
				t.Errorf("%s: got %q", prefix, got)
			}
		}
	})
}

// FuzzReadRequest checks what the login and the tunnel rely on.
func FuzzReadRequest(f *testing.F) {
	f.Add("ann", "", "database", "-c application_name=\x1b[2J -c wal_sender_timeout=5s")
	f.Add("ann", "shop", "on", "--wal-sender-timeout=-1")
	f.Add("ann", "shop", "", `-c`)
	f.Add("", "shop", "maybe", "")
	plain := regexp.MustCompile(`^[ -~]{0,63}$`)
	f.Fuzz(func(t *testing.T, user, database, replication, options string) {
		r, err := readRequest(map[string]string{
			"user": user, "database": database, "replication": replication, "options": options,
		})
		if err != nil {
			if protocol.CodeOf(err) == "" || !protocol.Describe(err).Fatal {
				t.Fatalf("got %#v", err)
			}
			return
		}
		// Host rules and verdicts take the lack of a database for physical replication.
		if (r.target.Database == "") != (r.target.Mode == upstream.Physical) || r.role == "" ||
			max(len(r.role), len(r.target.Database)) > maxNameLen ||
			len(r.target.Settings) != 1 || !plain.MatchString(r.applicationName) || r.timeout != nil && *r.timeout < 0 {
			t.Fatalf("got %+v", r)
		}
	})
}
