package feedback

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// transcriptBench is the state that one scenario of a transcript works on.
type transcriptBench interface {
	// run carries out one command, which is given as its words.
	run(t *testing.T, words []string)
	// outcome returns the text that must follow the arrow once a line's commands have run.
	outcome() string
}

// runTranscripts runs each scenario of a file on a bench of its own. A scenario begins with "== name", and each of its
// lines has the form "command; command -> outcome". The text before the first scenario is for the reader.
func runTranscripts(t *testing.T, path string, newBench func() transcriptBench) {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	scenarios := strings.Split(string(content), "\n== ")[1:]
	if len(scenarios) == 0 {
		t.Fatalf("%s has no scenario", path)
	}
	for _, scenario := range scenarios {
		name, script, _ := strings.Cut(scenario, "\n")
		t.Run(name, func(t *testing.T) {
			bench := newBench()
			for line := range strings.SplitSeq(strings.TrimSpace(script), "\n") {
				commands, want, _ := strings.Cut(line, "->")
				for command := range strings.SplitSeq(commands, ";") {
					bench.run(t, strings.Fields(command))
				}
				if got := bench.outcome(); got != strings.TrimSpace(want) {
					t.Fatalf("%s\ngot: %s", line, got)
				}
			}
		})
	}
}

// parsePosition reads an LSN that a transcript gives as a decimal number.
func parsePosition(t *testing.T, word string) protocol.LSN {
	t.Helper()
	n, err := strconv.ParseUint(word, 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	return protocol.LSN(n)
}

// setFacts sets the fact that each word names. A word such as "not-kept" clears the fact.
func setFacts(t *testing.T, words []string, facts map[string]*bool) {
	t.Helper()
	for _, word := range words {
		name, negated := strings.CutPrefix(word, "not-")
		if facts[name] == nil {
			t.Fatalf("unknown word %q", word)
		}
		*facts[name] = !negated
	}
}
