package failover

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const notPassed = "the slot on the primary has not passed its copy, and does so only as its consumer gets on"

// pass is one cycle's work on a standby's slots.
type pass struct {
	*standby
	ctx     context.Context
	server  upstream.Server
	sources upstream.ServerSlots
	busy    map[protocol.SlotName]bool
	tenures map[protocol.SlotName]feedback.Tenure

	// awaited are the slots that need the primary to log its running transactions before they can get further.
	awaited map[protocol.SlotName]bool
	// seeded are the databases whose seed is needed.
	seeded map[string]bool
	// created counts the slots that this pass has begun to create.
	created int
	// moving says that there is more to do soon.
	moving bool
}

func (p *pass) run() (states []admin.SyncedSlot, err error) {
	p.awaited, p.seeded, states = map[protocol.SlotName]bool{}, map[string]bool{}, []admin.SyncedSlot{}
	for name, source := range p.sources {
		if p.selects(source, p.server) && p.tenures[name] == "" {
			p.tenures[name] = feedback.Wanted
		}
	}
	for name, kept := range p.server.Slots {
		// A slot with one of the relay's own names counts as created by the relay, however it got to the standby.
		// A former primary may have one that kept a parked slot's WAL. That has no source, and so is dropped.
		if p.relay.Dialer.Owns(name) && p.selects(kept, p.server) || p.relay.Dialer.IsParkingSlot(name) {
			p.tenures[name] = feedback.Created
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p.tenures)) {
		source, kept := p.sources[name], p.server.Slots[name]
		if !p.selects(source, p.server) {
			source = feedback.ServerSlot{}
		}
		if p.isFeedSlot(name) { // A feed makes the copy two-phase by itself, and copes with its late PREPAREs.
			source.TwoPhase = false
		}
		if protocol.CodeOf(p.jobs.failure(name)) == protocol.DuplicateObject && kept.Name != "" {
			p.tenures[name] = feedback.Wanted // Somebody else created the slot first, so it is not the relay's.
		}
		plan, planErr := p.tend(name, source, kept)
		err = cmp.Or(err, planErr)
		if plan.Step == feedback.Forget {
			delete(p.tenures, name)
			continue
		}
		if failure := p.jobs.failure(name); failure != nil && plan.Step != feedback.Rest {
			plan.State, plan.Note = feedback.SyncBlocked, protocol.Describe(failure).Message
		}
		states = append(states, admin.SyncedSlot{
			Name: name, Database: cmp.Or(source.Database, kept.Database),
			State: string(plan.State), Note: plan.Note, LSN: kept.Position,
		})
	}
	p.jobs.keepSeeds(p.seeded)
	storeErr := p.store(p.tenures, false)
	return states, cmp.Or(err, storeErr)
}

// tend plans a slot's next step, and takes it if it can. source is the slot on the primary, and kept is the slot of
// that name on the standby. Either is zero if there is none.
func (p *pass) tend(name protocol.SlotName, source, kept feedback.ServerSlot) (feedback.SyncPlan, error) {
	plan := feedback.PlanSync(source, kept, p.tenures[name], p.server.Replayed)
	logical := cmp.Or(source.Database, kept.Database) != ""
	switch {
	case p.busy[name]:
		p.seeded[source.Database] = p.seeded[source.Database] || kept.Name == ""
		p.moving = true
		if plan.Step == feedback.Forget || kept.Active && plan.State == feedback.SyncBlocked {
			return feedback.SyncPlan{State: feedback.SyncState(p.lastState(name))}, nil
		}
		return plan, nil
	case plan.Step == feedback.Forget:
		return plan, nil
	case p.server.Native && (kept.Synced || source.Failover):
		return p.watchNative(source, kept), nil
		// If the primary has lost a feed's slot, this copy may be the last.
	case source.Name == "" && p.isFeedSlot(name):
		return feedback.SyncPlan{State: feedback.SyncBlocked, Note: "the primary no longer has the slot"}, nil
	case logical && !p.canTake(plan.Step, name):
		return carriedOver(source, kept, p.pulls()), nil
	case !p.pulls() && plan.Step == feedback.CreateCopy:
		return feedback.SyncPlan{Step: feedback.Forget}, nil
	}
	return p.take(plan, source, kept)
}

// canTake reports whether the relay can take a step with a logical slot on the standby.
//
// Before PostgreSQL 16 a standby cannot create such a slot. It can advance and drop one, and a former primary has the
// relay's own, which would otherwise hold its WAL for ever.
func (p *pass) canTake(step feedback.SyncStep, name protocol.SlotName) bool {
	switch {
	case !p.pulls():
		return false
	case step == feedback.CreateCopy:
		return p.server.Major >= 16 && p.server.Logical
	}
	return p.server.Major >= 16 || p.relay.Dialer.Owns(name)
}

// isFeedSlot reports whether a feed that the relay receives has that upstream slot.
func (p *pass) isFeedSlot(name protocol.SlotName) bool {
	return slices.ContainsFunc(p.relay.Feeds.Receiving(), func(f *feeds.Feed) bool { return f.Slot == name })
}

