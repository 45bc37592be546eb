package harness

import (
	_ "embed" // For testdata/jumpy.go.
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
)

//go:embed testdata/jumpy.go
var jumpySource string

var (
	clockCall     = regexp.MustCompile(`\btime\.(Now|Since|Until)\b`)
	packageClause = regexp.MustCompile(`(?m)^package \w+$`)
)

// WithJumpyClock returns the same world, for starting relays whose clock can jump. Their program is built
// with package jumpy in place of package time's readings, so neither the machine nor the product needs a hook.
func (w *World) WithJumpyClock() *World {
	w.t.Helper()
	const module = "github.com/walrelay/walrelay"
	root := strings.TrimSpace(w.runGo("list", "-m", "-f", "{{.Dir}}"))
	replaced := map[string]string{filepath.Join(root, "protocol", "jumpy", "jumpy.go"): w.File("jumpy.go", jumpySource)}
	const listFiles = `{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}`
	files := w.runGo("list", "-buildvcs=false", "-f", listFiles, module+"/proxy/...", module+"/spool/...")
	for line := range strings.Lines(files) {
		path := strings.TrimSuffix(line, "\n")
		source, err := os.ReadFile(path)
		w.Must(err)
		if text := clockCall.ReplaceAllString(string(source), "jumpy.$1"); text != string(source) {
			text = packageClause.ReplaceAllString(text, `$0; import "`+module+`/protocol/jumpy"`)
			replaced[path] = w.File("source.go", text+"\nvar _, _ = time.Now, jumpy.Now\n")
		}
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replaced})
	w.Must(err)
	site, other := *w.Site, *w
	site.program, other.Site = w.Path("walrelay"), &site
	// Without optimization and symbols the build takes far less time.
	w.runGo("build", "-buildvcs=false", "-gcflags", module+"/proxy/...=-N -l", "-ldflags", "-s -w",
		"-overlay", w.File("overlay.json", string(overlay)), "-o", site.program, module+"/cmd/walrelay")
	return &other
}

func (w *World) runGo(args ...string) string {
	w.t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), &stderr
	out, err := cmd.Output()
	if err != nil {
		w.Must(fmt.Errorf("go %s: %w\n%s", args[0], err, &stderr))
	}
	return string(out)
}

// JumpClock sets the wall clock of a relay from WithJumpyClock two days forward. It may be called once for each relay.
func (r *Relay) JumpClock() {
	r.w.t.Helper()
	r.Signal(syscall.SIGUSR2)
	r.AwaitLog("the wall clock has jumped")
}
