package config

import (
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

func load(t *testing.T, content string, env, flags map[string]string) (*Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "relay.toml")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(Sources{File: path, Getenv: func(name string) string { return env[name] }, Flags: flags})
}

const sample = `data_dir = "/data"
[upstream]
ack_slots = ["a", "b"]
take_over = false
[spool]
max_size = "1.5 GB" # a comment
retain = "1d"
[feedback]
xmin_timeout = "30min"
`

func TestFileAsEditorsSaveIt(t *testing.T) {
	want, err := load(t, sample, nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	if want.Spool != (Spool{MaxSize: 3 << 29, Retain: 24 * time.Hour, WhenFull: "wait"}) ||
		want.Feedback.XminTimeout != 30*time.Minute ||
		len(want.Upstream.AckSlots) != 2 || want.Upstream.TakeOver {
		t.Fatalf("got %+v", want)
	}
	wide := []byte{0xFF, 0xFE}
	for _, unit := range utf16.Encode([]rune(sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, content := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"UTF-16":       string(wide),
		"dotted keys and inline tables": `data_dir = '/data'
			upstream = { ack_slots = "a, b", take_over = "off" }
			spool.max_size = "1536MB"
			spool.retain = "24h"
			feedback.xmin_timeout = "1800s"`,
	} {
		got, err := load(t, content, nil, nil)
		if err == nil {
			got.File = want.File
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestFlagsOverEnvironmentOverFile(t *testing.T) {
	c, err := load(t, "data_dir = 'spool'\nname = 'file'\nlisten = 'localhost:1'\nspool.retain = '1s'",
		map[string]string{"WALRELAY_NAME": "env", "WALRELAY_LISTEN": "localhost:2"}, map[string]string{"name": "flag"})
	if err != nil || c.Name != "flag" || c.Listen != "localhost:2" || c.Spool.Retain != time.Second ||
		!filepath.IsAbs(c.DataDir) {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestRefusalsNameTheLineAndARemedy(t *testing.T) {
	for content, want := range map[string][]string{
		"[spool]\nretian = '1h'":                              {":3:", `"spool.retian"`, "retain"},
		"retain = '1h'":                                       {":2:", "[spool]"},
		"[spool]\nlisten = 'localhost:1'":                     {":3:", "listen"},
		"[spol]":                                              {":2:", "did you mean [spool]"},
		"[[spool]]":                                           {":2:", "write [spool]"},
		"[spool]\nretain = 30":                                {":3:", "has no unit", `"30s"`},
		"[spool]\nmax_size = '100'":                           {":3:", "has no unit", `"100GB"`},
		"[spool]\nmax_size = 1GB":                             {":3:", "quotes"},
		"[spool]\nmax_size = '1,5GB'":                         {":3:", "invalid value"},
		"max_memory = '64MB'":                                 {":2:", "at least 128MB"},
		"[spool]\nmax_size = '1MB'":                           {":3:", "at least 64MB"},
		"[spool]\nmax_size = '99999999TB'":                    {":3:", "too large"},
		"[spool]\nretain = '1M'":                              {":3:", "min"},
		"[spool]\nretain = '-1h'":                             {":3:", "invalid value"},
		"[spool]\nretain = '1h'\nretain = '2h'":               {":4:", "keep only one"},
		"[spool]\n[log]\n[spool]":                             {":4:", "keep only one"},
		"[upstream]\nack = 'downstrem'":                       {":3:", `did you mean "downstream"`},
		"[upstream]\nack_slots = ['Big']":                     {":3:", "lower-case"},
		"[upstream]\nconninfo = 'password=secret":             {":3:"},
		"[upstream]\nconnifno = 'password=secret'":            {":3:", "conninfo"},
		"name = ['a']":                                        {":2:", "single value"},
		"name = 'My-Relay'":                                   {":2:", "lower-case"},
		"listen = '6543'":                                     {":2:", "127.0.0.1:6543"},
		"listen = ':6543'":                                    {"not a loopback address", "auth.hba_file"},
		"delay = '1h'":                                        {":2:", "[[slot]]"},
		"slot.delay = '1h'":                                   {":2:", "[[slot]]"},
		"[slot]\nname = 'a'":                                  {":2:", "write [[slot]]"},
		"[slot.a]":                                            {":2:", "write [[slot]]"},
		"[[slots]]":                                           {":2:", "did you mean [[slot]]"},
		"[[slot.hold]]":                                       {":2:", "[[slot]] and its name"},
		"[[slot]]\ndelay = '1h'":                              {":2:", "has no name"},
		"[[slot]]\nname = 'Reporting'":                        {":3:", "lower-case"},
		"[[slot]]\nname = 'my-slot'":                          {":3:", "lower-case"},
		"[[slot]]\nname = 'a%'":                               {":3:", "with *"},
		"[[slot]]\nname = 'a'\ndealy = '1h'":                  {":4:", `did you mean "delay"`},
		"[[slot]]\nname = 'a'\nmax_size = 60":                 {":4:", "has no unit"},
		"[[slot]]\nname = 'a'\nmax_size = '1kB'":              {":4:", "at least 1MB"},
		"[[slot]]\nname = 'a'\nparallel = 0":                  {":4:", "from 2 to 16"},
		"[[slot]]\nname = 'a'\nparallel = true":               {":4:", "from 2 to 16"},
		"[[slot]]\nname = 'a'\non_break = 'resync'":           {":2:", "needs subscriber"},
		"[[slot]]\nname = 'a'\non_break = 'resink'":           {":4:", `did you mean "resync"`},
		"[[slot]]\nname = 'a'\nwhen_full = 'evit'":            {":4:", `did you mean "evict"`},
		"[[slot]]\nname = 'a'\ndelay = 60":                    {":4:", "has no unit"},
		"[[slot]]\nname = 'a'\ndelay = '53w'":                 {":4:", "at most 365d"},
		"[[slot]]\nname = 'a'\nhold = 'delete'":               {":4:", "list of tables"},
		"[[slot]]\nname = 'a'\nhold = { op = 'delete' }":      {":4:", "list of tables"},
		"[[slot]]\nname = 'a'\nhold = [{}]":                   {":4:", "empty"},
		"[[slot]]\nname = 'a'\nhold = [\n{ op = 'delet' }]":   {":5:", `did you mean "delete"`},
		"[[slot]]\nname = 'a'\nhold = [{ minrows = 5 }]":      {":4:", `did you mean "min_rows"`},
		"[[slot]]\nname = 'a'\nhold = [{ min_rows = -5 }]":    {":4:", "whole number"},
		"[[slot]]\nname = 'a'\nhold = [{ table = 'order*' }]": {":4:", "invalid table name"},
		"[[slot]]\nname = '*'\n[[slot]]\nname = 'a_*'":        {":4:", "can never apply", ":2;"},
		"[standby]":                                           {":2:", "write [[standby]]"},
		"[[standbys]]":                                        {":2:", "did you mean [[standby]]"},
		"[[standby]]\nslots = ['*']":                          {":2:", "has no conninfo"},
		"[[standby]]\nconinfo = 'password=secret'":            {":3:", `did you mean "conninfo"`},
		"standby = [{ conninfo = 'a', slots = ['A'] }]":       {":2:", "lower-case"},
		"failover.wait_for = ['a', 'a']":                      {"twice"},
		"failover.wait_for = ['walrelay']":                    {"own slot"},
		"failover = { wait_for = 'a', wait_for_any = 2 }":     {"only 1"},
		"mirror.wait_for = 'walrelay'":                        {"this relay"},
		"#" + strings.Repeat("x", 1<<20):                      {"larger than 1024 kB"},
	} {
		_, err := load(t, "data_dir = '/data'\n"+content, nil, nil)
		for _, part := range want {
			if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "secret") {
				t.Errorf("%.50q: %q is missing from: %v", content, part, err)
			}
		}
	}
	_, err := load(t, sample, map[string]string{"WALRELAY_SPOOL_RETAIN": "5"}, nil)
	if err == nil || !strings.HasPrefix(err.Error(), "WALRELAY_SPOOL_RETAIN: ") {
		t.Errorf("a bad variable: %v", err)
	}
}

func TestTheFirstSlotRuleApplies(t *testing.T) {
	holds := []feedback.Match{
		{Op: protocol.OpDelete, MinRows: 10_000},
		{Table: protocol.QualifiedName{Schema: "a.b", Name: "c"}},
	}
	for _, content := range []string{
		`[[slot]]
		name = "reporting_live"
		[[slot]]
		name = "reporting_*"
		delay = "2w"
		hold = [{ op = "delete", min_rows = 10_000 }, { table = '"a.b".c' }]`,
		`slot = [{ name = "reporting_live", delay = 0 },
			{ name = "reporting_?*", delay = "14d", hold = [{ op = "DELETE", min_rows = "10000" }, { table = '"a.b"."c"' }] }]`,
		"[[slot]]\nname = 'reporting_live'\n[[slot]]\nname = 'reporting_*'\ndelay = '336h'\n" +
			"[[slot.hold]]\nop = 'delete'\nmin_rows = 10000\n[[slot.hold]]\ntable = '\"a.b\".c'\n[log]",
	} {
		c, err := load(t, "data_dir = '/data'\n"+content, nil, nil)
		if err != nil {
			t.Fatal(err)
		}
		policies := map[protocol.SlotName]feedback.Policy{
			"reporting_1": {Delay: 14 * 24 * time.Hour, Hold: holds}, "reporting_live": {}, "other": {},
		}
		for slot, want := range policies {
			if got := c.RuleFor(slot).Policy; !reflect.DeepEqual(got, want) {
				t.Errorf("%s: got %+v from\n%s", slot, got, content)
			}
		}
	}
}

func TestEverySettingIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	rows := regexp.MustCompile("(?m)^\\| `([a-z_.]+)` \\| `--([a-z-]+)` \\| ([^|]+) \\| (reload|restart) \\|").
		FindAllStringSubmatch(string(manual), -1)
	if len(rows) != len(settings) {
		t.Errorf("the manual has %d settings, and the code %d", len(rows), len(settings))
	}
	for _, s := range settings {
		if !slices.ContainsFunc(rows, func(row []string) bool {
			return row[1] == s.Key && row[2] == s.Flag && (row[4] == "reload") == s.reload &&
				(row[3] == "`"+s.Default+"`" || s.Default == "" && row[3][0] != '`')
		}) {
			t.Errorf("the manual lacks %s, or differs from --%s, the default %q and reload = %t",
				s.Key, s.Flag, s.Default, s.reload)
		}
	}
}

// FuzzFile checks that an error names the file, and that what is accepted is within the limits and needs no restart to
// be reloaded.
func FuzzFile(f *testing.F) {
	for _, seed := range []string{
		sample,
		"spool = { max_size = \"1GB\", when_full = \"evict\" }\nconsumer.max_connections = 1_000",
		"[[slot]]\nname = \"r_*\"\ndelay = \"1h\"\nhold = [{ op = \"delete\", min_rows = 10 }]\n" +
			"[[slot]]\nname = \"*\"\n[[slot.hold]]\ntable = \"a.b\"",
		"standby = [{ conninfo = \"host=db2\", slots = [\"a*\", \"b\"] }]\n[failover]\nwait_for = [\"s1\"]",
		"[[slot.hold]]\n[standby]\n[spol]\n",
	} {
		f.Add(seed)
	}
	path := filepath.Join(f.TempDir(), "relay.toml")
	f.Fuzz(func(t *testing.T, content string) {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		c := &Config{}
		if err := c.loadFile(path); err != nil {
			if !strings.Contains(err.Error(), path) {
				t.Fatalf("got %v", err)
			}
			return
		}
		badRule := func(r SlotRule) bool {
			return checkPattern(r.Name) != nil || slices.Contains(r.Hold, feedback.Match{})
		}
		badStandby := func(s Standby) bool { return s.Conninfo == "" }
		badSize := c.Spool.MaxSize != 0 && c.Spool.MaxSize < minSpoolSize
		if slices.ContainsFunc(c.Slots, badRule) || slices.ContainsFunc(c.Standbys, badStandby) || badSize {
			t.Fatalf("got %+v", c)
		}
		if again, pending, _ := c.Reloaded(c); len(pending) > 0 || !reflect.DeepEqual(again, c) {
			t.Fatalf("%+v was reloaded as %+v, with %v pending", c, again, pending)
		}
	})
}
