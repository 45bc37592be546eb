//go:build torture

package torture

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// maxMemory is each relay's max_memory, and so the most that it may ever have resident. Under the race detector it may
// have racingFactor times as much.
const maxMemory, racingFactor = 192 << 20, 16

func (c *cluster) relays() []*relay { return []*relay{c.first(), c.mirror(), c.tier} }

// afterRound runs the checks that need no pause in the workload.
func (c *cluster) afterRound() {
	before := c.workload.acknowledged.Load()
	c.await(func() error {
		for _, r := range c.relays() {
			if !r.Running() {
				c.t.Fatalf("a relay has ended by itself, with status %d", r.Wait())
			}
		}
		// Wait for two commits: the first may have been on its way before the round ended.
		return unless(c.workload.acknowledged.Load() > before+1, "no synchronous commit gets through: %+v",
			c.first().Status().Upstream)
	})
	c.awaitArchive()
	c.awaitAlterations()
	c.compareChanges(c.reference, c.textReference) // Each reading decodes anew, so the sharers wait for an audit.
	c.noteSharing()
	_ = c.checkXmin() // Only an audit waits for the xmin to settle.
}

// mark commits a change, and returns a position within its commit record or before.
func (c *cluster) mark() protocol.LSN {
	return c.primary().LSN("UPDATE tally SET n = n + 1 WHERE writer = 'auditor' RETURNING pg_current_wal_insert_lsn()")
}

// audit pauses the workload and waits until every consumer has all of it. It then checks the tables, the xmin,
// the slots, the refused logins and each relay's memory and spool.
func (c *cluster) audit() {
	c.recallGuests()
	for _, t := range c.stayingTaps() {
		c.await(func() error { return t.reached(1) })
	}
	c.afterRound()
	c.workload.gate.Lock()
	defer c.workload.gate.Unlock()
	end := c.mark()
	c.primary().Exec("CHECKPOINT")
	for _, t := range c.stayingTaps() {
		c.await(func() error { return t.reached(end) })
	}
	c.dismissGuests()
	c.checkTables()
	c.checkSchemaMarks()
	c.checkPrepared()
	c.checkDeadTuples()
	c.await(c.checkXmin)
	c.openSnapshot()
	c.awaitSharing()
	c.await(c.checkSlots)
	c.await(func() error {
		return unless(c.judged.Load() == 1<<len(trespasses)-1, "only the trespasses %b got their answer", c.judged.Load())
	})
	for _, r := range c.relays() {
		c.checkMemory(r)
		status := r.Status()
		c.noteGrouped(r, status)
		c.require(len(status.Spool.Damage) == 0, durableFirst, "%s has damage: %+v", status.Name, status.Spool.Damage)
	}
	c.takeSample()
}

func (c *cluster) checkTables() {
	acknowledged := c.workload.acknowledged.Load()
	has := c.primary().Exec(fmt.Sprintf("SELECT n >= %d FROM tally WHERE writer = 'synchronous'", acknowledged))
	c.require(has == "t", durableFirst, "the primary lacks synchronous commit %d", acknowledged)
	want := c.primary().Exec(checksum)
	replicas := map[string]*harness.Server{"candidate": c.candidate(), "standby": c.standby}
	maps.Copy(replicas, c.subscribers)
	for name, replica := range replicas {
		c.await(func() error {
			c.resumeRekeyed()
			got, err := replica.Try(checksum)
			return unless(got == want, "promise %s: the tables of %s sum up to %q (%v), and the primary's to %q",
				sameStream, name, got, err, want)
		})
	}
	for name, s := range c.subscribers {
		clean := !strings.Contains(s.Log(), "conflict detected") && !strings.Contains(s.Log(), "duplicate key")
		c.require(clean, sameStream, "%s met a conflict", name)
	}
}

