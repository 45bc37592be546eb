package overflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// lookInterval is how often the upstream slots of parked slots are looked at, and moved after their consumers.
const lookInterval = 5 * time.Second

// parker parks physical slots, and tends their upstream slots. Only distrust is safe for concurrent use.
type parker struct {
	Options
	// recorded has the upstream slots that the catalog knows of, each with the time when it was last seen, if it was.
	recorded map[feedback.ParkingID]time.Time
	lookedAt time.Time
	// distrust is set once something has dropped one of those slots. No slot is parked then.
	distrust atomic.Pointer[protocol.Error]
	// conn is the connection of the pass that is running, once a step has needed one.
	conn *cluster.Conn
}

func newParker(options Options) (*parker, error) {
	records, err := options.Catalog.ParkingSlots()
	p := &parker{Options: options, recorded: map[feedback.ParkingID]time.Time{}}
	for _, record := range records {
		p.recorded[record.ID] = time.Time{}
	}
	return p, err
}

// pass takes the steps that are due. Upstream slots are dropped before any is created, since the upstream has few.
func (p *parker) pass(ctx context.Context, plan *feedback.CrowdPlan) (err error) {
	defer p.hangUp()
	for _, name := range plan.Unpark {
		err = errors.Join(err, p.Backlogs.Unpark(ctx, name))
	}
	if len(p.recorded) > 0 && time.Since(p.lookedAt) >= lookInterval {
		p.lookedAt = time.Now()
		for _, slot := range p.Backlogs.Parked() {
			err = errors.Join(err, p.tend(ctx, slot))
		}
	}
	err = errors.Join(err, p.dropUnused(ctx))
	for _, name := range plan.Park {
		if err := p.park(ctx, name); err != nil {
			return err
		}
	}
	return err
}

func (p *parker) connect(ctx context.Context) (err error) {
	if p.conn == nil {
		p.conn, err = p.Control.Physical(ctx)
	}
	return err
}

func (p *parker) hangUp() {
	if p.conn != nil {
		p.conn.Close()
		p.conn = nil
	}
}

// park has the upstream keep a slot's WAL from the spool's end on.
func (p *parker) park(ctx context.Context, name protocol.SlotName) error {
	unlock := p.Slots.TryLock(name) // The lock keeps another slot from taking the name meanwhile.
	if unlock == nil {
		return nil
	}
	defer unlock()
	slot := p.Slots.Record(name)
	if slot.Flushed == 0 || slot.Logical != nil || slot.Parking.Set() {
		return nil
	}
	if cause := p.distrust.Load(); cause != nil {
		return cause
	}
	// Only then does the relay's own slot hold the WAL that follows the spool.
	if status := p.Cluster.Status(); status.State != feedback.StreamRunning && status.State != feedback.StreamPaused {
		return protocol.Errorf(protocol.CannotConnectNow, "the relay is not streaming from the upstream")
	}
	if err := p.connect(ctx); err != nil {
		return err
	}
	id, err := p.create(ctx)
	if err != nil {
		return err
	}
	if err := p.conn.MoveSlot(p.Dialer.ParkingSlot(id), p.WAL.View().End()); err != nil {
		return err
	}
	// The spool's end is read again, since the relay's own slot may have gone on before the new one was in place.
	parking := feedback.Parking{ID: id, Until: p.WAL.View().End()}
	parked, err := p.Backlogs.Repark(ctx, slot, parking)
	if parked {
		p.Log.Warn("parking a slot that is far behind; the upstream keeps the rest of its WAL", slots.Field(name),
			zap.String("upstream_slot", string(p.Dialer.ParkingSlot(id))), zap.Stringer("from", parking.Until))
	}
	return err
}

// create makes an upstream slot. It records the name first, so that after a crash the slot is known as ours, and looks
// before that, so that another's never is.
func (p *parker) create(ctx context.Context) (feedback.ParkingID, error) {
	for id := feedback.ParkingID(1); ; id++ {
		if _, taken := p.recorded[id]; taken {
			continue
		}
		name := p.Dialer.ParkingSlot(id)
		seen, err := p.conn.InspectSlot(ctx, name)
		if err != nil {
			return 0, err
		}
		if seen.Exists {
			continue
		}
		p.recorded[id] = time.Now()
		record := func() error { return p.Catalog.PutParkingSlot(catalog.ParkingSlot{ID: id}) }
		if err := p.Commits.Do(ctx, commit.Mirrored, record); err != nil {
			return 0, err
		}
		return id, p.conn.CreateSlot(name)
	}
}

