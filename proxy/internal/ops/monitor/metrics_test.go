package monitor

import (
	"encoding/json"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func hasSeries(t *testing.T, metrics string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if name, _, _ := strings.Cut(strings.Fields(line)[0], "{"); !strings.Contains(metrics, "\nwalrelay_"+line+"\n") {
			t.Errorf("%s is not among %q", line, regexp.MustCompile(`(?m)^walrelay_`+name+`\b.*`).FindAllString(metrics, -1))
		}
	}
}

func TestMetricsOfAHealthyRelay(t *testing.T) {
	metrics := siteOf(t, healthy()).get(t, "/metrics")
	hasSeries(t, metrics,
		`healthy 1`, `build_info{version="1.2.3"} 1`, `info{name="hub",system_id="7001"} 1`,
		`upstream_state{state="streaming"} 1`, `upstream_connected 1`, `upstream_lag_bytes 4096`, `upstream_warning 0`,
		`spool_size_bytes 1.073741824e+10`, `spool_room_bytes 3.221225472e+10`, `spool_damaged_ranges 0`,
		`spool_needed_bytes 4.294967296e+09`, // Three of the WAL's eight GB, and half of the feed's two.
		`oldest_xid{claim="xmin"} 900`, `oldest_holder_info{claim="xmin",holder="standby1"} 1`,
		`oldest_xid{claim="catalog_xmin"} 800`,
		`feed_info{database="shop",feed="hub_f1",publications="orders,stock"} 1`, `feed_lag_bytes{feed="hub_f1"} 4096`,
		`slot_info{database="shop",feed="hub_f1",slot="reports",type="logical"} 1`, `slot_active{slot="away"} 0`,
		`slot_lag_bytes{slot="standby1"} 0`, `slot_lag_bytes{slot="reports"} 1.048576e+06`,
		`slot_lag_seconds{slot="reports"} 1.5`,
		`slot_gate_state{slot="reports",state="delayed"} 1`, `slot_delay_seconds{slot="reports"} 3600`,
		`standby_slots{standby="db2:5432",state="ready"} 1`, `standby_slots{standby="db2:5432",state="blocked"} 0`,
		`settings_load_timestamp_seconds 1.7e+09`, `settings_last_reload_successful 1`, `settings_pending_restart 0`)
	lacks(t, metrics, `slot_lag_bytes{slot="json"}`, `slot_lag_seconds{slot="away"}`,
		`consumer_lag_bytes{application_name="walreceiver"}`)
}

func TestMetricsOfTrouble(t *testing.T) {
	hasSeries(t, siteOf(t, changed(func(s *admin.Status) {
		s.Upstream.State, s.Upstream.Warning, s.Guard.Problem = "halted", "warning", "problem"
		s.Spool.FreeBytes, s.Spool.Damage = 500, make([]admin.Damage, 2)
		s.Slots[1].Resent = &admin.Resent{Times: 4}
		s.Settings = admin.Settings{
			Problem: &protocol.Error{}, PendingRestart: []string{"listen"}, CertificateExpires: time.Unix(1800000000, 0),
		}
	})).get(t, "/metrics"),
		`upstream_connected 0`, `upstream_warning 1`, `guard_problem 1`, `spool_free_bytes 500`,
		`spool_room_bytes 500`, `spool_damaged_ranges 2`,
		`slot_resends{slot="reports"} 4`, `settings_last_reload_successful 0`, `settings_pending_restart 1`,
		`certificate_expiry_timestamp_seconds 1.8e+09`)
}

func TestWhatIsNotKnownIsLeftOut(t *testing.T) {
	lacks(t, siteOf(t, admin.Status{}).get(t, "/metrics"),
		"_lsn_bytes", "_lag_bytes", "_timestamp_seconds", "walrelay_spool_max_size",
		"walrelay_oldest", "walrelay_guard", "walrelay_mirror", "walrelay_archive")
}

func TestLabelsThatCollideDoNotFailAScrape(t *testing.T) {
	long := strings.Repeat("é", maxLabelLength)
	hasSeries(t, siteOf(t, changed(func(s *admin.Status) {
		for i, name := range []string{"a\xff", "a\xfe", "a\x00", "q\"\\\n", long + "1", long + "2"} {
			s.Consumers = append(s.Consumers, admin.Consumer{ApplicationName: name, Progress: behind(uint64(10 - i))})
		}
		s.Feeds[0].Database, s.Oldest.XminHolder = "caf\xe9", "\xc3"
		s.Slots, s.Standbys = append(s.Slots, s.Slots...), append(s.Standbys, s.Standbys...)
	})).get(t, "/metrics"),
		"consumers{application_name=\"a\uFFFD\"} 3", "consumer_lag_bytes{application_name=\"a\uFFFD\"} 10",
		`consumers{application_name="q\"\\ "} 1`, `consumers{application_name="`+long+`…"} 2`,
		"feed_info{database=\"caf\uFFFD\",feed=\"hub_f1\",publications=\"orders,stock\"} 1", `slot_active{slot="standby1"} 1`)
}

