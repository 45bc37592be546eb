package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestOnlyErrorsThatMeanDownAreAnOutage(t *testing.T) {
	for code, want := range map[protocol.SQLState]LoginOutcome{
		"08006": LoginUnanswered, "57P01": LoginUnanswered, "57P02": LoginUnanswered, "57P03": LoginUnanswered,
		"53300": LoginUndecided, "08001": LoginUndecided, "": LoginUndecided,
		"28P01": LoginRefused, "42501": LoginRefused, "P0001": LoginRefused, "XX000": LoginRefused, "57014": LoginRefused,
	} {
		if got := JudgeLogin(code); got != want {
			t.Errorf("%q gives %d, want %d", code, got, want)
		}
	}
}

func TestAVerdictLapsesWithinAMinute(t *testing.T) {
	confirmed := time.Unix(1_700_000_000, 0)
	for _, timeout := range []time.Duration{0, time.Second, time.Minute, time.Hour} {
		interval := RecheckInterval(timeout)
		if 3*interval > time.Minute || LoginLapsed(confirmed, confirmed.Add(interval), interval) {
			t.Errorf("with a timeout of %s, the interval %s is too long or too short", timeout, interval)
		}
		for _, upAt := range []time.Time{confirmed.Add(2 * interval), confirmed.Add(-time.Hour)} {
			if !LoginLapsed(confirmed, upAt, interval) || !LoginLapsed(time.Time{}, upAt, interval) {
				t.Errorf("with a timeout of %s, a verdict still counts at %s", timeout, upAt)
			}
		}
	}
}

func TestListsPlugin(t *testing.T) {
	for libraries, want := range map[string]bool{
		"pgoutput, test_decoding": true, `wal2json,"pgoutput"`: true,
		"": false, `""`: false, `"a, pgoutput"`: false, "pgoutput2": false,
	} {
		if ListsPlugin(libraries, "pgoutput") != want {
			t.Errorf("%q should give %t", libraries, want)
		}
	}
}

func TestSearchPathFor(t *testing.T) {
	for _, c := range []struct {
		path, client string
		usable       map[string]bool
		want         string
	}{
		{`"$user",public`, "ann", map[string]bool{"public": true}, `"$user",public`},
		{`"$user", public`, "relay", map[string]bool{"relay": true}, `"$user", public`},
		{`"$user", public`, `a"n`, map[string]bool{`a"n`: true}, `"a""n", public`},
		{`$user, public`, "ann", map[string]bool{"relay": true}, `public`},
		{`"$user", public`, "ann", map[string]bool{"ann": false}, `public`},
		{`Secret, "Open", later`, "ann", map[string]bool{"secret": false, "Open": true}, `"Open", later`},
		{``, "ann", map[string]bool{"ann": true}, ``},
	} {
		if got := SearchPathFor(c.path, c.client, "relay", c.usable); got != c.want {
			t.Errorf("%+v gives %s", c, got)
		}
	}
}

func TestReloadedSetting(t *testing.T) {
	zone := func(name string) map[string]string { return map[string]string{"timezone": name} }
	for _, c := range []struct {
		own, before, after map[string]string
		want               string
	}{
		{zone("UTC"), zone("UTC"), zone("Japan"), "timezone"},
		{zone("UTC"), zone("UTC"), zone("UTC"), ""},
		{zone("Cuba"), zone("UTC"), zone("Japan"), ""},
		{nil, nil, zone("Japan"), ""},
		{zone("UTC"), zone("UTC"), nil, ""},
	} {
		if got := ReloadedSetting(c.own, c.before, c.after); got != c.want {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}
