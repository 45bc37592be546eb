package move

import (
	"context"
	"errors"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// If a slot still stays although its obstacle seemed gone, the next try waits for minRetryPause. That pause doubles up
	// to maxRetryPause, so that an obstacle which the relay cannot foresee does not keep a consumer reconnecting.
	minRetryPause, maxRetryPause = time.Minute, time.Hour
	// retryTimeout is how long one slot's try may take.
	retryTimeout = time.Minute
)

var errCanTakeOver = slots.Reconnect(protocol.Fatalf(protocol.AdminShutdown,
	"terminating connection because the relay can now take its slot over"))

// retries has the last try at each slot whose obstacle seemed gone.
type retries map[protocol.SlotName]retry

type retry struct {
	at    time.Time
	pause time.Duration
}

func (r retries) due(name protocol.SlotName) bool { return time.Since(r[name].at) >= r[name].pause }

func (r retries) note(name protocol.SlotName) {
	r[name] = retry{at: time.Now(), pause: min(max(2*r[name].pause, minRetryPause), maxRetryPause)}
}

// retryAll takes over the slots whose reasons to stay on the upstream are gone, one at a time.
func (m *Mover) retryAll(ctx context.Context, tried retries) {
	maps.DeleteFunc(tried, func(_ protocol.SlotName, r retry) bool { return time.Since(r.at) > 2*maxRetryPause })
	for name, record := range m.Moves.OnUpstream() {
		if !m.TakeOver || !retriable(record) || !tried.due(name) {
			continue
		}
		if !record.Stay.WorthRetrying(m.UpstreamSlots().Slots[name]) {
			continue
		}
		acted, err := m.retry(ctx, name)
		if acted {
			tried.note(name)
		}
		if err != nil {
			m.Log.Debug("could not take over a slot that stays on the upstream", slots.Field(name), zap.Error(err))
		}
	}
}

func retriable(record catalog.Slot) bool {
	stay := record.Stay
	return record.Phase == feedback.SlotUpstream && stay != nil && stay.Reason.Curable() && stay.Key != nil
}

// retry looks whether a slot's obstacle is gone, and then takes the step that feedback.AfterStay decides on. acted says
// that it has ended the slot's stream or begun its takeover.
func (m *Mover) retry(ctx context.Context, name protocol.SlotName) (acted bool, err error) {
	unlock := m.Slots.TryLock(name)
	if unlock == nil {
		return false, nil
	}
	defer unlock()
	ctx, cancel := context.WithTimeout(ctx, retryTimeout)
	defer cancel()
	record := m.Slots.Record(name)
	if !retriable(record) {
		return false, nil
	}
	// No tunnel can begin while the slot is locked. One that ends from here on has not recorded where it left the slot.
	key, client := *record.Stay.Key, m.Moves.Tunnel(name)
	original, err := m.foresee(ctx, name, key)
	if stays, is := errors.AsType[slots.StaysError](err); is {
		return false, m.Moves.ChangeStay(record, catalog.Stay{Stay: stays.Stay, Key: &key})
	}
	if err != nil {
		return false, err
	}
	switch feedback.AfterStay(client != nil, record.Namesake.Position, sightingOf(original)) {
	case feedback.StayReconnect:
		m.Log.Info("ending a tunnelled stream, since its slot can now be taken over", slots.Field(name))
		client.Terminate(errCanTakeOver)
		return true, nil
	case feedback.StayTakeOver:
		return true, m.TakeOverLogical(ctx, name, key, protocol.MaxLSN)
	case feedback.StayGiveUp:
		return false, m.Moves.ChangeStay(record, catalog.Stay{Stay: feedback.Stay{Reason: feedback.StayDirect}})
	default:
		return false, nil
	}
}

// foresee returns the slots.StaysError that a takeover would fail with, if any. It leaves the slot as it is.
func (m *Mover) foresee(
	ctx context.Context, name protocol.SlotName, key catalog.FeedKey,
) (original upstream.LogicalSlot, err error) {
	conn, err := m.Control.Logical(ctx, key)
	if upstream.Denied(err) {
		return original, slots.Stays(feedback.StayNoLogin, err)
	}
	if err != nil {
		return original, err
	}
	defer conn.Close()
	if original, err = conn.InspectLogicalSlot(name); err != nil {
		return original, err
	}
	if !original.Usable || original.Plugin != key.Plugin {
		return original, slots.Stays(feedback.StayUnusable, nil)
	}
	if err := checkPublications(conn.Conn, key); err != nil {
		return original, err
	}
	key.TwoPhaseAt = 0
	if original.TwoPhase {
		if key.TwoPhaseAt, err = twoPhaseSince(ctx, conn.Conn, original, m.Slots.Record(name)); err != nil {
			return original, err
		}
	}
	if healthy := m.Feeds.Healthy(key); len(healthy) > 0 && healthy[0].Cover().Start <= original.Confirmed {
		return original, nil
	}
	err = m.Creator.MakeRoom(ctx)
	if err == nil && !conn.Relay() { // A copy of a slot in an upstream relay takes none of the server's.
		err = conn.CheckFreeSlot()
	}
	if protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded {
		return original, slots.Stays(feedback.StayNoRoom, err)
	}
	return original, err
}
