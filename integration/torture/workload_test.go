//go:build torture

package torture

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const (
	schema = `
CREATE TABLE tally (writer text PRIMARY KEY, n bigint NOT NULL) WITH (vacuum_truncate = off);
CREATE TABLE wide (id int PRIMARY KEY, v text);
CREATE TABLE scratch (id bigint PRIMARY KEY, v text);
`
	primarySchema = `
INSERT INTO tally VALUES ('synchronous', 0), ('auditor', 0);
CREATE TYPE mood AS ENUM ('calm');
ALTER PUBLICATION p ADD TABLE tally, wide, scratch;
CREATE PUBLICATION q;
CREATE PUBLICATION side;
CREATE PUBLICATION unused;
CREATE PUBLICATION lost;
CREATE ROLE ` + plainRole + ` LOGIN PASSWORD '` + plainPassword + `';
`
	// checksum sums up all published tables. It leaves out wide.extra, which the workload adds and drops.
	checksum = `SELECT count(*), sum(hashtext(x)) FROM (SELECT t::text FROM t UNION ALL SELECT tally::text FROM tally
		UNION ALL SELECT id || v FROM wide UNION ALL SELECT scratch::text FROM scratch) AS rows (x)`

	writeInterval = 25 * time.Millisecond
)

// statements are what the asynchronous writer draws from, by weight. $ stands for a number from 1 to 50.
var statements = []struct {
	weight int
	sql    string
}{
	{20, "INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, 1 + $ / 5)"},
	{15, "UPDATE t SET v = v || '.' WHERE id = (SELECT max(id) - $ FROM t)"},
	{5, "DELETE FROM t WHERE id < (SELECT max(id) - 500 FROM t)"},
	{20, "INSERT INTO wide VALUES ($, md5(random()::text)) ON CONFLICT (id) DO UPDATE SET v = excluded.v"},
	{5, "DELETE FROM wide WHERE id = $"},
	{3, "INSERT INTO scratch SELECT nextval('t_id_seq'), string_agg(md5(random()::text), '') " +
		"FROM generate_series(1, 20 * $)"},
	{2, "UPDATE scratch SET id = -id WHERE id = (SELECT max(id) FROM scratch)"}, // It leaves a toasted value unchanged.
	{3, "BEGIN; INSERT INTO t (v) VALUES ('kept'); SAVEPOINT s; DELETE FROM wide; ROLLBACK TO s; COMMIT"},
	{2, "BEGIN; DELETE FROM wide; ROLLBACK"},
	{2, "SELECT pg_logical_emit_message(true, 'torture', '$')"},
	// Two in three of these are received and sent in pieces.
	{1, "INSERT INTO scratch SELECT nextval('t_id_seq'), repeat(md5(random()::text), 120 * $)"},
	{1, "TRUNCATE scratch"},
	{1, "TRUNCATE scratch, wide"},
	{1, "ALTER TABLE wide DROP IF EXISTS extra"},
	{1, "UPDATE wide SET v = v || '<' WHERE id = $; ALTER TABLE wide ADD IF NOT EXISTS extra int DEFAULT $; " +
		"UPDATE wide SET v = v || '>' WHERE id < 5"},
	{1, "ALTER TABLE wide DROP IF EXISTS extra, ADD extra mood DEFAULT 'calm'"},
	{1, "DROP INDEX IF EXISTS wide_v; CREATE INDEX wide_v ON wide (v)"},
	{1, "VACUUM t, tally"},
}

// workload writes to whichever node is the primary.
type workload struct {
	// gate is read-locked by a writer for each statement. An audit locks it to pause the workload.
	gate sync.RWMutex
	// acknowledged is the synchronous writer's count in tally, as of the last commit that the primary confirmed.
	acknowledged atomic.Int64
	// prepared counts the prepared transactions that have ended.
	prepared atomic.Int64
}

func (c *cluster) startWorkload(seed uint64) *workload {
	w, random := &workload{}, rand.New(rand.NewPCG(seed, 1))
	var mix []string
	for _, s := range statements {
		mix = append(mix, slices.Repeat([]string{s.sql}, s.weight)...)
	}
	c.write(w, func(session *harness.Session) error {
		_, err := session.Try(strings.ReplaceAll(mix[random.IntN(len(mix))], "$", strconv.Itoa(1+random.IntN(50))))
		return c.expectFault(err)
	})
	long := rand.New(rand.NewPCG(seed, 3))
	c.write(w, func(session *harness.Session) error { return c.expectFault(writeLongTransaction(session, long)) })
	c.write(w, func(session *harness.Session) error { return c.commitSynchronously(w, session) })
	preparing := rand.New(rand.NewPCG(seed, 2))
	c.write(w, func(session *harness.Session) error { return w.prepareAndEnd(session, preparing) })
	return w
}

// expectFault returns a writer's error, and fails the run if no fault explains that.
func (c *cluster) expectFault(err error) error {
	// Class 57 is a shutdown, and 25006 a former primary that is now read-only.
	if code := sqlState(err); code != "" && !strings.HasPrefix(code, "57") && code != "25006" {
		c.t.Errorf("the workload: %v", err)
	}
	return err
}

func (c *cluster) write(w *workload, step func(*harness.Session) error) {
	c.background.Go(func() {
		retry(c.ctx, func() error {
			session, hangUp, err := connect(c.ctx, c.primaryConninfo())
			if err != nil {
				return err
			}
			defer hangUp()
			for ; err == nil; time.Sleep(writeInterval) {
				w.gate.RLock()
				err = step(session)
				w.gate.RUnlock()
			}
			return err
		})
	})
}
