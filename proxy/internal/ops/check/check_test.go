package check

import (
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// ending returns certificates that are valid for a year, and expire the given numbers of days from now.
func ending(days ...int) (chain []*x509.Certificate) {
	for _, n := range days {
		chain = append(chain, &x509.Certificate{NotBefore: now.AddDate(-1, 0, n), NotAfter: now.AddDate(0, 0, n)})
	}
	return chain
}

// scene is a running relay with one feed, in which the check finds nothing wrong.
type scene struct {
	*facts
	*server
}

func newScene(t *testing.T) scene {
	dialer, err := upstream.NewDialer("host=127.0.0.1 user=replicator", "walrelay")
	if err != nil {
		t.Fatal(err)
	}
	f := &facts{now: now, directory: directory{free: 100 << 30}, Subject: Subject{
		Config: &config.Config{Name: "walrelay", DataDir: "/data", Upstream: config.Upstream{Physical: true}}, Dialer: dialer,
		Status: &admin.Status{
			Name: "walrelay", Upstream: admin.Upstream{State: "streaming"}, Spool: admin.Spool{SystemID: 7},
			Feeds: []admin.Feed{{Name: "walrelay_f1", State: "streaming", Database: "shop"}},
		},
	}}
	f.servers = []server{{
		address: "db1:5432", role: "replicator", version: "18.1", logins: []login{{}, {database: "shop"}},
		transport: upstream.Transport{Verified: true, Chain: ending(100)},
		identity:  upstream.Identity{SystemID: 7, Flushed: 100 << 20},
		settings: map[setting]string{
			walLevel: "logical", maxSlots: "10", maxSenders: "10", keepSize: "1GB", idleTimeout: "0",
		},
		usage: &upstream.Usage{Slots: 2, Senders: 2, Replication: true, ClientAddress: "2001:db8::1"},
		slots: upstream.ServerSlots{
			"walrelay":    {Name: "walrelay", Position: 1, Active: true},
			"walrelay_f1": {Name: "walrelay_f1", Database: "shop", Position: 1, Active: true},
		},
	}}
	return scene{f, &f.servers[0]}
}

func (s scene) beforeFirstStart() {
	s.Status, s.directory.fresh, s.slots = nil, true, upstream.ServerSlots{}
}
func (s scene) add(slot feedback.ServerSlot) { s.slots[slot.Name] = slot }
func (s scene) refuse(i int, code protocol.SQLState) {
	s.logins[i].err = protocol.Errorf(code, "refused")
}
func (s scene) show(days ...int) {
	s.bundles = []bundle{{remedy: "Renew it.", certificates: ending(days...)}}
}
func (s scene) addNamesake(state admin.SlotState) {
	s.add(feedback.ServerSlot{Name: "s1", Position: 1})
	s.Status.Slots = []admin.Slot{{Name: "s1", State: state}}
}

var judgements = []struct {
	what   string
	change func(scene)
	// want has the level and topic of each finding that has not passed. text is a part of their messages and hints.
	want, text string
}{
	{"all is well", func(scene) {}, "", ""},
	{"all is well before the first start", scene.beforeFirstStart, "", ""},
	{"invalid settings", func(s scene) { s.Invalid = errors.New("no password") }, "failure settings", "no password"},
	{"a promoted mirror's name", func(s scene) {
		s.Config.Name, s.Status.Mirror = "second", &admin.Mirror{Role: "first", Generation: 1}
	}, "", ""},
	{"a limit above the volume", func(s scene) { s.Config.Spool.MaxSize = 101 << 30 },
		"warning data_directory", "spool.max_size"},
	{"a limit that is partly used", func(s scene) { s.Config.Spool.MaxSize, s.directory.used = 101<<30, 1<<30 }, "", ""},
	{"a directory in memory", func(s scene) { s.directory.volatile = true }, "warning data_directory", "reboot"},

	{"an upstream that is down", func(s scene) { s.down = errors.New("refused") }, "failure connection", "refused"},
	{"another host that is down", func(s scene) {
		s.servers = append(s.servers, server{down: errors.New("refused")})
	}, "warning connection", ""},
	{"another cluster", func(s scene) { s.identity.SystemID = 8 }, "failure connection", "pg_upgrade"},
	{"no physical line", func(s scene) { s.refuse(0, protocol.InvalidAuthorization) },
		"failure physical_login", "host replication replicator 2001:db8::1/128"},
	{"no logical line", func(s scene) { s.refuse(1, protocol.InvalidAuthorization) },
		"failure logical_login", "host shop replicator"},
	{"no logical line, and no feed", func(s scene) {
		s.beforeFirstStart()
		s.refuse(1, protocol.InvalidAuthorization)
	}, "warning logical_login", ""},
	{"no CONNECT", func(s scene) { s.role = "Re\"p"; s.refuse(1, protocol.InsufficientPrivilege) },
		"failure logical_login", `run: GRANT CONNECT ON DATABASE shop TO "Re""p";`},
	{"no SQL", func(s scene) { s.usage = nil }, "warning slots", "not checked"},
	{"a superuser", func(s scene) { s.usage.Superuser = true }, "warning role", "superuser"},
	{"no TLS", func(s scene) { s.transport = upstream.Transport{} }, "warning encryption", "not encrypted"},
	{"no TLS on loopback", func(s scene) { s.transport = upstream.Transport{Local: true} }, "", ""},
	{"no verification", func(s scene) { s.transport = upstream.Transport{Chain: ending(-1)} },
		"warning encryption, warning certificate", "expired on"},

	{"an old version", func(s scene) { s.version, s.settings = "13.9", nil }, "failure version", "13.9"},
	{"a new version", func(s scene) { s.version = "20beta1" }, "warning version", ""},
	{"replica on 19", func(s scene) { s.version, s.settings[walLevel] = "19.0", "replica" }, "", ""},
	{"replica, with a feed", func(s scene) { s.settings[walLevel] = "replica" }, "failure wal_level", ""},
	{"replica, without", func(s scene) { s.beforeFirstStart(); s.settings[walLevel] = "replica" },
		"warning wal_level", ""},
	{"replica, for a hub", func(s scene) {
		s.beforeFirstStart()
		s.settings[walLevel], s.Config.Upstream.Physical = "replica", false
	}, "failure wal_level", ""},
	{"minimal", func(s scene) { s.beforeFirstStart(); s.settings[walLevel] = "minimal" }, "failure wal_level", ""},
	{"no spare slot", func(s scene) { s.usage.Slots = 10 }, "warning free_slots", "at least 12"},
	{"no slot to begin with", func(s scene) { s.beforeFirstStart(); s.usage.Slots = 10 },
		"failure free_slots", "at least 13"},
	{"few spare senders", func(s scene) { s.usage.Senders = 8 }, "warning free_senders", "at least 11"},
	{"no feed sender", func(s scene) {
		s.usage.Senders = 10
		s.add(feedback.ServerSlot{Name: "walrelay_f1", Database: "shop"})
	}, "failure free_senders", ""},
	{"a quoted star", func(s scene) { s.settings[synchronousNames] = `ANY 2 (s1,"*")` }, "", ""},

	{"a slot that the status lists with its WAL", func(s scene) {
		s.addNamesake(admin.Tunnelled)
		s.Status.Slots[0].OnUpstream = &admin.OnUpstream{}
	}, "", ""},
	{"a release", func(s scene) { s.addNamesake(admin.Releasing) }, "", ""},
	{"another's slot that is idle", func(s scene) { s.add(feedback.ServerSlot{Name: "s1", Position: 1}) },
		"warning slots", "pg_drop_replication_slot('s1')"},
	{"slots of others that do no harm", func(s scene) {
		s.add(feedback.ServerSlot{Name: "unused"})
		s.add(feedback.ServerSlot{Name: "walrelay_f1x", Position: 1, Active: true})
		s.add(feedback.ServerSlot{Name: "synced", Position: 1, Synced: true})
		s.add(feedback.ServerSlot{Name: "walrelay_g1"})
	}, "", ""},
	{"the slots that a mirror would inherit from a first relay that is down", func(s scene) {
		s.Status.Mirror = &admin.Mirror{Role: "mirror", Peer: "first"}
		s.Status.Feeds, s.slots = []admin.Feed{{Name: "first_f1"}}, upstream.ServerSlots{}
		s.add(feedback.ServerSlot{Name: "first", Position: 1})
		s.add(feedback.ServerSlot{Name: "first_f1", Database: "shop", Position: 1})
		s.addNamesake(admin.Mirrored)
	}, "", ""},
	{"a lost feed that a mirror would inherit", func(s scene) {
		s.Status.Mirror = &admin.Mirror{Role: "mirror", Peer: "first"}
		s.Status.Feeds, s.slots = []admin.Feed{{Name: "first_f1"}}, upstream.ServerSlots{}
		s.add(feedback.ServerSlot{Name: "first_f1", Database: "shop", Invalidated: true})
	}, "warning slots", "invalidated"},
	{"a lost slot of another's", func(s scene) { s.add(feedback.ServerSlot{Name: "s1", Invalidated: true}) },
		"warning slots", "invalidated"},
	{"a lost feed", func(s scene) { s.add(feedback.ServerSlot{Name: "walrelay_f1", Invalidated: true}) },
		"failure slots", "walrelay resync"},
	{"a retired feed's slot", func(s scene) { s.Status.Feeds[0].State = "retired" }, "warning slots", "does not know"},
	{"a hub's WAL slot", func(s scene) { s.Config.Upstream.Physical = false }, "warning slots", `"walrelay"`},
	{"a namesake", func(s scene) { s.Status = nil; delete(s.slots, "walrelay_f1") }, "warning slots", "do not start"},

	{"31 days left", func(s scene) { s.show(31) }, "", ""},
	{"29 days left, in the chain", func(s scene) { s.show(300, 29) }, "warning certificate", "2030-01-30"},
	{"an expired link", func(s scene) { s.show(300, -1) }, "failure certificate", "expired on"},
	{"one expired authority", func(s scene) { s.show(300, -1); s.bundles[0].alternatives = true },
		"warning certificate", ""},
	{"not valid yet", func(s scene) { s.show(400) }, "failure certificate", "clock"},
}

func TestJudge(t *testing.T) {
	for _, c := range judgements {
		s := newScene(t)
		c.change(s)
		inspection := problems.Inspection{Findings: s.judge()}
		report := problems.Report(inspection, problems.Judge(problems.Facts{Inspection: inspection}))
		var kinds, texts []string
		for _, f := range report.Findings {
			if f.Level != admin.Passed {
				kinds, texts = append(kinds, fmt.Sprintf("%s %s", f.Level, f.Topic)), append(texts, f.Message+"; "+f.Hint)
			}
			if (f.Hint == "") != (f.Level == admin.Passed) {
				t.Errorf("%s: just warnings and failures have hints: %+v", c.what, f)
			}
		}
		got, text := strings.Join(kinds, ", "), strings.Join(texts, "\n")
		if got != c.want || !strings.Contains(text, c.text) || report.OK == strings.Contains(c.want, "failure") {
			t.Errorf("%s: got %q and ok = %t, want %q with %q:\n%s", c.what, got, report.OK, c.want, c.text, text)
		}
	}
}

func TestDirectoryIsJudgedAsTheSpoolDoes(t *testing.T) {
	for _, name := range []string{"walrelay.toml", "relay.log", "lost+found", "LOCK", "PG_VERSION"} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
		before := inspectDirectory(dir)
		store, err := spool.Open(dir, spool.Options{Log: zap.NewNop()})
		if err == nil {
			err = store.Close()
		}
		after := inspectDirectory(dir)
		if !before.fresh || before.err != nil || (before.refusal == nil) != (err == nil) || after.fresh == (err == nil) {
			t.Errorf("with %s: %+v before and %+v after the spool's %v", name, before, after, err)
		}
		if d := inspectDirectory(filepath.Join(dir, name, "below")); d.err == nil {
			t.Errorf("a directory below the file %s: %+v", name, d)
		}
	}
}
