package integration

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// TestConditionsChangeNoState keeps assignments and bare calls out of the heads of if and switch statements.
func TestConditionsChangeNoState(t *testing.T) {
	files, checked := token.NewFileSet(), 0
	err := filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		checked++
		for _, change := range changesInConditions(file) {
			t.Errorf("%s: a change of state hides in a condition; give it a line of its own", files.Position(change))
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d files: %v", checked, err)
	}
}

func TestChangesInConditionsAreFound(t *testing.T) {
	for statement, changes := range map[string]int{
		"if d.passed = 1; sent {}":            1,
		"if n++; n > 3 {}":                    1,
		"if wait(); done {}":                  1,
		"switch n += 2; {}":                   1,
		"if n, err = read(); n > 0 {}":        1,
		"if n := count(); n > 0 {}":           0,
		"if s.n, err = read(); err != nil {}": 0,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func f() { "+statement+" }", 0)
		if err != nil {
			t.Fatal(err)
		}
		equal(t, statement, len(changesInConditions(file)), changes)
	}
}

func changesInConditions(file *ast.File) (found []token.Pos) {
	for node := range ast.Preorder(file) {
		var head ast.Stmt
		switch s := node.(type) {
		case *ast.IfStmt:
			if !checksOwnError(s) {
				head = s.Init
			}
		case *ast.SwitchStmt:
			head = s.Init
		}
		if assignment, is := head.(*ast.AssignStmt); head != nil && (!is || assignment.Tok != token.DEFINE) {
			found = append(found, head.Pos())
		}
	}
	return found
}

// checksOwnError reports whether a statement is Go's idiom for a call that can fail: if x, err = f(); err != nil.
func checksOwnError(s *ast.IfStmt) bool {
	assignment, assigns := s.Init.(*ast.AssignStmt)
	comparison, compares := s.Cond.(*ast.BinaryExpr)
	return assigns && compares && comparison.Op == token.NEQ && isName(comparison.X, "err") &&
		isName(comparison.Y, "nil") && slices.ContainsFunc(assignment.Lhs, func(e ast.Expr) bool { return isName(e, "err") })
}

func isName(e ast.Expr, name string) bool {
	ident, is := e.(*ast.Ident)
	return is && ident.Name == name
}
