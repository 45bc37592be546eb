//go:build ecosystem

package integration

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// image is what the Dockerfile describes, made without an engine. This machine stands in for the build stage's base.
type image struct {
	t *testing.T
	// context has what .dockerignore admits, and source is the build stage's working directory.
	context, source, root string
	user                  uint32
	env, entrypoint, cmd  []string
}

func buildImage(t *testing.T, w *harness.World) *image {
	w.Need("/etc/ssl/certs/ca-certificates.crt", "ca-certificates")
	i := &image{t: t, context: w.Dir(), source: w.Dir(), root: w.Path("root")}
	shell(t, "..", `grep -qx '\*' .dockerignore; cp -R $(sed -n 's/^!//p' .dockerignore) "$CONTEXT"`, "CONTEXT="+i.context)
	content, err := os.ReadFile("../Dockerfile")
	w.Must(err)
	for line := range strings.Lines(strings.ReplaceAll(string(content), "\\\n", "")) {
		switch instruction, rest, _ := strings.Cut(strings.TrimSpace(line), " "); instruction {
		case "RUN":
			shell(t, i.source, rest, "TARGETARCH="+runtime.GOARCH, "VERSION=v1.2.0")
		case "COPY":
			i.copy(strings.Fields(rest))
		case "USER":
			name, _, _ := strings.Cut(rest, ":")
			id, err := strconv.ParseUint(name, 10, 32)
			w.Must(err)
			i.user = uint32(id)
		case "ENV":
			i.env = append(i.env, rest)
		case "ENTRYPOINT":
			w.Must(json.Unmarshal([]byte(rest), &i.entrypoint))
		case "CMD":
			w.Must(json.Unmarshal([]byte(rest), &i.cmd))
		case "", "#", "FROM", "WORKDIR", "ARG", "VOLUME", "EXPOSE":
		default:
			t.Fatalf("this test does not know the instruction %s", instruction)
		}
	}
	return i
}

func (i *image) copy(words []string) {
	last := len(words) - 1
	if words[0] != "--from=build" {
		shell(i.t, i.context, `cp -R $FROM "$TO"`, "FROM="+strings.Join(words[:last], " "),
			"TO="+filepath.Join(i.source, words[last]))
		return
	}
	from, owner := words[last-1], "0:0"
	if relative, found := strings.CutPrefix(from, "/src/"); found {
		from = filepath.Join(i.source, relative)
	}
	if given, found := strings.CutPrefix(words[1], "--chown="); found {
		owner = given
	}
	shell(i.t, "/", `umask 022; mkdir -p "${TO%/*}"; cp -R "$FROM" "$TO"; chown -R $OWNER "$TO"`, "FROM="+from,
		"TO="+i.root+words[last], "OWNER="+owner)
}

func TestDistImage(t *testing.T) {
	w := newWorld(t)
	i := buildImage(t, w)
	equal(t, "runs as root", i.user == 0, false)
	equal(t, "the command is run", slices.Equal(i.cmd, []string{"run"}), true)
	program := w.Contained(i.root, i.user, i.entrypoint[0])
	program.Env = i.env
	contains(t, program.Run("version"), "walrelay v1.2.0 ")
	runInstalled(t, w, program)
	program.Run("slot", "create", "made")
	contains(t, program.Run("audit"), "walrelay (pid")
}
