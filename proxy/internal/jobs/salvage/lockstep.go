package salvage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/admin"
)

const pastCleanupHint = "With --past-cleanup it goes on, " +
	"and holds the slot before each transaction that this may have affected."

// replayTo gives the scratch server the WAL up to pos, and waits until that is replayed.
func (j *job) replayTo(ctx context.Context, pos protocol.LSN) error {
	if err := j.feeder.feedTo(ctx, pos); err != nil {
		return err
	}
	j.lease.Sent(j.feeder.pos)
	return j.decoder.awaitReplay(ctx, pos)
}

// recover has the scratch server replay up to where its slot is to be created. It feeds the WAL in strides, so that
// little of it waits on disk.
func (j *job) recover(ctx context.Context) error {
	// The requested database may be younger than the backup, so replay is first watched from the database postgres.
	for _, database := range []string{"postgres", j.request.Database} {
		conn, err := j.server.login(ctx, j.role, database, j.key.Settings)
		if err != nil && database != j.request.Database {
			continue
		} else if err != nil {
			return err
		}
		j.hangUp()
		j.decoder = &decoder{server: j.server, conn: conn}
		for _, pos := range append(j.survey.strides, j.created) {
			j.report(admin.Replaying, j.feeder.pos.Since(j.backup.start), j.created.Since(j.backup.start))
			if err := j.replayTo(ctx, min(pos, j.created)); err != nil {
				return err
			}
		}
	}
	oid, err := j.decoder.number(ctx, "SELECT oid FROM pg_database WHERE datname = current_database()")
	j.decoder.database = walrec.OID(oid)
	return err
}

func (j *job) hangUp() {
	if j.decoder != nil {
		_ = j.decoder.conn.Conn().Close() // The server ends the session when the socket closes.
	}
}

// createSlot creates the scratch slot, and feeds the server the WAL that it needs to find a consistent snapshot.
func (j *job) createSlot(ctx context.Context, consistent protocol.LSN) error {
	settings := maps.Clone(j.key.Settings)
	// The SQL function that creates a slot would keep a snapshot open, and replay would wait for that snapshot.
	settings["replication"] = "database"
	conn, err := j.server.login(ctx, j.role, j.request.Database, settings)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var creating sync.WaitGroup
	defer creating.Wait()
	defer cancel()
	created := make(chan error, 1)
	creating.Go(func() {
		err := conn.Exec(ctx, "CREATE_REPLICATION_SLOT "+slotName+" LOGICAL pgoutput NOEXPORT_SNAPSHOT").Close()
		created <- cmp.Or(err, conn.Close(ctx))
	})
	err = j.server.await(ctx, "begin a slot", func() (bool, error) {
		err := j.decoder.lookAtSlot(ctx)
		return j.decoder.xmin != 0 || len(created) > 0, err
	})
	if err == nil && len(created) == 0 {
		err = j.follow(ctx, consistent, func(context.Context, protocol.LSN) error { return nil })
	}
	if err == nil {
		err = j.feeder.feedTo(ctx, consistent)
	}
	if err == nil {
		err = j.server.await(ctx, "find a consistent snapshot", func() (bool, error) { return len(created) > 0, nil })
	}
	if err != nil {
		return err
	}
	if err := <-created; err != nil {
		return fmt.Errorf("create a slot on the scratch server: %w", err)
	}
	return nil
}

