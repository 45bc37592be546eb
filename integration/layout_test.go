package integration

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"os/exec"
	"path/filepath"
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
	{"feedback", []string{
		"net", "os", "io", "sync", "context", "github.com/jackc", "github.com/cockroachdb", "go.uber.org",
	}},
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

func withinAny(path string, parents []string) bool {
	return slices.ContainsFunc(parents, func(parent string) bool { return within(path, parent) })
}

func TestImportsPointDown(t *testing.T) {
	seen := map[int]bool{}
	for importer, paths := range projectImports(t) {
		from := layerOf(importer)
		if from < 0 {
			t.Errorf("%s is in none of the top-level folders", importer)
			continue
		}
		seen[from] = true
		for _, path := range paths {
			to := layerOf(path)
			if to >= 0 && to < from || withinAny(path, layers[from].forbidden) {
				t.Errorf("%s imports %s", importer, path)
			}
		}
	}
	equal(t, "top-level folders", len(seen), len(layers))
}

// proxyLayers has every package under proxy, lowest layer first. A package may import only those of its own
// layer and of the layers before it. Packages under proxy/internal are named from there.
var proxyLayers = [][]string{
	{"audit", "clock", "commit", "descriptors", "memory", "notify", "textfile", "units", "wire"},
	// The settings and the operators' API are public, and all that follows uses their types.
	{"proxy/config", "certs", "proxy/admin"},
	{"bucket", "tablediff", "upstream"},
	{"upstream/cluster"},
	{"ha/guard", "ha/pair"},
	{"slots/queue"},
	{"slots/feeds", "slots/gates"},
	{"slots"},
	{"ingest"},
	{"ingest/physical", "ingest/logical"},
	{
		"jobs/attach", "jobs/move", "jobs/overflow", "jobs/place", "jobs/present", "jobs/rekey", "jobs/repair",
		"jobs/baseline", "jobs/resync", "jobs/retention", "jobs/salvage", "jobs/share", "jobs/upkeep",
		"jobs/archiver", "jobs/restore", "jobs/ledger", "jobs/recovery", "jobs/copywatch",
	},
	{"serve/sender"},
	{"ha/failover", "ha/mirror", "ha/standin"},
	{"serve/auth", "serve/hba", "serve/overlay", "serve/session", "serve/tunnel"},
	{"ops/adminsock", "ops/check", "ops/control", "ops/monitor", "ops/problems"},
	{"proxy", "proxy/adminclient", "proxy/undo"},
	// These packages support tests. They come last, so that only tests can import them.
	{"slots/queue/queuetest", "slots/slotstest", "upstream/cluster/clustertest"},
}

// projectImports returns what each of the project's packages imports, apart from its tests.
func projectImports(t *testing.T) map[string][]string {
	t.Helper()
	const format = `{{.ImportPath}} {{join .Imports " "}}`
	out, err := exec.CommandContext(t.Context(), "go", "list", "-buildvcs=false", "-f", format, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	imports := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		imports[paths[0]] = paths[1:]
	}
	return imports
}

// proxyPath returns the import path of a package that is named as in proxyLayers.
func proxyPath(name string) string {
	if within(name, "proxy") {
		return module + name
	}
	return module + "proxy/internal/" + name
}

func TestImportsWithinProxyPointDown(t *testing.T) {
	imports, layer := projectImports(t), map[string]int{}
	for i, names := range proxyLayers {
		for _, name := range names {
			path := proxyPath(name)
			_, exists := imports[path]
			if _, listed := layer[path]; listed || !exists {
				t.Errorf("proxyLayers has %s twice, or there is no such package", name)
			}
			layer[path] = i
		}
	}
	for from, paths := range imports {
		if !within(from, module+"proxy") {
			continue
		}
		if _, listed := layer[from]; !listed {
			t.Errorf("%s is in no layer; add it to proxyLayers", from)
			continue
		}
		for _, to := range paths {
			if layer[to] > layer[from] {
				t.Errorf("%s imports %s, which is in a higher layer", from, to)
			}
		}
	}
}

// network has the packages that can reach another process. Their subpackages count too.
var network = []string{"net", "crypto/tls", "github.com/jackc/pgx/v5/pgconn", proxyPath("upstream"), proxyPath("wire")}

// networkExceptions are the imports that open no connection.
// The settings only parse addresses and name versions of TLS.
var networkExceptions = map[string][]string{proxyPath("proxy/config"): {"net", "net/netip", "net/url", "crypto/tls"}}

func TestSlotsDoNotImportTheNetwork(t *testing.T) {
	imports, visited := projectImports(t), map[string]bool{}
	var visit func(from, chain string)
	visit = func(from, chain string) {
		if visited[from] {
			return
		}
		visited[from] = true
		for _, to := range imports[from] {
			switch {
			case slices.Contains(networkExceptions[from], to):
			case withinAny(to, network):
				t.Errorf("%s imports %s", chain, to)
			default:
				visit(to, chain+" -> "+to)
			}
		}
	}
	for _, path := range slices.Sorted(maps.Keys(imports)) {
		if within(path, proxyPath("slots")) {
			visit(path, path)
		}
	}
	for from, paths := range networkExceptions {
		for _, to := range paths {
			if !visited[from] || !slices.Contains(imports[from], to) {
				t.Errorf("the slots no longer reach %s through %s; remove that from networkExceptions", to, from)
			}
		}
	}
}

// clockFunctions read the clock or set a timer.
var clockFunctions = []string{
	"time.Now", "time.Since", "time.Until", "time.Sleep", "time.After", "time.AfterFunc", "time.Tick", "time.NewTimer",
	"time.NewTicker", "context.WithTimeout", "context.WithTimeoutCause", "context.WithDeadline",
	"context.WithDeadlineCause", "context.AfterFunc", "clock.Ago", "notify.Pause", "notify.Rest", "notify.Until",
	"notify.Pacer",
}

func TestTheSlotTableHasNoClockAndNoGoroutine(t *testing.T) {
	paths, err := filepath.Glob("../proxy/internal/slots/*.go")
	paths = slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") })
	if err != nil || len(paths) == 0 {
		t.Fatalf("found no files of the slot table: %v", err)
	}
	files := token.NewFileSet()
	for _, path := range paths {
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.GoStmt:
				t.Errorf("%s: a go statement", files.Position(node.Pos()))
			case *ast.SelectorExpr: // A method named Go is that of a sync.WaitGroup or an errgroup.Group.
				if name := types.ExprString(node); slices.Contains(clockFunctions, name) || node.Sel.Name == "Go" {
					t.Errorf("%s: %s", files.Position(node.Pos()), name)
				}
			}
		}
	}
}