// tend moves a parked slot's upstream slot after its consumer, and notices if the upstream has lost it.
func (p *parker) tend(ctx context.Context, slot catalog.Slot) error {
	if slot.Parking.Lost() {
		return nil
	}
	if err := p.connect(ctx); err != nil {
		return err
	}
	// The record goes first, so that the upstream slot is never past it.
	next := slot.Parking
	next.Until = max(next.Until, min(slot.Flushed, p.WAL.View().End()))
	if next != slot.Parking {
		if done, err := p.Backlogs.Repark(ctx, slot, next); !done {
			return err
		}
		slot.Parking = next
	}
	outcome, err := p.keep(ctx, slot)
	if err != nil {
		return fmt.Errorf("tend the upstream slot of %q: %w", slot.Name, err)
	}
	if outcome != feedback.ParkingRest {
		return p.giveUp(ctx, slot, outcome)
	}
	return nil
}

// giveUp ends a parking whose upstream slot is of no more use.
//
// Whatever has dropped that slot may drop the next one too, as Patroni does with slots that it does not know. If the
// spool still has all the WAL, the slot goes back to holding it there, and nothing is lost.
func (p *parker) giveUp(ctx context.Context, slot catalog.Slot, why feedback.ParkingAction) error {
	if why == feedback.ParkingDropped {
		if err := p.Backlogs.Unpark(ctx, slot.Name); err != nil {
			return err
		}
		if !p.Slots.Record(slot.Name).Parking.Set() {
			p.distrust.Store(protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"something has dropped the upstream slot %q, which kept a parked slot's WAL",
				p.Dialer.ParkingSlot(slot.Parking.ID)).
				WithHint("Keep that from happening again, under Patroni by ignore_slots, and reload the relay."))
			return nil
		}
	}
	p.Log.Error("the upstream no longer keeps the WAL of a parked slot",
		slots.Field(slot.Name), zap.Stringer("from", slot.Parking.Until))
	_, err := p.Backlogs.Repark(ctx, slot, feedback.Parking{Until: slot.Parking.Until})
	return err
}

// keep brings a parked slot's upstream slot in line with its record. The outcome is ParkingRest if the upstream keeps
// the WAL from there on, and otherwise ParkingDropped or ParkingLost.
func (p *parker) keep(ctx context.Context, slot catalog.Slot) (outcome feedback.ParkingAction, err error) {
	parking, name := slot.Parking, p.Dialer.ParkingSlot(slot.Parking.ID)
	identity, err := p.conn.Identify()
	if err != nil {
		return "", err
	}
	info, err := p.conn.InspectSlot(ctx, name)
	if err != nil {
		return "", err
	}
	stream := p.Cluster.Status()
	switch action := parking.Next(feedback.ParkingLook{
		Sighting: feedback.Sighting{
			Exists: info.Exists, Position: info.Position, Inexact: info.Hidden, Usable: info.Position != 0 || info.Hidden,
		},
		SameServer: stream.State == feedback.StreamRunning && stream.Since.Before(p.recorded[parking.ID]),
		Streaming:  p.Slots.Describe(slot.Name).User != nil,
	}); action {
	case feedback.ParkingDropped, feedback.ParkingLost:
		return action, nil
	case feedback.ParkingRecreate:
		if err := p.conn.CreateSlot(name); err != nil {
			return "", err
		}
		err = p.conn.MoveSlot(name, parking.Until)
	case feedback.ParkingMove:
		err = p.conn.MoveSlot(name, parking.Until)
	case feedback.ParkingRest:
	}
	if protocol.CodeOf(err) == protocol.ObjectNotInPrerequisiteState { // PostgreSQL 18 refuses an invalidated slot so.
		return feedback.ParkingLost, nil
	}
	p.recorded[parking.ID] = time.Now()
	// The slot's position is no proof. It can be moved back to WAL that is gone, and not every invalidation clears it.
	if err == nil && parking.Until < identity.Flushed {
		_, err = p.conn.FetchWAL(nil, p.WAL.View(), parking.Until, parking.Until+1)
	}
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return feedback.ParkingLost, nil
	}
	return feedback.ParkingRest, err
}

// dropUnused drops the recorded upstream slots that no parked slot has.
func (p *parker) dropUnused(ctx context.Context) error {
	if len(p.recorded) == 0 {
		return nil
	}
	unused := maps.Clone(p.recorded)
	for _, slot := range p.Backlogs.Parked() {
		delete(unused, slot.Parking.ID)
	}
	if len(unused) == 0 {
		return nil
	}
	// A promoted mirror must not count on a slot that is gone.
	if err := p.Slots.Update(ctx, commit.Secured, slots.NoChange); err != nil {
		return err
	}
	if err := p.connect(ctx); err != nil {
		return err
	}
	for _, id := range slices.Sorted(maps.Keys(unused)) {
		if err := p.conn.DropSlot(p.Dialer.ParkingSlot(id)); err != nil {
			return err
		}
		if err := p.Commits.Do(ctx, commit.Local, func() error { return p.Catalog.DeleteParkingSlot(id) }); err != nil {
			return err
		}
		delete(p.recorded, id)
	}
	return nil
}
