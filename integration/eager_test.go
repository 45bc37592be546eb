package integration

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// safeAfterFailure matches the functions that may be called although an earlier step has failed:
// those that make or look up an error, and those that clean up.
var safeAfterFailure = regexp.MustCompile(
	`^(New|Errorf|Unwrap|With[A-Z]\w*|Cause|Err|Validate|Diverged|OutsideSpool|refusalError|versionProblemLocked|` +
		`Close|Remove|discard\w*)$`)

// TestNoStepHidesInCmpOr keeps out cmp.Or(a(), b()) on errors. It reads as "b unless a fails",
// but Go evaluates every argument first.
func TestNoStepHidesInCmpOr(t *testing.T) {
	t.Parallel()
	const format = `{{.ImportPath}}|{{.Export}}|{{.Dir}}|{{join .GoFiles " "}}`
	out, err := exec.CommandContext(t.Context(), "go", "list", "-buildvcs=false", "-export", "-deps",
		"-f", format, module+"cmd/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	exports, positions, seen := map[string]string{}, token.NewFileSet(), 0
	checker := types.Config{Importer: importer.ForCompiler(positions, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})}
	// A package is listed after all that it imports.
	for line := range strings.Lines(string(out)) {
		fields := strings.Split(line, "|")
		path, dir := fields[0], fields[2]
		exports[path] = fields[1]
		if !strings.HasPrefix(path, module) {
			continue
		}
		var files []*ast.File
		for name := range strings.FieldsSeq(fields[3]) {
			file, err := parser.ParseFile(positions, filepath.Join(dir, name), nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			files = append(files, file)
		}
		info := &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
		if _, err := checker.Check(path, positions, files, info); err != nil {
			t.Fatal(err)
		}
		for expression, result := range info.Types {
			call, isCall := expression.(*ast.CallExpr)
			if !isCall || !strings.HasPrefix(types.ExprString(call.Fun), "cmp.Or") || result.Type.String() != "error" {
				continue
			}
			seen++
			for _, argument := range call.Args[1:] {
				if step, isCall := argument.(*ast.CallExpr); isCall && !safeAfterFailure.MatchString(calleeName(step)) {
					t.Errorf("%s: %s runs even if an earlier argument of cmp.Or has failed; "+
						"use if, or errors.Join where that is meant",
						positions.Position(step.Pos()), types.ExprString(step.Fun))
				}
			}
		}
	}
	if seen == 0 {
		t.Error("no call of cmp.Or on errors was found, so nothing was checked")
	}
}

// calleeName returns the name of the function or method that is called, without its package or receiver.
func calleeName(call *ast.CallExpr) string {
	if selector, qualified := call.Fun.(*ast.SelectorExpr); qualified {
		return selector.Sel.Name
	}
	return types.ExprString(call.Fun)
}