// take starts the job that a plan asks for.
func (p *pass) take(plan feedback.SyncPlan, source, kept feedback.ServerSlot) (feedback.SyncPlan, error) {
	switch name := kept.Name; plan.Step {
	case feedback.CreateCopy:
		return p.create(plan, source)
	case feedback.AdvanceCopy:
		p.moving = true
		p.jobs.startIn(p.ctx, name, kept.Database, func(ctx context.Context, conn *upstream.Conn) error {
			return conn.AdvanceCopy(ctx, name, plan.To)
		})
	case feedback.ClearXmins:
		p.jobs.start(p.ctx, name, func(ctx context.Context) error { return p.dialer.ClearXmins(ctx, name) })
	case feedback.DropCopy:
		p.drop(kept, plan.Note)
	default:
	}
	return plan, nil
}

func (p *pass) lastState(name protocol.SlotName) string {
	for _, slot := range p.status.Load().Slots {
		if slot.Name == name {
			return slot.State
		}
	}
	return string(feedback.SyncWaiting)
}

func (p *pass) drop(kept feedback.ServerSlot, why string) {
	started := p.jobs.startIn(p.ctx, kept.Name, "", func(ctx context.Context, conn *upstream.Conn) error {
		return conn.DropCopy(ctx, kept.Name)
	})
	if started {
		p.log.Warn("dropping a slot's copy", zap.String("slot", string(kept.Name)), zap.String("cause", why))
	}
}

// watchNative returns the state of a slot that the standby's own slot sync worker keeps.
func (p *pass) watchNative(source, kept feedback.ServerSlot) feedback.SyncPlan {
	waiting := feedback.SyncPlan{
		State: feedback.SyncWaiting,
		Note: "the standby's own worker has not made it persistent; " +
			"that takes a dbname in primary_conninfo, and on a cascaded standby sync_replication_slots must be off",
	}
	switch {
	case kept.Name != "" && !kept.Synced && p.tenures[kept.Name] == feedback.Created:
		p.drop(kept, "it is from before the standby's own worker kept it, and is in its way")
	case kept.Name != "" && !kept.Synced:
		const note = "the standby has a slot of this name that is not synchronized; drop it there"
		return feedback.SyncPlan{State: feedback.SyncBlocked, Note: note}
	case source.Invalidated:
		return feedback.SyncPlan{State: feedback.SyncBlocked, Note: "the slot on the primary was invalidated"}
	case kept.Name != "" && !kept.Temporary && !kept.Invalidated:
		return feedback.SyncPlan{State: feedback.SyncReady}
	}
	if source.Active {
		p.awaited[source.Name] = true
	}
	return waiting
}

// carriedOver returns the state of a logical slot that the relay cannot create or advance on the standby, although
// another tool may. wanted says that the relay would if it could.
func carriedOver(source, kept feedback.ServerSlot, wanted bool) feedback.SyncPlan {
	switch {
	case source.Name == "":
		return feedback.SyncPlan{Step: feedback.Forget}
	case kept.Name != "" && !kept.Invalidated && kept.Position <= source.Position:
		return feedback.SyncPlan{State: feedback.SyncReady, Note: "the relay does not advance it"}
	case wanted:
		return feedback.SyncPlan{State: feedback.SyncBlocked, Note: "the standby cannot keep it"}
	}
	return feedback.SyncPlan{
		State: feedback.SyncBlocked,
		Note: "nothing copies it there; turn on failover.copy_slots or sync_replication_slots, " +
			"or make it permanent in Patroni",
	}
}

// create takes the next step towards a new copy. For a logical slot it first creates a seed, and then waits for the
// source to pass that seed.
func (p *pass) create(plan feedback.SyncPlan, source feedback.ServerSlot) (feedback.SyncPlan, error) {
	seed, begun := p.jobs.seed(source.Database)
	needed := 1
	if source.Database != "" && !begun {
		needed = 2
	}
	p.seeded[source.Database] = true
	if len(p.server.Slots)+p.created+needed > p.server.MaxSlots {
		note := fmt.Sprintf("the standby has too few free slots; raise max_replication_slots from %d", p.server.MaxSlots)
		return feedback.SyncPlan{State: feedback.SyncBlocked, Note: note}, nil
	}
	// A new physical slot begins at the standby's last restartpoint, so its source must have passed that. The relay's
	// own slot need not wait: any WAL that its copy keeps is of use.
	if source.Database == "" && source.Position < p.server.Redo && !p.relay.Dialer.Owns(source.Name) {
		plan.Note = notPassed
		return plan, nil
	}
	if source.Database != "" {
		switch standing := p.server.Slots[seed]; {
		case standing.Invalidated:
			p.seeded[source.Database], p.moving = false, true
			return plan, nil
		case standing.Position == 0:
			p.awaited[source.Name] = true
			if !begun {
				p.created++
				p.jobs.plant(p.ctx, source.Database, p.relay.Dialer.Name())
			}
			if err := p.jobs.seedFailure(source.Database); err != nil {
				return feedback.SyncPlan{State: feedback.SyncBlocked, Note: protocol.Describe(err).Message}, nil
			}
			plan.Note = "its copy waits for the transactions that are running on the primary"
			return plan, nil
		case !source.Passed(standing):
			plan.Note = notPassed
			if source.Active {
				p.awaited[source.Name] = true
			}
			return plan, nil
		}
	}
	// The tenure is stored before the copy is made, so that after a crash the copy is known to be the relay's.
	p.tenures[source.Name] = feedback.Created
	if err := p.store(p.tenures, false); err != nil {
		return plan, err
	}
	p.created++
	p.jobs.startIn(p.ctx, source.Name, source.Database, func(ctx context.Context, conn *upstream.Conn) error {
		return conn.CreateCopy(ctx, source, seed)
	})
	return plan, nil
}
