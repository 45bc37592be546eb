package resync

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// watchInterval is how often the relay looks for slots that it is to resync by itself.
const watchInterval = time.Second

// Run resyncs the broken slots whose rules ask for that, until ctx ends.
func (r *Runner) Run(ctx context.Context) {
	w := watch{Runner: r, running: map[protocol.SlotName]time.Time{}, ended: make(chan protocol.SlotName)}
	ticks := time.NewTicker(watchInterval)
	defer ticks.Stop()
	for ctx.Err() == nil {
		select {
		case name := <-w.ended:
			delete(w.running, name)
			w.paces[name] = feedback.ResyncPace{Started: r.lastStart(name), Tried: time.Now()}
		case <-ticks.C:
			w.look(ctx)
		case <-ctx.Done():
		}
	}
	for range w.running {
		<-w.ended
	}
}

// watch is the state of Run.
type watch struct {
	*Runner
	// paces are those of the slots that were broken at the last look.
	paces map[protocol.SlotName]feedback.ResyncPace
	// running has when each resync began that has yet to send its slot's name to ended.
	running map[protocol.SlotName]time.Time
	ended   chan protocol.SlotName
}

// look starts the resyncs that are due.
func (w *watch) look(ctx context.Context) {
	settings := w.Config()
	if !settings.AnyResyncs() {
		return
	}
	broken := map[protocol.SlotName]feedback.ResyncPace{}
	for _, info := range w.Slots.List() {
		cause := breakOf(info)
		if info.Logical == nil || cause == "" || !settings.RuleFor(info.Name).ResyncOnBreak {
			w.noteFailure(info.Name, nil)
			continue
		}
		pace, known := w.paces[info.Name]
		if !known {
			pace.Started = w.lastStart(info.Name)
		}
		broken[info.Name] = pace
		_, running := w.running[info.Name]
		switch due := pace.Due(info.Resyncing, time.Now()); {
		case running:
		case !due && !known:
			w.noteFailure(info.Name, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"it broke again within %s of the last one, and waits for that long", admin.Duration(feedback.ResyncInterval)))
		case due && w.Cluster.Reached() && w.idle(info.Name) &&
			feedback.RoomForResync(slices.Collect(maps.Values(w.running)), time.Now()):
			w.running[info.Name] = time.Now()
			go func() {
				w.resyncBroken(ctx, info.Name, cause)
				w.ended <- info.Name
			}()
		}
	}
	w.paces = broken
}

// idle reports whether no operator is comparing or resyncing a slot just now.
func (r *Runner) idle(name protocol.SlotName) bool {
	unlock := r.busy.TryLock(name)
	if unlock != nil {
		unlock()
	}
	return unlock != nil
}

// lastStart returns when the relay last began to resync a slot by itself, by the audit log.
func (r *Runner) lastStart(name protocol.SlotName) time.Time {
	entry, err := r.Catalog.LastAudit(func(e catalog.AuditEntry) bool {
		return e.Slot == name && e.Who == audit.Relay.Who && strings.HasPrefix(e.What, began)
	})
	if err != nil {
		return time.Now()
	}
	return entry.Time
}

func (r *Runner) resyncBroken(ctx context.Context, name protocol.SlotName, cause string) {
	log := r.Log.With(slots.Field(name))
	log.Warn("resyncing a subscriber, as its slot's rule asks", zap.String("cause", cause))
	_, err := r.Resync(ctx, audit.Relay, name, admin.ResyncRequest{}, func(p admin.CompareProgress) {
		log.Debug("resyncing", zap.String("step", p.Text))
	})
	if err != nil && ctx.Err() == nil {
		r.noteFailure(name, protocol.Describe(err))
	}
}

func (r *Runner) noteFailure(name protocol.SlotName, failure *protocol.Error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.failures, name)
	if failure == nil {
		return
	}
	if r.failures == nil {
		r.failures = map[protocol.SlotName]*protocol.Error{}
	}
	r.failures[name] = failure
}

// Failure says why the relay has not resynced a broken slot although its rule asks for that, or returns nil.
func (r *Runner) Failure(name protocol.SlotName) *protocol.Error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failures[name]
}
