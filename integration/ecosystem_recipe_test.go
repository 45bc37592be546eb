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

// recipePassword is that of the roles which recipes create.
const recipePassword = "secret"

// relayAdmitting starts a relay whose users file has a role that a recipe created.
func relayAdmitting(w *harness.World, upstream harness.Endpoint, role string) *harness.Relay {
	return w.Relay(upstream, "--auth-users-file", w.File("users.txt", fmt.Sprintf("%q %q\n", role, recipePassword)))
}

// recipeFor is like recipe, but the connection strings in the result lead to relay.
func recipeFor(w *harness.World, text string, relay harness.Endpoint) string {
	return strings.NewReplacer(
		"host=relay port=6543", fmt.Sprintf("host=127.0.0.1 port=%d password=%s", relay.Port(), recipePassword),
		"host: relay", "host: 127.0.0.1", "port: 6543", fmt.Sprint("port: ", relay.Port()),
	).Replace(recipe(w, text))
}
