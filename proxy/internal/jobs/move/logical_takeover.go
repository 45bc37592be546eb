package move

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// errStartsLater says that a feed does not reach back to a slot.
var errStartsLater = errors.New("the feed starts after the slot's position")

// takeover is a logical slot that is to go onto a feed with a key.
type takeover struct {
	name protocol.SlotName
	key  catalog.FeedKey
	// start is where the consumer's stream asks to start.
	start protocol.LSN
	// adopter is the operator who has asked for the takeover, or nil if none has.
	adopter *audit.Actor
	// original is zero until it has been read.
	original upstream.LogicalSlot
}

// TakeOverLogical puts the upstream's slot on a feed with that key that covers its position. The original stays as
// it is. If the slot is to stay on the upstream, it fails with a slots.StaysError. The caller has the slot locked.
//
// start is where the consumer's stream asks to start, or MaxLSN if there is none. A slot becomes two-phase at once only
// if that is not past its position. Otherwise it takes a change of key.
func (m *Mover) TakeOverLogical(
	ctx context.Context, name protocol.SlotName, key catalog.FeedKey, start protocol.LSN,
) error {
	return m.takeOverLogical(ctx, takeover{name: name, key: key, start: start})
}

func (m *Mover) takeOverLogical(ctx context.Context, t takeover) error {
	name, key := t.name, t.key
	tombstone := m.Slots.Record(name)
	if tombstone.Phase == feedback.SlotDropping {
		return slots.Missing(name)
	}
	// Whatever keeps the slot from being taken over, the tunnel shows the consumer as PostgreSQL would.
	conn, err := m.Control.Logical(ctx, key)
	if err != nil {
		return slots.Stays(feedback.StayNoLogin, err)
	}
	defer conn.Close()
	original, err := conn.InspectLogicalSlot(name)
	switch {
	case err != nil:
		return err
	case !original.Usable:
		return slots.Stays(feedback.StayUnusable, nil)
	case original.Plugin != key.Plugin:
		return slots.Stays(feedback.StayOptions, fmt.Errorf("they are not those of %s", original.Plugin))
	case original.Active:
		return slots.ActiveFor(name, conn.ActivePID(name)).WithDetail("That is a process of the upstream.")
	case tombstone.Logical != nil && tombstone.Move().StaysUpstream(sightingOf(original)):
		return slots.Stays(feedback.StayReleased, nil)
	}
	if err := checkPublications(conn.Conn, key); err != nil {
		return err
	}
	t.original, t.key.NoFailover = original, key.NoFailover && !original.Failover
	switch {
	case original.TwoPhase:
		if t.key.TwoPhaseAt, err = twoPhaseSince(ctx, conn.Conn, original, tombstone); err != nil {
			return err
		}
	case key.TwoPhaseAt != 0 && t.start <= original.Confirmed:
		t.key.TwoPhaseAt = original.Confirmed
	default:
		t.key.TwoPhaseAt = 0
	}
	return m.putOnFeed(ctx, conn.Conn, t)
}

// checkPublications returns a slots.StaysError if one of a key's publications does not exist. A feed would fail, or on
// PostgreSQL 18 skip changes whether or not the consumer is there.
func checkPublications(conn *upstream.Conn, key catalog.FeedKey) error {
	if err := conn.CheckPublications(key.Publications); protocol.CodeOf(err) == protocol.UndefinedObject {
		return slots.Stays(feedback.StayNoPublication, err)
	}
	return nil
}

