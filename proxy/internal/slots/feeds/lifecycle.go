package feeds

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// maxFeeds bounds memory: an active feed takes about 20 MiB.
const maxFeeds = 64

// Seed is what a new feed is made from.
type Seed struct {
	// Slot is the upstream slot that is copied.
	Slot protocol.SlotName
	// Place advances the copy to where the feed is to begin, and returns that. Without it the feed begins where Slot stands.
	Place func(copied protocol.SlotName) (begin protocol.LSN, err error)
	// Census may be that of another feed in the database, which the new one then continues.
	Census feedback.Census
	// QuietUntil becomes the record's.
	QuietUntil protocol.LSN
}

// Create makes a feed. conn must come from ControlDialer(key). Whatever a failure or a crash
// leaves is a feed without slots, which is retired like any other.
func (s *Set) Create(ctx context.Context, conn *upstream.Conn, key spool.FeedKey, seed Seed) (*Feed, error) {
	// Before, so that an absent mirror costs no number; and after, so that it knows the slot as ours.
	if err := s.Pair.Await(ctx); err != nil {
		return nil, err
	}
	f, err := s.recordIntent(conn, key, seed)
	if err == nil {
		err = s.Pair.Await(ctx)
	}
	if err != nil {
		return nil, err
	}
	if err := conn.CopyLogicalSlot(seed.Slot, f.Slot); err != nil {
		if code := protocol.CodeOf(err); code == protocol.ConfigurationLimitExceeded || code == protocol.DuplicateObject {
			err = errors.Join(err, s.Delete(f)) // It is certain that there is no slot of ours.
		}
		return nil, err
	}
	if seed.Place == nil {
		seed.Place = func(slot protocol.SlotName) (protocol.LSN, error) { return conn.AdvanceLogicalSlot(ctx, slot, 0) }
	}
	record := f.Record()
	if record.Begin, err = seed.Place(f.Slot); err != nil {
		return nil, err
	}
	if err := f.Survey(conn); err != nil {
		return nil, err
	}
	log, err := s.Spool.CreateFeedLog(record)
	if err != nil {
		return nil, err
	}
	f.log.Store(log)
	if err := f.store(func(r *spool.Feed) { r.Phase, r.Begin = spool.FeedReceiving, record.Begin }); err != nil {
		return nil, err
	}
	f.logger.Info("created a feed", zap.String("database", key.Database), zap.Strings("publications", key.Publications),
		zap.Stringer("lsn", record.Begin))
	f.start()
	return f, nil
}

func (s *Set) checkCount() error {
	if len(slices.DeleteFunc(s.List(), func(f *Feed) bool { return f.Record().Phase == spool.FeedSetAside })) >= maxFeeds {
		return protocol.Errorf(protocol.ConfigurationLimitExceeded, "the relay has its limit of %d feeds", maxFeeds)
	}
	return nil
}

// recordIntent records the slot's name first, so that after a crash the slot is known as
// ours, and looks before that, so that another's never is.
func (s *Set) recordIntent(conn *upstream.Conn, key spool.FeedKey, seed Seed) (*Feed, error) {
	if err := s.checkCount(); err != nil {
		return nil, err
	}
	id, err := s.Spool.Catalog().NextFeedID()
	if err != nil {
		return nil, err
	}
	taken, err := conn.OwnSlots()
	if err != nil {
		return nil, err
	}
	if name := s.Dialer.FeedSlot(id); slices.Contains(taken, name) {
		return nil, physical.NameTaken(name)
	}
	identity, err := conn.Identify()
	if err != nil {
		return nil, err
	}
	record := spool.Feed{ID: id, Key: key, Phase: spool.FeedCreating, SystemID: identity.SystemID, Census: seed.Census, QuietUntil: seed.QuietUntil}
	if record.History, err = conn.History(identity.Timeline); err != nil {
		return nil, err
	}
	if conn.Standby() {
		if record.Standby, err = conn.StartTime(); err != nil {
			return nil, err
		}
	}
	if err := s.Spool.Catalog().AddFeed(record); err != nil {
		return nil, err
	}
	return s.add(record), nil
}

// Stop durably ends a feed's stream, for good. Retire must follow.
func (s *Set) Stop(f *Feed) error {
	if phase := f.Record().Phase; phase == spool.FeedRetiring || phase == spool.FeedRetired {
		return nil
	}
	f.stop()
	return f.store(func(r *spool.Feed) { r.Phase = spool.FeedRetiring })
}

// Retire drops the upstream slot of a stopped feed. Its log stays.
func (s *Set) Retire(ctx context.Context, f *Feed) error {
	err := s.Pair.Await(ctx)
	if err == nil {
		err = s.dropSlot(ctx, f)
	}
	if err != nil {
		err = fmt.Errorf("could not drop the feed's upstream slot: %w", err)
		f.update(func(s *Status) { s.Problem = protocol.Describe(err) })
		return err
	}
	f.update(func(s *Status) { s.Problem = nil })
	f.logger.Info("dropped a feed's upstream slot")
	return f.store(func(r *spool.Feed) { r.Phase = spool.FeedRetired })
}

func (s *Set) dropSlot(ctx context.Context, f *Feed) error {
	conn, err := s.ControlDialer(spool.FeedKey{Database: f.Key().Database}).Dial(ctx, upstream.ForControl)
	if protocol.CodeOf(err) == protocol.InvalidCatalogName {
		// The database was dropped with its slots, or renamed. Any other will do.
		conn, err = s.ControlDialer(spool.FeedKey{}).Dial(ctx, upstream.ForControl)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := s.Receiver.Verify(conn); err != nil {
		return err
	}
	return conn.DropSlotWhenIdle(ctx, f.Slot)
}

// Delete removes a feed that has no upstream slot, and that no slot or stream uses.
func (s *Set) Delete(f *Feed) (err error) {
	s.mu.Lock()
	delete(s.feeds, f.ID)
	s.mu.Unlock()
	f.endHistory()
	f.logMu.Lock()
	defer f.logMu.Unlock()
	if log := f.log.Swap(nil); log != nil {
		err = log.Close()
	}
	return errors.Join(err, s.Spool.DeleteFeed(f.ID))
}
