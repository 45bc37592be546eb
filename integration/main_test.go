// Package integration drives the program walrelay against real PostgreSQL servers and
// clients. WALRELAY_TEST_PG chooses their major version.
package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

var site *harness.Site

func TestMain(m *testing.M) {
	var err error
	site, err = harness.NewSite()
	if err == nil {
		fmt.Println("PostgreSQL", site.Version)
		m.Run()
		err = site.Close()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// newWorld returns the world of a scenario, and marks the scenario as parallel.
func newWorld(t *testing.T) *harness.World {
	t.Parallel()
	return site.NewWorld(t)
}

// segment is the size of harness.World.Primary's segments.
const segment protocol.SegmentSize = 1 << 20

// relaySlot returns a query for an expression over the relay's WAL slot on the upstream.
func relaySlot(format string, args ...any) string {
	return harness.SlotQuery("walrelay", fmt.Sprintf(format, args...))
}

const slotNames = "SELECT string_agg(slot_name, ',' ORDER BY slot_name) FROM pg_replication_slots"

func inactive(s admin.Slot) bool { return !s.Active }
func owned(s admin.Slot) bool    { return s.State == admin.Owned }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func lacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in:\n%s", part, text)
		}
	}
}
