package feedback

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestShapeBeforeAnItem(t *testing.T) {
	baseline := Baseline{Position: 100, Shapes: map[protocol.RelationID]protocol.Shape{1: 7}}
	history := ShapeHistory{}.With(ShapeVersion{Position: 200, Shape: 8}).With(ShapeVersion{Position: 300, Shape: 9})
	var full ShapeHistory
	for i := range maxShapeVersions + 1 {
		full = full.With(ShapeVersion{Position: protocol.LSN(200 + i), Shape: protocol.Shape(10 + i)})
	}
	for _, c := range []struct {
		name     string
		history  ShapeHistory
		pos      protocol.LSN
		table    protocol.RelationID
		baseline Baseline
		want     string
	}{
		{"nothing is known", nil, 150, 1, Baseline{}, "unknown"},
		{"before the baseline", nil, 99, 1, baseline, "unknown"},
		{"by the baseline", nil, 100, 1, baseline, "7"},
		{"a new table", nil, 100, 2, baseline, "0"},
		{"an item that is sent again", history, 200, 1, baseline, "7"},
		{"after a change", history, 201, 1, baseline, "8"},
		{"after the last change", history, 301, 1, baseline, "9"},
		{"an earlier stream's later version", history.With(ShapeVersion{Position: 250, Shape: 5}), 301, 1, baseline, "5"},
		{"before what a full history has", full, 201, 1, baseline, "unknown"},
		{"after a change that is skipped", history.Without(300), 301, 1, baseline, "8"},
		{"after a skip of something else", history.Without(299), 301, 1, baseline, "9"},
		{"after a fork before the baseline", nil, 50, 1, baseline.CutBack(50), "7"},
		{"before that fork", nil, 49, 1, baseline.CutBack(50), "unknown"},
		{"on another primary", nil, 150, 1, baseline.CutBack(0), "unknown"},
		{"within a full history", full, 202, 1, baseline, "11"},
	} {
		got := "unknown"
		if shape, known := c.history.Before(c.pos, c.table, c.baseline); known {
			got = fmt.Sprint(shape)
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestReshapedTables(t *testing.T) {
	before := func(table protocol.RelationID) (protocol.Shape, bool) { return 7, table == 1 }
	for _, c := range []struct {
		table  protocol.RelationID
		shapes []protocol.Shape
		want   int
	}{
		{1, []protocol.Shape{7}, 0}, {1, []protocol.Shape{8}, 1}, {1, []protocol.Shape{7, 8, 7}, 1},
		{1, []protocol.Shape{8, 9}, 1}, {2, []protocol.Shape{8}, 0}, {2, []protocol.Shape{8, 9}, 1},
	} {
		var shapes []TableShape
		for _, shape := range c.shapes {
			shapes = append(shapes, TableShape{Relation: c.table, Shape: shape})
		}
		tally := Reshaped(shapes, before)
		held := Match{Op: protocol.OpSchema, MinRows: 5}.Matches(tally)
		if len(tally) != c.want || held != (c.want > 0) || (Match{}).Matches(tally) {
			t.Errorf("table %d in %v: got %v, held %t", c.table, c.shapes, tally, held)
		}
	}
}
