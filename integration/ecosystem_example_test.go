package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/walrelay/walrelay/proxy/config"
)

// TestPackagedSettings loads the packages' config file as it is shipped, and with all its examples in force.
func TestPackagedSettings(t *testing.T) {
	load := func(content []byte) *config.Config {
		path := filepath.Join(t.TempDir(), "walrelay.toml")
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		settings, err := config.Load(config.Sources{File: path, Getenv: func(string) string { return "" }})
		if err != nil {
			t.Fatal(err)
		}
		return settings
	}
	content, err := os.ReadFile("../packaging/walrelay.toml")
	if err != nil {
		t.Fatal(err)
	}

	shipped := load(content)
	equal(t, "data_dir", shipped.DataDir, "/var/lib/walrelay")
	equal(t, "upstream.conninfo", shipped.Upstream.Conninfo, "")

	examples := load(regexp.MustCompile(`(?m)^#(\S)`).ReplaceAll(content, []byte("$1")))
	contains(t, examples.Upstream.Conninfo, "passfile=")
	equal(t, "slot rules", len(examples.Slots), 2)
}
