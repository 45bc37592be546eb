//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// twoPhaseSubscribers get each prepared transaction at its PREPARE. A subscriber stops for good at a PREPARE that comes
// twice, and at a commit without one. The other consumers get those transactions whole.
var twoPhaseSubscribers = []string{"delayed", "tiered"}

// prepareAndEnd prepares a transaction, of which some are streamed. After a moment it ends all that are prepared, since
// a fault may have left others.
func (w *workload) prepareAndEnd(session *harness.Session, random *rand.Rand) error {
	rows := 1 + random.IntN(3)
	if random.IntN(20) == 0 {
		rows = 500
	}
	_, err := session.Try(fmt.Sprintf("BEGIN; INSERT INTO t (v) SELECT 'prepared' FROM generate_series(1, %d); "+
		"PREPARE TRANSACTION '%x'", rows, random.Uint64()))
	if err != nil {
		return err
	}
	time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
	gids, err := session.Try("SELECT gid FROM pg_prepared_xacts")
	for _, gid := range strings.Fields(gids) {
		end := []string{"ROLLBACK", "COMMIT", "COMMIT"}[random.IntN(3)]
		if _, err := session.Try(end + " PREPARED '" + gid + "'"); err != nil {
			return err
		}
		w.prepared.Add(1)
	}
	return err
}

// checkPrepared waits until the two-phase subscribers have as many transactions prepared as the primary.
func (c *cluster) checkPrepared() {
	const count = "SELECT count(*) FROM pg_prepared_xacts"
	want := c.primary().Exec(count)
	for _, name := range twoPhaseSubscribers {
		c.await(func() error {
			got, err := c.subscribers[name].Try(count + " HAVING (SELECT subtwophasestate = 'e' FROM pg_subscription)")
			return unless(got == want, "promise %s: %s has %q transactions prepared (%v), and the primary %s",
				sameStream, name, got, err, want)
		})
	}
}
