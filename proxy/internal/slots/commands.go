package slots

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// lookTimeout is how long a command that works without the upstream waits for it.
const lookTimeout = 3 * time.Second

// Create makes a client's physical slot.
func (r *Registry) Create(ctx context.Context, client *Client, command protocol.CreateSlot) error {
	name := command.Name
	if !r.Config.Upstream.Physical {
		return cmp.Or(name.Validate(), ErrNotPhysical)
	}
	// PostgreSQL's tools name their temporary slots after our process IDs, which mean nothing upstream.
	generated := command.Temporary && strings.HasPrefix(string(name), "pg_")
	if err := r.claimName(ctx, name, !generated); err != nil {
		return err
	}

	s := &slot{Slot: spool.Slot{Name: name, Phase: spool.SlotOwned, InactiveSince: time.Now()}}
	if command.Temporary {
		s.owner = client
	}
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	if command.ReserveWAL {
		view := r.Spool.WAL().View()
		if !view.Started() {
			return errNoWAL
		}
		s.Flushed = view.End()
	}
	if err := r.change(func() error { return r.addLocked(s) }); err != nil {
		return err
	}
	if !command.Temporary {
		r.Log.Info("created a slot", slotField(name))
		r.AwaitMirror(ctx)
	}
	return nil
}

// claimName refuses a name that a new slot cannot have, also by a look at the upstream,
// and clears away a stale mark.
func (r *Registry) claimName(ctx context.Context, name protocol.SlotName, look bool) error {
	if err := name.Validate(); err != nil {
		return err
	}
	if r.Dialer.Owns(name) {
		return duplicate(name).WithDetail(ownSlotDetail)
	}
	if _, here := r.Find(name); !here && look && r.existsUpstream(ctx, name) {
		return duplicate(name).WithDetail("It is on the upstream. A consumer can stream from it through the relay.")
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return r.forgetMark(name)
}

func (r *Registry) addLocked(s *slot) error {
	switch {
	case r.slots[s.Name] != nil:
		return duplicate(s.Name)
	case len(r.slots) >= maxSlots:
		return protocol.Errorf(protocol.ConfigurationLimitExceeded, "all replication slots are in use").
			WithHint("A relay holds at most %d. Drop one, or add a relay.", maxSlots)
	}
	r.slots[s.Name] = s
	return nil
}

// existsUpstream is false if the upstream cannot tell in time.
func (r *Registry) existsUpstream(ctx context.Context, name protocol.SlotName) bool {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	info, err := r.inspect(ctx, name)
	return err == nil && info.Exists
}

func (r *Registry) inspect(ctx context.Context, name protocol.SlotName) (upstream.SlotInfo, error) {
	conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return upstream.SlotInfo{}, err
	}
	defer conn.Close()
	return conn.InspectSlot(ctx, name)
}

// Drop removes a slot, and its twin on the upstream if nothing else uses that. For a
// slot that the relay does not have it returns ErrNotHere.
func (r *Registry) Drop(ctx context.Context, client *Client, command protocol.DropSlot) error {
	err := r.drop(ctx, dropper{client: client, actor: client.actor()}, command)
	if err == nil {
		r.AwaitMirror(ctx)
	}
	return err
}

// DropAsOperator is Drop. With purge the slot cannot be restored.
func (r *Registry) DropAsOperator(ctx context.Context, actor audit.Actor, name protocol.SlotName, purge bool) error {
	return r.drop(ctx, dropper{actor: actor, purge: purge}, protocol.DropSlot{Name: name})
}

// dropper is who drops a slot.
type dropper struct {
	// client is nil for an operator.
	client *Client
	actor  audit.Actor
	purge  bool
}