// follow handles the survey's stops before end, in order. catchUp brings replay and the scratch slot to a position.
func (j *job) follow(ctx context.Context, end protocol.LSN, catchUp func(context.Context, protocol.LSN) error) error {
	for ; j.next < len(j.survey.stops) && j.survey.stops[j.next].at < end; j.next++ {
		st := j.survey.stops[j.next]
		var err error
		switch {
		case st.at < j.created || st.database != 0 && st.database != j.decoder.database:
		case st.cleanup != nil:
			err = j.passCleanup(ctx, st, catchUp)
		case st.doubt != nil:
			err = j.passDoubt(ctx, st, catchUp)
		default:
			err = cmp.Or(catchUp(ctx, st.at), st.halt)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// passCleanup gets replay past a cleanup of catalog rows. It first tries to move the slot's catalog_xmin beyond the
// cleanup's horizon. If that fails, --past-cleanup disguises the record, so that its replay does not invalidate the
// slot; without that flag the salvage ends.
func (j *job) passCleanup(ctx context.Context, st stop, catchUp func(context.Context, protocol.LSN) error) error {
	// The first round confirms a running-transactions record. Reading that record again moves catalog_xmin.
	rounds := 2
	if j.request.PastCleanup {
		rounds = 1
		if st.lastCommit < j.reached {
			rounds = 0
		}
	}
	for ; rounds > 0 && j.decoder.threatens(st.cleanup); rounds-- {
		if err := catchUp(ctx, st.at); err != nil {
			return err
		}
	}
	switch {
	case !j.decoder.threatens(st.cleanup):
	case j.request.PastCleanup:
		j.feeder.edits = append(j.feeder.edits, st.cleanup.Disguise[:]...)
	default:
		return refuse("at %s the primary cleaned up catalog rows that PostgreSQL will not decode without", st.at).
			WithHint(pastCleanupHint)
	}
	return nil
}

// passDoubt handles the commit of a doubtful transaction. Without --past-cleanup the salvage ends before it. With that
// flag, the transaction is decoded alone if possible, and skipped if PostgreSQL cannot decode it.
func (j *job) passDoubt(ctx context.Context, st stop, catchUp func(context.Context, protocol.LSN) error) error {
	if st.doubt.CommitLSN >= j.until {
		return nil
	}
	if err := catchUp(ctx, st.at); err != nil {
		return err
	}
	if !j.request.PastCleanup {
		return refuse("transaction %d may need catalog rows that went while a catalog was locked or written anew",
			st.doubt.XID).WithHint(pastCleanupHint)
	}
	if !st.doubt.alone {
		return nil
	}
	err := catchUp(ctx, st.doubt.end)
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	if refused && refusal.Code[:2] != "53" && refusal.Severity == "ERROR" {
		j.Log.Warn("salvage could not decode a doubtful transaction", zap.Uint32("xid", uint32(st.doubt.XID)), zap.Error(err))
		err = j.decoder.skipTo(ctx, st.doubt.end)
		if err == nil {
			err = catchUp(ctx, st.doubt.end)
		}
	}
	return err
}

// skipTo is follow's catchUp for the WAL before --from. It replays up to pos, and advances the slot without output.
func (j *job) skipTo(ctx context.Context, pos protocol.LSN) error {
	if err := j.replayTo(ctx, pos); err != nil {
		return err
	}
	j.reached = pos
	if err := j.decoder.skipTo(ctx, min(pos, j.survey.first)); err != nil {
		return err
	}
	return j.decoder.lookAtSlot(ctx)
}

// decodeTo is follow's catchUp from --from on. It replays up to pos, and decodes that WAL into the feed.
func (j *job) decodeTo(ctx context.Context, pos protocol.LSN) error {
	pos = max(pos, j.reached)
	if err := j.checkWanted(); err != nil {
		return err
	}
	if err := j.replayTo(ctx, pos); err != nil {
		return err
	}
	if j.reached < j.survey.first {
		if err := j.decoder.skipTo(ctx, min(pos, j.survey.first)); err != nil {
			return err
		}
	}
	if err := j.decoder.decode(ctx, j.key.Selection, j.output.take); err != nil {
		return j.server.explain(ctx, err)
	}
	if err := j.output.reach(pos); err != nil {
		return err
	}
	j.reached = pos
	j.report(admin.Decoding, min(pos, j.until).Since(j.survey.first), j.until.Since(j.survey.first))
	return j.decoder.lookAtSlot(ctx)
}