var (
	metricName = regexp.MustCompile(`\b(?:walrelay|process|go)_[a-z_]+`)
	labelName  = regexp.MustCompile(`(\w+)(?:=~?|![=~])"`)
	// selector finds a metric and what stands in braces after it.
	selector = regexp.MustCompile(`\b((?:walrelay|process|go)_[a-z_]+)(\{[^}]*\})?`)
)

func labelsIn(braces string) (names []string) {
	for _, match := range labelName.FindAllStringSubmatch(braces, -1) {
		names = append(names, match[1])
	}
	return names
}

// exported returns the labels of every metric, from a scrape that has all the metrics.
func exported(t *testing.T) map[string][]string {
	status := changed(func(s *admin.Status) {
		s.Mirror.Role, s.Slots[1].Resent = "mirror", &admin.Resent{Times: 3}
		s.Slots[1].Parallel = &admin.Parallel{Workers: 4, State: "parallel"}
		s.Spool.StartTime, s.Slots[3].OnUpstream = time.Now(), &admin.OnUpstream{RestartLSN: 1}
		s.Problems, s.Archive = []admin.Problem{{Level: admin.Warning}}, &admin.Archive{}
	})
	metrics := siteOf(t, status).get(t, "/metrics")
	equal(t, "metrics in the scrape", strings.Count(metrics, "# TYPE walrelay_"), len(allMetrics))
	problems, err := promlint.New(strings.NewReader(metrics)).Lint()
	if err != nil || len(problems) > 0 {
		t.Errorf("against the conventions: %v %v", problems, err)
	}
	labels := map[string][]string{}
	samples := regexp.MustCompile(`(?m)^#.*`).ReplaceAllString(metrics, "")
	for _, match := range selector.FindAllStringSubmatch(samples, -1) {
		labels[match[1]] = labelsIn(match[2])
	}
	return labels
}

func readFile(t *testing.T, path string) string {
	content, err := os.ReadFile("../../../../" + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func checkQueries(t *testing.T, labels map[string][]string, text string) {
	t.Helper()
	matches := selector.FindAllStringSubmatch(text, -1)
	if len(matches) == 0 {
		t.Errorf("no metric in %q", text)
	}
	for _, match := range matches {
		own, found := labels[match[1]]
		if !found {
			t.Errorf("%s is not exported", match[1])
		}
		for _, label := range labelsIn(match[2]) {
			if label != "job" && label != "instance" && !slices.Contains(own, label) {
				t.Errorf("%s has no label %s", match[1], label)
			}
		}
	}
}

func TestRulesUseWhatIsExportedAndAreDocumented(t *testing.T) {
	rules := readFile(t, "packaging/prometheus/walrelay.rules.yml")
	checkQueries(t, exported(t), rules)
	alerts := func(text string) string {
		names := regexp.MustCompile(`Walrelay[A-Z]\w+`).FindAllString(text, -1)
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), " ")
	}
	equal(t, "alerts in the docs", alerts(readFile(t, "docs/monitoring.md")), alerts(rules))
	equal(t, "alerts in the rules' tests",
		alerts(readFile(t, "packaging/prometheus/walrelay.rules_test.yml")), alerts(rules))
}

func TestDashboardUsesWhatIsExported(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr string }
		}
		Templating struct{ List []struct{ Definition string } }
	}
	err := json.Unmarshal([]byte(readFile(t, "packaging/grafana/walrelay.json")), &dashboard)
	if err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("no panels: %v", err)
	}
	labels := exported(t)
	for _, panel := range dashboard.Panels {
		equal(t, panel.Title+" has queries", len(panel.Targets) > 0, panel.Type != "row")
		for _, target := range panel.Targets {
			checkQueries(t, labels, target.Expr)
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Definition != "" {
			checkQueries(t, labels, variable.Definition)
		}
	}
}

func TestDocsListEveryMetricWithItsLabels(t *testing.T) {
	docs, labels := readFile(t, "docs/monitoring.md"), exported(t)
	checkQueries(t, labels, docs)
	maps.DeleteFunc(labels, func(name string, _ []string) bool { return !strings.HasPrefix(name, "walrelay_") })
	for _, row := range regexp.MustCompile("(?m)^\\| (`walrelay_[^|]*)\\|([^|]*)\\|").FindAllStringSubmatch(docs, -1) {
		listed := slices.Sorted(slices.Values(regexp.MustCompile(`\w+`).FindAllString(row[2], -1)))
		for _, name := range metricName.FindAllString(row[1], -1) {
			equal(t, "labels of "+name, strings.Join(listed, " "), strings.Join(labels[name], " "))
			delete(labels, name)
		}
	}
	equal(t, "not in the table", strings.Join(slices.Sorted(maps.Keys(labels)), " "), "")
}

func BenchmarkScrapeOf1000Slots(b *testing.B) {
	s := siteOf(b, crowded(1000))
	var metrics string
	for b.Loop() {
		metrics = s.get(b, "/metrics")
	}
	b.ReportMetric(float64(len(metrics)), "bytes")
	b.ReportMetric(float64(strings.Count(metrics, "\nwalrelay_")), "series")
}
