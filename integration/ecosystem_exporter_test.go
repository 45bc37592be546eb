//go:build ecosystem

package integration

import (
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// exported returns the value of an exporter's first series with that name and label, or -1.
func exported(t *testing.T, exporter harness.Endpoint, name, label string) float64 {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet,
		"http://"+harness.Address(exporter)+"/metrics", nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return -1
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body) // A body that is cut short lacks the series.
	match := regexp.MustCompile(`(?m)^` + name + `\b.*` + label + `.* (\S+)\n`).FindSubmatch(body)
	if match == nil {
		return -1
	}
	value, err := strconv.ParseFloat(string(match[1]), 64)
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func TestEcosystemPostgresExporter(t *testing.T) {
	w := newWorld(t)
	tool, publisher := w.Tool("prometheus-postgres-exporter", "prometheus-postgres-exporter"), w.Publisher()
	publisher.Exec(recipe(w, "pg_monitor"))
	relay, exporter := relayAdmitting(w, publisher, "exporter"), w.Vacant()
	standby := w.Standby(relay, "standby")
	w.Subscriber(relay, "subscriber")
	tool.Env = []string{strings.TrimSpace(recipeFor(w, "DATA_SOURCE_NAME", relay))}
	process := tool.Spawn("--web.listen-address", harness.Address(exporter))
	await := func(name, label string, holds func(float64) bool) {
		t.Helper()
		w.Until(name+" "+label, func() bool { return holds(exported(t, exporter, name, label)) })
	}
	is := func(want float64) func(float64) bool { return func(got float64) bool { return got == want } }

	await("pg_up", "", is(1))
	publisher.Insert(10)
	for _, name := range []string{"standby", "subscriber", "walrelay"} {
		await("pg_replication_slots_active", `slot_name="`+name+`"`, is(1))
		await("pg_stat_replication_pg_wal_lsn_diff", `application_name="`+name+`"`, is(0))
	}

	standby.Stop()
	from, to := publisher.Flushed(), publisher.Insert(10000)
	await("pg_replication_slots_active", `slot_name="standby"`, is(0))
	await("pg_replication_slots_pg_wal_lsn_diff", `slot_name="standby"`, func(lag float64) bool {
		return lag >= float64(to.Since(from))
	})
	await("pg_stat_replication_pg_wal_lsn_diff", `application_name="standby"`, is(-1))
	await("pg_exporter_last_scrape_error", "", is(0))
	lacks(t, process.Log(), "level=error")

	publisher.Stop()
	await("pg_up", "", is(0))
}
