//go:build ecosystem

package integration

import (
	"fmt"
	"os"
	"strings"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// manualBlock returns the first fenced block of a page that has a text, without a list's indentation.
func manualBlock(w *harness.World, page, text string) string {
	manual, err := os.ReadFile("../docs/" + page)
	w.Must(err)
	for i, block := range strings.Split(string(manual), "```") {
		if i%2 == 1 && strings.Contains(block, text) {
			lastBreak := block[strings.LastIndex(block, "\n"):]
			_, content, _ := strings.Cut(strings.ReplaceAll(block, lastBreak, "\n"), "\n")
			return content
		}
	}
	w.Must(fmt.Errorf("docs/%s has no block with %q", page, text))
	return ""
}

func recipe(w *harness.World, text string) string { return manualBlock(w, "ecosystem.md", text) }

// recipeFor is recipe with its connection strings leading to relay.
func recipeFor(w *harness.World, text string, relay harness.Endpoint) string {
	return strings.NewReplacer(
		"host=relay port=6543 user=replicator", harness.Conninfo(relay),
		"host: relay", "host: 127.0.0.1", "port: 6543", fmt.Sprint("port: ", relay.Port()),
	).Replace(recipe(w, text))
}