// checkSlots returns an error while a relay or a node has a slot that is left behind or unsettled, a feed has a
// problem, or a relay lists a failure. It drops the feeds that were set aside.
func (c *cluster) checkSlots() (err error) {
	known := []string{
		"walrelay", "tier", "db1", "db2", "second", "standby", "live", "delayed", "tiered",
	}
	for _, t := range c.taps {
		known = append(known, t.slot)
	}
	onPrimary := []string{"walrelay", "walrelay_a0"}
	for _, r := range c.references {
		onPrimary = append(onPrimary, r.reference)
	}
	for _, r := range []*relay{c.tier, c.first()} {
		status := r.Status()
		for _, feed := range status.Feeds {
			known = append(known, string(feed.Name))
			if r != c.tier {
				onPrimary = append(onPrimary, string(feed.Name))
			}
			if feed.State == "set_aside" {
				r.Run("feed", "drop", string(feed.Name))
			}
			err = errors.Join(err, unless(feed.Problem == nil, "the feed %s is %s: %v", feed.Name, feed.State, feed.Problem))
		}
		for _, p := range status.Problems {
			_, ofSetup := p.Kind.SetupTopic() // Those can be a minute old.
			err = errors.Join(err, unless(p.Level != admin.Failure || ofSetup, "%s lists %+v", status.Name, p))
		}
		for _, slot := range status.Slots {
			settled := slices.Contains(known, string(slot.Name)) && (slot.State == admin.Owned || slot.State == admin.Promoted)
			err = errors.Join(err, unless(settled, "%s has the slot %+v", status.Name, slot))
		}
	}
	// Only the newest fence may be left, and one permit on the primary.
	onPrimary = append(onPrimary, fmt.Sprint("walrelay_g", c.first().Status().Mirror.Generation))
	const slotNames = "SELECT slot_name FROM pg_replication_slots WHERE NOT temporary AND slot_name !~ '^walrelay_m'"
	const permits = "SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^walrelay_m'"
	counts := c.primary().Exec(permits) + " and " + c.candidate().Exec(permits)
	err = errors.Join(err, unless(counts == "1 and 0", "the primary and the candidate have %s permits", counts))
	for _, node := range c.nodes {
		for name := range strings.FieldsSeq(node.Exec(slotNames)) {
			err = errors.Join(err, unless(slices.Contains(onPrimary, name), "promise %s: %s has the slot %s",
				independence, filepath.Base(node.Dir), name))
		}
	}
	return err
}

func (c *cluster) checkMemory(r *relay) {
	peak, limit := r.PeakMemory(), uint64(maxMemory)
	c.peakMemory = max(c.peakMemory, peak)
	if harness.Racing() {
		limit *= racingFactor
	}
	c.require(peak <= limit, boundedUse, "a relay has taken %d MiB", peak>>20)
}

// snapshot is a query on the standby, two relays from the primary, that lasts from one audit to the next.
type snapshot struct {
	*harness.Session
	xmin int
	rows string
}

const snapshotRows = "SELECT sum(n) FROM tally"

func (c *cluster) openSnapshot() {
	s := &snapshot{Session: c.standby.Session()}
	xmin, err := s.Try("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_snapshot_xmin(pg_current_snapshot())")
	c.Must(err)
	s.xmin, err = strconv.Atoi(xmin)
	c.Must(err)
	s.rows, err = s.Try(snapshotRows)
	c.Must(err)
	c.closeSnapshot()
	c.snapshot = s
}

func (c *cluster) closeSnapshot() {
	if c.snapshot != nil {
		_ = c.snapshot.Conn.Close(c.ctx) // The standby may have been killed.
		c.snapshot = nil
	}
}

// checkXmin fails the run if the primary may remove rows that the snapshot sees. It returns an error until the
// xmin of the relay's slot on the primary equals the snapshot's.
func (c *cluster) checkXmin() error {
	s := c.snapshot
	if s == nil {
		return nil
	}
	held, _ := strconv.Atoi(c.primary().Exec(harness.SlotQuery("walrelay", "xmin")))
	rows, err := s.Try(snapshotRows)
	c.require(sqlState(err) == "", keptRows, "a query on the standby failed: %v", err)
	if err != nil {
		c.closeSnapshot()
		return nil //nolint:nilerr // The standby was killed.
	}
	c.require(rows == s.rows && held <= s.xmin, keptRows,
		"the primary holds xmin %d, and a query on the standby needs %d", held, s.xmin)
	return unless(held == s.xmin, "the primary holds xmin %d, and the oldest query has %d", held, s.xmin)
}
