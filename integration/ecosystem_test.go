//go:build ecosystem

package integration

import (
	"os"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

func TestEcosystemWal2json(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	sources := map[string]harness.Endpoint{"direct": publisher, "relayed": w.Relay(publisher)}
	for name, source := range sources {
		w.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(source), "--slot", name,
			"--create-slot", "--plugin", "wal2json")
	}
	end, output := publisher.Insert(3), map[string]string{}

	for name, source := range sources {
		file := w.Path(name)
		w.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(source), "--slot", name, "--start", "--no-loop",
			"--file", file, "--endpos", end.String(), "--option", "format-version=2")
		content, err := os.ReadFile(file)
		w.Must(err)
		output[name] = string(content)
	}

	contains(t, output["relayed"], `"action":"I"`)
	equal(t, "output", output["relayed"], output["direct"])
}
