package main

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/undo"
)

// undoSummary counts what an undo does to a table, so that its reader sees at a glance which columns it sets.
type undoSummary struct {
	inserts, deletes int
	// sets has the number of updates for each column's place.
	sets map[int]int
}

func (s *undoSummary) add(step undo.Step) {
	switch {
	case step.After == nil:
		s.inserts++
	case step.Before == nil:
		s.deletes++
	default:
		for _, place := range stored(step.Table) {
			if step.ChangesAt(place) {
				s.sets[place]++
			}
		}
	}
}

func (s *undoSummary) text(t *protocol.TableFacts) string {
	var parts []string
	count := func(n int, what string) {
		if n > 0 {
			parts = append(parts, fmt.Sprint(what, " ", n))
		}
	}
	count(s.inserts, "insert")
	count(s.deletes, "delete")
	for place, c := range t.Columns {
		count(s.sets[place], "set "+protocol.PrintableIdentifier(c.Name)+" in")
	}
	return t.Name.String() + ": " + strings.Join(parts, ", ")
}
