package integration

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/walrelay/walrelay/"

// layers are the top-level folders. Each may import only those after it, and none of
// the packages that it must know nothing of.
var layers = []struct {
	folder    string
	forbidden []string
}{
	{"integration", nil},
	{"cmd", []string{"github.com/jackc", "github.com/cockroachdb", module + "spool"}},
	{"proxy", []string{"github.com/cockroachdb"}},
	{"spool", []string{"net", "github.com/jackc"}},
	{"feedback", []string{"net", "os", "io", "sync", "context", "github.com/jackc", "github.com/cockroachdb", "go.uber.org"}},
	{"protocol", []string{"net", "os", "sync", "github.com/cockroachdb", "go.uber.org"}},
}

func layerOf(path string) int {
	for i, layer := range layers {
		if within(path, module+layer.folder) {
			return i
		}
	}
	return -1
}

func within(path, parent string) bool { return strings.HasPrefix(path+"/", parent+"/") }

func TestImportsPointDown(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-buildvcs=false", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	seen := map[int]bool{}
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		from := layerOf(paths[0])
		if from < 0 {
			t.Errorf("%s is in none of the top-level folders", paths[0])
			continue
		}
		seen[from] = true
		for _, path := range paths[1:] {
			to := layerOf(path)
			if to >= 0 && to < from || slices.ContainsFunc(layers[from].forbidden, func(p string) bool { return within(path, p) }) {
				t.Errorf("%s imports %s", paths[0], path)
			}
		}
	}
	equal(t, "top-level folders", len(seen), len(layers))
}
