package salvage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool"
)

// describe returns the feed that is to be filled. liveStart is where the feed after it begins, if there is one.
func (j *job) describe(ctx context.Context, liveStart protocol.LSN) (spool.Feed, []*doubt, error) {
	s := j.survey
	// The scratch server must also be able to stop where the survey has.
	for began := time.Now(); ; notify.Pause(ctx, 10*time.Millisecond, nil) {
		if reached, err := s.readTo(ctx, liveStart, func(protocol.LSN) {}); err != nil {
			return spool.Feed{}, nil, err
		} else if reached {
			break
		} else if time.Since(began) > joinPatience || ctx.Err() != nil {
			return spool.Feed{}, nil, refuse("the WAL ends at %s, before the live feed's start or while a catalog is locked", s.reader.Reached()).
				WithHint("Try again once the relay has more, or name an end with --to.")
		}
	}
	j.until = cmp.Or(s.last, s.reader.Reached())
	state := &spool.Salvage{Running: true, Until: j.until}
	var doubts []*doubt
	for _, st := range s.stops {
		if st.doubt != nil && st.database == j.decoder.database && st.doubt.CommitLSN < j.until && j.request.PastCleanup {
			doubts, state.Doubtful = append(doubts, st.doubt), append(state.Doubtful, st.doubt.CommitLSN)
		}
	}
	if len(doubts) > maxDoubtful {
		return spool.Feed{}, nil, protocol.Errorf(protocol.ConfigurationLimitExceeded, "%d transactions are doubtful, and the limit is %d", len(doubts), maxDoubtful)
	}
	return spool.Feed{
		Key: j.key, Begin: s.first, SystemID: j.backup.SystemID, History: j.wal.history, Salvage: state,
		Encoding: j.decoder.conn.ParameterStatus("client_encoding"),
	}, doubts, nil
}

func (j *job) decodeAll(ctx context.Context) (result admin.Salvage, err error) {
	target, err := j.createTarget(ctx, j.request.To == (admin.Point{}))
	if err != nil {
		return result, err
	}
	feed, doubts := target.feed, target.doubts
	j.output = &output{Importer: logical.NewImporter(feed), until: j.until, doubts: doubts}
	problem := j.follow(ctx, j.survey.reader.Reached(), j.decodeTo)
	if problem == nil {
		problem = j.decodeTo(ctx, j.survey.reader.Reached())
	}
	problem = cmp.Or(problem, j.output.Close())
	result = admin.Salvage{Slot: j.name, Feed: feed.Slot, Transactions: j.output.transactions, Doubtful: []admin.Doubtful{}}
	_, result.EndLSN = feed.Range()
	if result.StartLSN = j.survey.first; result.EndLSN >= j.until {
		result.Joins = target.joins
	} else {
		problem = fmt.Errorf("salvage stopped at %s, and all before that is in the slot: %w", result.EndLSN, cmp.Or(context.Cause(ctx), problem))
		result.Problem = protocol.Describe(problem)
	}
	for _, d := range doubts {
		if d.CommitLSN < result.EndLSN {
			result.Doubtful = append(result.Doubtful, d.Doubtful)
		}
	}
	if err := j.end(feed, result.Problem); err != nil || ctx.Err() == nil {
		return result, err
	}
	// Nobody is left to hear how far it got. A slot that is in use stays all the same.
	err = j.Mover.Drop(context.WithoutCancel(ctx), slots.Dropper{Actor: j.actor, Purge: true}, protocol.DropSlot{Name: j.name})
	return result, errors.Join(context.Cause(ctx), err)
}

// checkWanted fails once the output has nowhere to go.
func (j *job) checkWanted() error {
	if info, found := j.Slots.Find(j.name); !found || info.Invalidated {
		return refuse("its slot was dropped or invalidated")
	}
	return j.Room.Full()
}
