package spool

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// parseSources parses the files that match a pattern, without tests.
func parseSources(t *testing.T, files *token.FileSet, pattern string) (sources []*ast.File) {
	paths, err := filepath.Glob(pattern)
	must(t, err)
	for _, path := range paths {
		if !strings.HasSuffix(path, "_test.go") {
			source, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
			must(t, err)
			sources = append(sources, source)
		}
	}
	return sources
}

// declaredNames returns the names that some files declare at package level.
func declaredNames(sources []*ast.File) map[string]bool {
	names := map[string]bool{}
	for _, source := range sources {
		ast.Inspect(source, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				if node.Recv == nil {
					names[node.Name.Name] = true
				}
				return false
			case *ast.TypeSpec:
				names[node.Name.Name] = true
			case *ast.ValueSpec:
				for _, name := range node.Names {
					names[name.Name] = true
				}
			}
			return true
		})
	}
	return names
}

func TestTheSpoolKnowsNoPgoutputMessage(t *testing.T) {
	files := token.NewFileSet()
	forbidden := declaredNames(parseSources(t, files, "../protocol/pgoutput*.go"))
	if !forbidden["ParseOutput"] {
		t.Fatal("package protocol no longer has pgoutput's messages in pgoutput*.go")
	}
	// A table's OID and the options in a feed's key are stored, and are not messages.
	delete(forbidden, "RelationID")
	delete(forbidden, "Selection")

	sources := slices.Concat(
		parseSources(t, files, "*.go"), parseSources(t, files, "*/*.go"), parseSources(t, files, "internal/*/*.go"))
	for _, source := range sources {
		ast.Inspect(source, func(node ast.Node) bool {
			if use, is := node.(*ast.SelectorExpr); is && forbidden[use.Sel.Name] {
				if from, is := use.X.(*ast.Ident); is && from.Name == "protocol" {
					t.Errorf("%s uses protocol.%s, which is pgoutput's", files.Position(use.Pos()), use.Sel.Name)
				}
			}
			return true
		})
	}
}
