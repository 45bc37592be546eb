package harness

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
)

// Monitor is an HTTP listener: a relay's, or Prometheus's.
type Monitor struct {
	Endpoint
	w *World
}

// Monitor reserves an address for an HTTP listener. Nothing listens there yet.
func (w *World) Monitor() Monitor { return Monitor{w.Vacant(), w} }

// Flag returns the flag that makes a relay serve HTTP at this address.
func (m Monitor) Flag() string { return "--http=" + Address(m) }

// URL returns the URL of a path on this listener.
func (m Monitor) URL(path string) string { return "http://" + Address(m) + path }

// get requests a path, and returns the status code, a space and the body.
func (m Monitor) get(path string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.URL(path), nil)
	if err != nil {
		return "", err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprintf("%d %s", response.StatusCode, body), err
}

// Await requests a path until the answer has the status code and its body contains all parts. It returns the body.
func (m Monitor) Await(path string, code int, parts ...string) (body string) {
	m.w.t.Helper()
	m.w.Eventually(func() error {
		answer, err := m.get(path)
		if err != nil {
			return err
		}
		var matches bool
		body, matches = strings.CutPrefix(answer, fmt.Sprint(code, " "))
		if !matches {
			return fmt.Errorf("%s: %d, and not %.1000s", path, code, answer)
		}
		for _, part := range parts {
			if !strings.Contains(body, part) {
				return fmt.Errorf("%s: %q in %s", path, part, body)
			}
		}
		return nil
	})
	return body
}

// Prometheus starts a server that scrapes a relay and evaluates a file of rules.
func (w *World) Prometheus(relay Monitor, rules string) Monitor {
	w.t.Helper()
	m := w.Monitor()
	settings := fmt.Sprintf("global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [%q]\n"+
		"scrape_configs: [{job_name: walrelay, static_configs: [{targets: [%q]}]}]\n", rules, Address(relay))
	config := w.File("prometheus.yml", settings)
	cmd := command("prometheus", "--config.file", config, "--storage.tsdb.path", w.Dir(),
		"--web.listen-address", Address(m))
	w.spawn(cmd, w.Path("prometheus.log"), syscall.SIGKILL)
	return m
}

// Promtool runs promtool with input as its standard input, and fails the scenario unless it succeeds.
func (w *World) Promtool(input string, args ...string) {
	w.t.Helper()
	cmd := command("promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	if status := w.spawn(cmd, w.Path("promtool.log"), syscall.SIGKILL).Wait(); status != 0 {
		w.t.Fatalf("promtool %s exited with status %d", strings.Join(args, " "), status)
	}
}

// Chromium loads a page in a new headless browser, and returns the browser's output and its log.
func (w *World) Chromium(url string, flags ...string) (output, log string) {
	w.t.Helper()
	home := w.Dir()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update",
		"--disable-sync", "--no-proxy-server", "--enable-logging=stderr", "--user-data-dir=" + home,
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	var stdout strings.Builder
	cmd := command("chromium", append(append(args, flags...), url)...)
	cmd.Stdout, cmd.Env = &stdout, append(cmd.Env, "HOME="+home)
	p := w.spawn(cmd, w.Path("chromium.log"), syscall.SIGKILL)
	if status := p.Wait(); status != 0 {
		w.t.Fatalf("chromium exited with status %d", status)
	}
	return stdout.String(), p.Log()
}