func (r *Registry) drop(ctx context.Context, by dropper, command protocol.DropSlot) error {
	if r.Dialer.Owns(command.Name) {
		return ownSlot(command.Name)
	}
	for {
		idle, err := r.tryDrop(ctx, by, command.Name)
		if record, _ := r.record(command.Name); errors.Is(err, ErrNotHere) && record.Phase == spool.SlotDropping {
			return Missing(command.Name)
		}
		if idle == nil || !command.Wait {
			return err
		}
		select {
		case <-idle:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// tryDrop returns a channel along with the error if the slot is in use.
func (r *Registry) tryDrop(ctx context.Context, by dropper, name protocol.SlotName) (idle <-chan struct{}, err error) {
	client := by.client
	// A slot that is not here may be on its way.
	record, _ := r.record(name)
	moving := record.Phase != spool.SlotOwned || record.Logical != nil
	if moving {
		if err := r.moving.Acquire(ctx, 1); err != nil {
			return nil, context.Cause(ctx)
		}
		defer r.moving.Release(1)
		defer r.moveWake.Raise()
	}
	err = r.remove(name, func(s *slot) error {
		if user := s.user(client); user != nil {
			idle = s.idle.Next()
			return active(name, user)
		}
		if s.Phase == spool.SlotDropping || s.Phase == spool.SlotUpstream && client == nil {
			return ErrNotHere
		}
		if !moving && s.Phase != spool.SlotOwned {
			return protocol.Errorf(protocol.ObjectInUse, "replication slot %q has just begun to move to the upstream", name).WithHint("Try again.")
		}
		r.noteDropLocked(s, by)
		if record = s.Slot; s.Phase == spool.SlotOwned || s.Phase.Mark() {
			return nil
		}
		s.Phase = spool.SlotDropping
		r.forgetClaimLocked(s)
		return errHasTwin
	})
	if errors.Is(err, errHasTwin) {
		r.changed.Raise()
		if err = r.Store(); err == nil {
			ctx, cancel := context.WithTimeout(ctx, lookTimeout)
			defer cancel()
			r.step(ctx, name)
		}
	}
	switch {
	case err != nil:
		return idle, err
	// To a client a mark is no slot. An operator drops the mark of a release.
	case record.Phase.Mark() && client != nil:
		return nil, ErrNotHere
	}
	if moving { // So its feed cannot have been retired yet.
		err = r.linger(name)
	}
	return nil, err
}

func (r *Registry) noteDropLocked(s *slot, by dropper) {
	if s.owner != nil || s.Phase.Mark() {
		return
	}
	if s.Logical != nil { // A dropped slot keeps only the feed of its present route going.
		r.rerouteLocked(s, func(next *spool.Subscription) { next.Spares = nil })
	}
	if by.purge || !r.rememberLocked(s.Slot) {
		r.recordLocked(by.actor.Entry(s.Name, audit.Drop, "dropped the slot for good"))
	} else {
		r.recordLocked(by.actor.Entry(s.Name, audit.Drop, "dropped the slot at %s", max(s.Flushed, s.Replayed)))
	}
}

var errHasTwin = errors.New("the slot's twin must be dropped first")

// remove deletes a slot durably, unless allow, which runs under the lock, objects.
func (r *Registry) remove(name protocol.SlotName, allow func(*slot) error) error {
	r.storeMu.Lock()
	defer r.storeMu.Unlock()
	r.mu.Lock()
	s, err := r.slots[name], ErrNotHere
	if s != nil {
		err = allow(s)
	}
	if err == nil {
		r.deleteLocked(s)
	}
	r.mu.Unlock()
	if err != nil || s.owner != nil {
		return err
	}
	return r.storeWith(name)
}

// DropTemporary removes a client's temporary slots. None may be streaming.
func (r *Registry) DropTemporary(client *Client) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.slots {
		if s.owner == client {
			r.deleteLocked(s)
		}
	}
}

func (r *Registry) deleteLocked(s *slot) {
	delete(r.slots, s.Name)
	s.idle.Fire()
	r.tellFeedsLocked(s)
	r.changed.Raise()
}
