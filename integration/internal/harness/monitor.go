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

// Monitor returns one that nothing listens on yet.
func (w *World) Monitor() Monitor { return Monitor{w.Vacant(), w} }

// Flag has a relay listen there.
func (m Monitor) Flag() string { return "--http=" + Address(m) }

// URL returns that of a path.
func (m Monitor) URL(path string) string { return "http://" + Address(m) + path }

// get returns the status code, a space and the body.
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

// Await waits for an answer with that status code and all the parts, and returns its body.
func (m Monitor) Await(path string, code int, parts ...string) (body string) {
	m.w.t.Helper()
	m.w.Eventually(func() error {
		answer, err := m.get(path)
		if err != nil {
			return err
		}
		var matches bool
		if body, matches = strings.CutPrefix(answer, fmt.Sprint(code, " ")); !matches {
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
	config := w.File("prometheus.yml", fmt.Sprintf("global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [%q]\n"+
		"scrape_configs: [{job_name: walrelay, static_configs: [{targets: [%q]}]}]\n", rules, Address(relay)))
	cmd := command("prometheus", "--config.file", config, "--storage.tsdb.path", w.Dir(), "--web.listen-address", Address(m))
	w.spawn(cmd, w.Path("prometheus.log"), syscall.SIGKILL)
	return m
}

// Promtool runs promtool, which must succeed.
func (w *World) Promtool(input string, args ...string) {
	w.t.Helper()
	cmd := command("promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	if status := w.spawn(cmd, w.Path("promtool.log"), syscall.SIGKILL).Wait(); status != 0 {
		w.t.Fatalf("promtool %s exited with status %d", strings.Join(args, " "), status)
	}
}

// Chromium loads a page in a new headless browser, and returns what that prints and logs.
func (w *World) Chromium(url string, flags ...string) (output, log string) {
	w.t.Helper()
	home := w.Dir()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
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
