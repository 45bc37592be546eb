//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"

	"github.com/walrelay/walrelay/proxy/admin"
)

// burst commits faster than a subscriber applies. Most of its transactions build on one from a while before.
const burst = `DO $$DECLARE ids bigint[]; BEGIN FOR n IN 1..500 LOOP
	ids[n] := nextval('t_id_seq');
	INSERT INTO scratch VALUES (ids[n], 'burst');
	UPDATE scratch SET v = v || n WHERE id = ids[n - 150] AND n % 3 = 0;
	DELETE FROM scratch WHERE id = ids[n - 200] AND n % 2 = 0;
	COMMIT; END LOOP; END$$`

// burstCard returns the fault that gives the subscribers a backlog for their parallel workers, which the round's
// further faults then meet. The audit shows whether they have applied it rightly.
func (c *cluster) burstCard() card {
	return card{kind: "burst", target: "on the primary", holds: primary, inject: func(*rand.Rand) func() {
		c.primary().Exec(burst)
		return nil
	}}
}

// noteGrouped adds up the transactions that went to parallel workers. It misses those of a relay that was killed since
// the last audit.
func (c *cluster) noteGrouped(r *relay, status admin.Status) {
	for _, slot := range status.Slots {
		if slot.Parallel != nil {
			c.grouped[fmt.Sprint(r.PID(), slot.Name)] = slot.Parallel.Transactions
		}
	}
}

// checkGrouped fails a run in which parallel apply has had its chances and was never used.
func (c *cluster) checkGrouped(bursts int) {
	var transactions uint64
	for _, n := range c.grouped {
		transactions += n
	}
	c.t.Logf("at least %d transactions went to parallel workers", transactions)
	if transactions == 0 && bursts >= 10 {
		c.t.Error("no transaction went to a parallel worker")
	}
}
