package lives

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// writerID says which of the concurrent writers made a row.
type writerID int

const (
	// quickWriter commits small transactions, and writes the paced table in each.
	quickWriter writerID = iota
	// longWriter keeps its transactions open while others commit. Some are large, and some roll back a part.
	longWriter
	// foreignWriter writes under a replication origin.
	foreignWriter
	writerCount
)

const foreignOrigin = "elsewhere"

// streamedRows outgrow the publisher's logical_decoding_work_mem.
const streamedRows = 600

// intervals are the times between each writer's statements.
var intervals = [writerCount]time.Duration{
	quickWriter: 3 * time.Millisecond, longWriter: 12 * time.Millisecond, foreignWriter: 25 * time.Millisecond,
}

// stopped is the epoch in which nobody writes.
const stopped epoch = -1

// writers keep the publisher busy throughout a history. They take any error for a restart or a deadlock, and go on.
type writers struct {
	all    [writerCount]writer
	epoch  atomic.Int64
	lastID atomic.Int64
	cancel context.CancelFunc
	done   sync.WaitGroup
}

type writer struct {
	id     writerID
	lastID *atomic.Int64
	db     database
	random *rand.Rand
	ticker *time.Ticker
	// commits counts the transactions that succeeded.
	commits atomic.Int64

	// busy is held from reading the epoch to the end of that transaction.
	busy sync.Mutex
	// previous has, for each table, the ID of the last row that this writer inserted.
	previous [tableCount]int64
}

func startWriters(publisher database, seed uint64) *writers {
	ctx, cancel := context.WithCancel(context.Background())
	ws := &writers{cancel: cancel}
	ws.epoch.Store(int64(stopped))
	for id := range writerCount {
		w := &ws.all[id]
		w.id, w.lastID, w.db = id, &ws.lastID, publisher
		w.random, w.ticker = rand.New(rand.NewPCG(seed, uint64(id)+1)), time.NewTicker(intervals[id])
		if id == foreignWriter {
			w.db.prelude = fmt.Sprintf("SELECT pg_replication_origin_session_setup('%s')", foreignOrigin)
		}
		ws.done.Go(func() {
			defer w.db.close()
			defer w.ticker.Stop()
			for ; ctx.Err() == nil; <-w.ticker.C {
				w.busy.Lock()
				if e := epoch(ws.epoch.Load()); e != stopped && w.transact(e) == nil {
					w.commits.Add(1)
				}
				w.busy.Unlock()
			}
		})
	}
	return ws
}

// enter begins an epoch, and waits for the transactions of earlier ones. No writer waits for
// another meanwhile, since a lull just after a step would hide the races that follow it.
func (ws *writers) enter(e epoch) {
	ws.epoch.Store(int64(e))
	for id := range ws.all {
		ws.all[id].busy.Lock()
		ws.all[id].busy.Unlock() //nolint:staticcheck // Getting the lock shows that the transaction is over.
	}
}

func (ws *writers) close() {
	ws.cancel()
	ws.done.Wait()
}

// transact runs one transaction. It takes its tables in ascending order, to keep deadlocks rare.
func (w *writer) transact(e epoch) error {
	sql := ""
	if w.id == quickWriter {
		sql = w.insert(paced, e, 1)
	}
	for t := paced + 1; t < tableCount; t++ {
		if w.random.IntN(2) == 0 {
			sql += w.change(t, e)
		}
	}
	if w.id != longWriter {
		_, err := w.db.try(sql + "SELECT")
		return err
	}
	last := table(1 + w.random.IntN(tableCount-1))
	switch w.random.IntN(30) {
	case 0:
		sql += w.insert(last, e, streamedRows)
	case 1:
		sql += "SAVEPOINT part; " + w.insert(last, e, streamedRows) + "ROLLBACK TO part; "
	}
	if _, err := w.db.try("BEGIN; " + sql); err != nil {
		return err
	}
	<-w.ticker.C
	_, err := w.db.try("COMMIT")
	return err
}

// change returns SQL that inserts a row. The SQL may first update or delete the writer's previous row, if that
// row is of this epoch.
func (w *writer) change(t table, e epoch) (sql string) {
	switch w.random.IntN(8) {
	case 0:
		sql = fmt.Sprintf("UPDATE %s SET version = version + 1 WHERE id = %d AND epoch = %d; ", t, w.previous[t], e)
	case 1:
		sql = fmt.Sprintf("DELETE FROM %s WHERE id = %d AND epoch = %d; ", t, w.previous[t], e)
	}
	return sql + w.insert(t, e, 1)
}

// insert returns SQL that inserts new rows. It never uses an ID twice, so a change that is rightly left out
// causes no conflict later.
func (w *writer) insert(t table, e epoch, rows int64) string {
	last := w.lastID.Add(rows)
	w.previous[t] = last
	return fmt.Sprintf("INSERT INTO %s (id, epoch, writer) SELECT generate_series(%d, %d), %d, %d; ",
		t, last-rows+1, last, e, w.id)
}
