package resync

import (
	"context"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// watchInterval is how often the relay looks for slots that it is to resync by itself.
const watchInterval = time.Second

// Run resyncs the broken slots whose rules ask for that, one at a time, until ctx ends.
func (r *Runner) Run(ctx context.Context) {
	paces := map[protocol.SlotName]feedback.ResyncPace{}
	for notify.Pause(ctx, watchInterval, nil) {
		settings := r.Config()
		if !settings.AnyResyncs() {
			continue
		}
		broken := map[protocol.SlotName]feedback.ResyncPace{}
		for _, info := range r.Slots.List() {
			cause := breakOf(info)
			if info.Logical == nil || cause == "" || !settings.RuleFor(info.Name).ResyncOnBreak {
				r.noteFailure(info.Name, nil)
				continue
			}
			pace, known := paces[info.Name]
			if !known {
				pace.Started = r.lastStart(info.Name)
			}
			if r.Cluster.Reached() && r.idle(info.Name) && pace.Due(info.Resyncing, time.Now()) {
				r.resyncBroken(ctx, info.Name, cause)
				pace = feedback.ResyncPace{Started: r.lastStart(info.Name), Tried: time.Now()}
			} else if !known && !pace.Due(info.Resyncing, time.Now()) {
				r.noteFailure(info.Name, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
					"it broke again within %s of the last one, and waits for that long", admin.Duration(feedback.ResyncInterval)))
			}
			broken[info.Name] = pace
		}
		paces = broken
	}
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