// putOnFeed records a slot on a feed that covers its original's position, and creates that feed if there is none.
func (m *Mover) putOnFeed(ctx context.Context, conn *upstream.Conn, t takeover) error {
	endSeeding, err := m.Creator.AwaitTurn(ctx, t.key, t.original.Confirmed)
	if err != nil {
		return err
	}
	defer endSeeding()
	var pins feeds.Pins
	defer pins.Release()
	if err := m.join(ctx, &pins, t); !errors.Is(err, errStartsLater) {
		return err
	}
	feed, err := m.Creator.Create(ctx, &pins, conn, t.key, upkeep.Seed{
		Slot:  t.name,
		Place: func(feed *feeds.Feed) (protocol.LSN, error) { return m.exactBegin(ctx, conn, feed) },
	})
	if protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded {
		return slots.Stays(feedback.StayNoRoom, err)
	}
	if protocol.CodeOf(err) == protocol.InsufficientPrivilege && t.key.Plugin.Opaque() {
		return slots.Stays(feedback.StayPluginRefused, err)
	}
	if err != nil {
		return err
	}
	t.original.Confirmed = feed.Record().Begin
	return m.recordOnFeed(ctx, feed.Share(0), t)
}

// exactBegin returns where a new feed's upstream slot stands. It fails with a slots.StaysError
// if an upstream relay cannot send from there what a direct slot with the feed's key would.
func (m *Mover) exactBegin(ctx context.Context, conn *upstream.Conn, feed *feeds.Feed) (protocol.LSN, error) {
	begin, err := conn.AdvanceLogicalSlot(ctx, feed.Slot, 0)
	if err != nil {
		return 0, err
	}
	if !conn.Relay() {
		return begin, checkOptions(ctx, conn, feed)
	}
	exactFrom, err := m.Streams.Place(ctx, feed, []protocol.LSN{begin})
	switch {
	case errors.Is(err, upstream.ErrNotInRelay):
		return begin, checkOptions(ctx, conn, feed)
	// A relay that is too old to tell sends the same backlog through a tunnel, to every consumer.
	case protocol.CodeOf(err) == protocol.FeatureNotSupported:
		return begin, nil
	case err == nil && exactFrom > begin:
		return 0, slots.StaysError{Stay: feedback.Stay{Reason: feedback.StayInexact, Until: exactFrom}}
	}
	return begin, err
}

// join puts a slot on an existing feed, or fails with errStartsLater.
func (m *Mover) join(ctx context.Context, pins *feeds.Pins, t takeover) error {
	feed, err := m.Feeds.PinHealthy(ctx, pins, t.key)
	if err != nil {
		return err
	}
	if feed == nil {
		return errStartsLater
	}
	return m.recordOnFeed(ctx, feed, t)
}

// recordOnFeed records a slot at its original's position, on a feed that is pinned.
func (m *Mover) recordOnFeed(ctx context.Context, feed *feeds.Share, t takeover) error {
	name, original := t.name, t.original
	return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		gate := catalog.NewGateID()
		switch tombstone := tx.Slot(name); {
		case tx.StartOf(feed.Ref()) > original.Confirmed:
			return errStartsLater
		case tombstone.Phase == feedback.SlotForwarded: // Another client's stream has just been forwarded.
			return slots.Stays(feedback.StayReleased, nil)
		case tombstone.Phase == feedback.SlotUpstream && tombstone.Logical != nil: // It may be delayed or paused already.
			gate = tombstone.Logical.Gate
		}
		d, err := tx.Add(catalog.Slot{
			Name: name, Flushed: original.Confirmed, Namesake: feedback.Namesake{Position: original.Confirmed},
			Logical: &catalog.Subscription{
				Database: feed.Key().Database, Plugin: feed.Key().Plugin, Route: feed.Ref().Route(),
				Failover: original.Failover, Gate: gate, TwoPhaseAt: t.key.TwoPhaseAt,
			},
		}, feedback.SlotTakeOver)
		if err != nil {
			return err
		}
		d.CreditCopies(true)
		if t.adopter != nil {
			tx.Audit(t.adopter.Entry(name, audit.Adopt, "adopted the slot at %s, for %s",
				original.Confirmed, adoptedFor(t.key)))
		}
		tx.Log(zap.InfoLevel, "taking over a slot from the upstream",
			slots.Field(name), feed.Field(), zap.Stringer("lsn", original.Confirmed))
		return nil
	})
}
