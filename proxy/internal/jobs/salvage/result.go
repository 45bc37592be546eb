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
	"github.com/walrelay/walrelay/spool/catalog"
)

// describe returns the record of the feed that is to be filled, and its doubtful transactions. liveStart is the start
// of the live feed that follows it, or zero if none does.
func (j *job) describe(ctx context.Context, liveStart protocol.LSN) (catalog.Feed, []*doubt, error) {
	s := j.survey
	// Survey on to the first place from liveStart on where replay can stop. The relay may not have that WAL yet.
	for began := time.Now(); ; notify.Pause(ctx, 10*time.Millisecond, nil) {
		reached, err := s.readTo(ctx, liveStart, func(protocol.LSN) {})
		if err != nil {
			return catalog.Feed{}, nil, err
		}
		if reached {
			break
		}
		if time.Since(began) > joinPatience || ctx.Err() != nil {
			return catalog.Feed{}, nil, refuse(
				"the WAL ends at %s, before the live feed's start or while a catalog is locked", s.reader.Reached()).
				WithHint("Try again once the relay has more, or name an end with --to.")
		}
	}
	j.until = cmp.Or(s.last, s.reader.Reached())
	state := &catalog.Salvage{Running: true, Until: j.until}
	var doubts []*doubt
	for _, st := range s.stops {
		if st.doubt != nil && st.database == j.decoder.database && st.doubt.CommitLSN < j.until && j.request.PastCleanup {
			doubts, state.Doubtful = append(doubts, st.doubt), append(state.Doubtful, st.doubt.CommitLSN)
		}
	}
	if len(doubts) > maxDoubtful {
		return catalog.Feed{}, nil, protocol.Errorf(protocol.ConfigurationLimitExceeded,
			"%d transactions are doubtful, and the limit is %d", len(doubts), maxDoubtful)
	}
	return catalog.Feed{
		Key: j.key, Begin: s.first, SystemID: j.backup.SystemID, History: j.wal.history, Salvage: state,
		Encoding: j.decoder.conn.ParameterStatus("client_encoding"),
	}, doubts, nil
}

// decodeAll creates the new feed and slot, and decodes the requested period into them.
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
	result = admin.Salvage{
		Slot: j.name, Feed: feed.Slot, Transactions: j.output.transactions, Doubtful: []admin.Doubtful{},
	}
	_, result.EndLSN = feed.Range()
	result.StartLSN = j.survey.first
	if result.EndLSN >= j.until {
		result.Joins = target.joins
	} else {
		problem = fmt.Errorf("salvage stopped at %s, and all before that is in the slot: %w",
			result.EndLSN, cmp.Or(context.Cause(ctx), problem))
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
	// The client has gone and cannot learn how far the salvage got, so the slot is dropped. The drop fails if the slot is
	// in use.
	dropper := slots.Dropper{Actor: j.actor, Purge: true}
	err = j.Mover.Drop(context.WithoutCancel(ctx), dropper, protocol.DropSlot{Name: j.name})
	return result, errors.Join(context.Cause(ctx), err)
}

// checkWanted fails if the new slot was dropped or invalidated, or if the spool has no room for more output.
func (j *job) checkWanted() error {
	if info, found := j.Slots.Find(j.name); !found || info.Invalidated {
		return refuse("its slot was dropped or invalidated")
	}
	return j.Room.Full()
}
