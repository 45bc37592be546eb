package integration

import (
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

func TestAMirrorAmongTheUpstreamsHostsIsNoProblem(t *testing.T) {
	w := newWorld(t)
	first := w.Relay(w.Primary())
	mirror := w.Mirror(first, "second")
	leaf := w.NewRelay(first, "--name", "leaf")
	leaf.Conninfo = harness.Hosts(mirror, first)
	leaf.Start()
	leaf.AwaitState("streaming")

	leaf.Run("check")

	lacks(t, leaf.Run("status"), "setup_connection")
	mirror.Stop()
	leaf.Run("check")
	contains(t, leaf.Run("status"), "setup_connection")
}
