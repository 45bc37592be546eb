//go:build torture

package torture

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

const (
	// A synchronous commit waits for the first relay's disk, a logical tap behind it, and a WAL tap behind both tiers.
	synchronousChangeTap, synchronousWALTap = "change_tap", "tier_wal_tap"
	usualStandbys                           = "ANY 3 (walrelay, " + synchronousChangeTap + ", " + synchronousWALTap + ")"

	// synchronousWrite is the synchronous writer's transaction. Its commit can wait for long, so it takes no lock
	// that another session needs.
	synchronousWrite = `SET LOCAL synchronous_commit = %s; INSERT INTO t (v) VALUES ('synchronous');
		UPDATE tally SET n = n + 1 WHERE writer = 'synchronous' RETURNING n, pg_current_wal_insert_lsn()`
	// commitPatience is how long that commit may wait. A slot's creation waits for it, also while a tap is cut off.
	commitPatience = 2 * time.Second
)

var (
	commitLevels = []string{"remote_write", "on", "remote_apply"}
	errImpatient = errors.New("the commit's wait was canceled")
)

// commitSynchronously commits at some level of synchronous_commit, and checks that the named taps have the commit.
func (c *cluster) commitSynchronously(w *workload, session *harness.Session) error {
	level := commitLevels[w.acknowledged.Load()%int64(len(commitLevels))]
	impatience := time.AfterFunc(commitPatience, func() {
		ctx, cancel := context.WithTimeout(c.ctx, timeout)
		defer cancel()
		_ = session.Conn.CancelRequest(ctx) // If this fails, the primary is down or stopped.
	})
	text, err := session.Try(fmt.Sprintf(synchronousWrite, level))
	if !impatience.Stop() || err != nil {
		return errors.Join(err, errImpatient)
	}
	count, position, _ := strings.Cut(text, "|")
	n, uncounted := strconv.ParseInt(count, 10, 64)
	written, unparsed := protocol.ParseLSN(position)
	if err := errors.Join(uncounted, unparsed); err != nil {
		return err
	}
	for _, name := range []string{synchronousChangeTap, synchronousWALTap} {
		if has := c.furthestReport(name); has <= written {
			c.broken(awaited, "commit %d, after %s, has returned under %s, and %s has reported only %s",
				n, written, level, name, has)
		}
	}
	if before := w.acknowledged.Swap(n); n <= before {
		c.broken(durableFirst, "synchronous commit %d was acknowledged, and the primary has only %d", before, n-1)
	}
	return nil
}

// furthestReport returns the furthest position that a tap has ever reported.
func (c *cluster) furthestReport(slot string) protocol.LSN {
	furthest, _ := c.reports.Load(slot)
	pos, _ := furthest.(protocol.LSN)
	return pos
}

func (c *cluster) synchronousCards() []card {
	cards := []card{
		{kind: "changed standbys", target: "without the relay", holds: primary, inject: func(*rand.Rand) func() {
			c.requireTaps("FIRST")
			return func() { c.set("synchronous_standby_names", usualStandbys) }
		}},
		{
			kind: "changed standbys", target: "to *, with no consumer", holds: trunk | tierPath, probe: true,
			inject: func(*rand.Rand) func() { c.blockCommits(); return nil },
		},
	}
	if c.Version >= 17 {
		cards = append(cards, card{
			kind: "changed standbys", target: "of logical streams", holds: primary, inject: c.synchronizeSlot,
		})
	}
	return cards
}

// set changes one of the primary's settings.
func (c *cluster) set(name, value string) {
	c.primary().Configure(fmt.Sprintf("%s = '%s'", name, value))
	c.primary().Await("SHOW "+name, value)
}

// requireTaps has commits wait for the two taps alone, by the method FIRST or ANY. PostgreSQL counts a walsender until
// that has taken the setting in itself. So the number falls only once the relay's walsender no longer counts.
func (c *cluster) requireTaps(method string) {
	names := fmt.Sprintf("(%s, %s)", synchronousWALTap, synchronousChangeTap)
	c.set("synchronous_standby_names", "ANY 3 "+names)
	c.primary().Await("SELECT count(*) FROM pg_stat_replication "+
		"WHERE application_name = 'walrelay' AND sync_priority > 0", "0")
	c.set("synchronous_standby_names", method+" 2 "+names)
}

// blockCommits does what Patroni does when the synchronous standbys have died. Any commit that returns meanwhile
// fails the writer's check.
func (c *cluster) blockCommits() {
	const votes = "SELECT count(flush_lsn) FROM pg_stat_replication"
	c.requireTaps("ANY")
	defer c.cut(consumerPath)()
	defer c.cut(tierPath)()
	c.primary().Await(votes, "0")
	c.set("synchronous_standby_names", "*")
	time.Sleep(commitPatience)
	c.set("synchronous_standby_names", usualStandbys)
	// Each walsender takes the setting in before it reads its next report.
	c.primary().Await(votes+" WHERE application_name = 'walrelay' AND sync_state = 'quorum'", "1")
}

// synchronizeSlot has the primary's logical streams wait for a tap behind both tiers. The slot that the primary
// gets for it must never be ahead of the tap.
func (c *cluster) synchronizeSlot(*rand.Rand) (heal func()) {
	c.set("synchronized_standby_slots", synchronousWALTap)
	return func() {
		pos := c.primarySlots()[synchronousWALTap]
		has := c.furthestReport(synchronousWALTap)
		c.require(pos <= has, awaited, "the primary's slot for %s is at %s, and that has reported only %s",
			synchronousWALTap, pos, has)
		c.set("synchronized_standby_slots", "")
	}
}
