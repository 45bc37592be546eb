//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// undoCard returns the fault in which a mistake on the primary is undone under the workload, with the old values from
// the delayed subscriber. The audit shows whether every replica has followed.
func (c *cluster) undoCard() card {
	inject := func(random *rand.Rand) func() {
		c.undoMistake(1 + random.IntN(1000))
		return nil
	}
	return card{kind: "mistake", target: "on the primary", holds: trunk | delayedSubscriber, probe: true, inject: inject}
}

func (c *cluster) undoMistake(n int) {
	// The workload leaves these rows alone.
	const rows = "SELECT writer, n FROM tally WHERE writer LIKE 'idle%' ORDER BY 1"
	p, r := c.primary(), c.first()
	r.Run("slot", "pause", "delayed")
	p.Exec(fmt.Sprintf("INSERT INTO tally SELECT 'idle' || i, i * %d FROM generate_series(1, 9) i "+
		"ON CONFLICT (writer) DO UPDATE SET n = excluded.n", n))
	before := p.Exec(rows)
	xid := p.Commit(`UPDATE tally SET n = 0 WHERE writer LIKE 'idle%'; DELETE FROM tally WHERE writer = 'idle1';
		UPDATE tally SET writer = 'idle1' WHERE writer = 'idle2'; INSERT INTO tally VALUES ('idle0', 0)`)

	var ran harness.Result
	c.await(func() error { // An earlier fault may have left the feed behind, or the subscriber away.
		ran = r.Try("queue", "stop-before", "delayed", "--xid", xid, "--catch-up")
		if ran.Status == 0 {
			ran = r.Try("queue", "undo", "delayed", "--xid", xid, "--from", c.subscribers["delayed"].SuperConninfo())
		}
		return unless(ran.Status == 0, "transaction %s is not undone: %+v", xid, ran)
	})
	p.Psql(ran.Stdout)
	after := p.Exec(rows)
	c.require(after == before, sameStream, "an undo has left %q in place of %q", after, before)
	r.Run("slot", "resume", "delayed")
}
