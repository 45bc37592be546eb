//go:build ecosystem

package integration

import (
	"bytes"
	"encoding/json"
	"image/color"
	"image/png"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

func packaged(w *harness.World, name string) string {
	path, err := filepath.Abs(filepath.Join("..", "packaging", name))
	w.Must(err)
	return path
}

func TestEcosystemAlertsFire(t *testing.T) {
	w := newWorld(t)
	w.Promtool("", "check", "rules", "--lint-fatal", packaged(w, "prometheus/walrelay.rules.yml"))
	w.Promtool("", "test", "rules", packaged(w, "prometheus/walrelay.rules_test.yml"))
}

func TestEcosystemPrometheusRunsTheRulesAndTheDashboard(t *testing.T) {
	w := newWorld(t)
	publisher, web := w.Publisher(), w.Monitor()
	prometheus := w.Prometheus(web, packaged(w, "prometheus/walrelay.rules.yml"))
	relay := w.Relay(publisher, web.Flag(),
		"--config", w.File("walrelay.toml", "[[slot]]\nname = 'sub'\nhold = [{op = 'truncate'}]"))
	w.Subscriber(relay, "sub")
	publisher.Exec("TRUNCATE t")
	w.Promtool(web.Await("/metrics", http.StatusOK, `state="held"`), "check", "metrics")
	contains(t, prometheus.Await("/api/v1/alerts", http.StatusOK, harness.Address(web)+": slot sub is held"),
		`"alertname":"WalrelaySlotHeld"`, `"slot":"sub"`, "run walrelay slot resume sub")
	lacks(t, prometheus.Await("/api/v1/rules", http.StatusOK), `"health":"err"`)

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	content, err := os.ReadFile(packaged(w, "grafana/walrelay.json"))
	w.Must(err)
	w.Must(json.Unmarshal(content, &dashboard))
	variables := strings.NewReplacer("$job", "walrelay", "$instance", harness.Address(web), "$__rate_interval", "1m")
	answers := ""
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			answers += prometheus.Await("/api/v1/query?query="+url.QueryEscape(variables.Replace(target.Expr)), http.StatusOK)
		}
	}
	contains(t, answers, `"state":"streaming"`, `"state":"held"`, `"feed":"walrelay_f1"`)
}

// frontOf stands for a reverse proxy that has the page under a path. Once a browser has the page,
// later is called before each further request for it, and says whether to pass that on.
func frontOf(t *testing.T, web harness.Monitor, later func() bool) string {
	relay := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: harness.Address(web)})
	}}
	var loaded atomic.Bool
	front := httptest.NewServer(http.StripPrefix("/relay", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/" && loaded.Swap(true) && !later() {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		relay.ServeHTTP(w, r)
	})))
	t.Cleanup(front.Close)
	return front.URL + "/relay/"
}

func TestEcosystemStatusPageInChromium(t *testing.T) {
	const markup, oneRefresh = "<img/src=x/onerror=alert(1)>", "--virtual-time-budget=7000"
	w := newWorld(t)
	web := w.Monitor()
	relay := w.Relay(w.Primary(), web.Flag())
	start := relay.Status().Spool.EndLSN
	consumer := w.Connect(relay, "application_name="+markup).Start("%s", start)
	consumer.Report(protocol.StandbyStatus{Write: start, Flush: start}, protocol.Horizon{Xmin: 700})
	web.Await("/", http.StatusOK, "700")

	// Only a refresh can bring the slot that is created after the first load.
	page, log := w.Chromium(frontOf(t, web, func() bool {
		relay.Run("slot", "create", "latecomer")
		web.Await("/", http.StatusOK, "latecomer")
		return true
	}), "--dump-dom", oneRefresh)
	contains(t, page, "latecomer", "<b>&lt;img/src=x/onerror=alert(1)&gt;</b>", "<polyline", `role="alert" hidden`)
	lacks(t, page, "<img")
	lacks(t, log, "CONSOLE") // That is where a breach of the content policy shows.

	page, _ = w.Chromium(frontOf(t, web, func() bool { return false }), "--dump-dom", oneRefresh)
	contains(t, page, "latecomer", `role="alert">The relay does not answer`)

	for scheme, background := range map[string]color.RGBA{"0": {0x0f, 0x13, 0x18, 0xff}, "1": {0xf4, 0xf5, 0xf7, 0xff}} {
		path := w.Path("page.png")
		w.Chromium(web.URL("/"), "--screenshot="+path, "--blink-settings=preferredColorScheme="+scheme)
		content, err := os.ReadFile(path)
		w.Must(err)
		picture, err := png.Decode(bytes.NewReader(content))
		w.Must(err)
		equal(t, "background", color.RGBAModel.Convert(picture.At(1, 1)), color.Color(background))
	}
}
