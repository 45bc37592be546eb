package control

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/ops/check"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
)

const (
	// So that the log has each problem even if nobody asks, the relay takes a status after restFactor times as long as the
	// last one took, within minWatchInterval and maxWatchInterval.
	minWatchInterval, maxWatchInterval = 2 * time.Second, time.Minute
	restFactor                         = 500
	// inspectionInterval is how often the relay inspects its set-up, as walrelay check does. It is also the time limit.
	inspectionInterval = time.Minute
	// maxInspections is how often one is tried while the relay's upstream slots keep changing.
	maxInspections = 3
)

// inspectable is the admin server of a first relay or of a mirror.
type inspectable interface {
	Status() (admin.Status, error)
	// subject returns what an inspection of the set-up looks at.
	subject(status *admin.Status) check.Subject
}

// judge completes the facts with those that a first relay and a mirror have in common, and puts the problems into their
// status. facts.Now must be no later than any of the facts.
func (h *Host) judge(facts problems.Facts) {
	facts.PasswordFiles = problems.StatPasswordFiles(h.PasswordFiles())
	facts.Standstills = h.standstills.Observe(facts.Now, facts.Status)
	if last := h.inspection.Load(); last != nil {
		facts.Inspection = *last
	}
	facts.Status.Problems = problems.Judge(facts)
	h.Journal.Note(facts.Now, facts.Status.Problems)
}

// inspect inspects the set-up, and returns the report of walrelay check. The findings count as problems until the next
// inspection.
func (h *Host) inspect(ctx context.Context, relay inspectable) (admin.Report, error) {
	inspection, err := inspectSteadily(ctx, relay)
	if err != nil {
		return admin.Report{}, err
	}
	h.inspection.Store(&inspection)
	status, err := relay.Status()
	report := problems.Report(inspection, status.Problems)
	report.ByRelay = true
	return report, err
}

// inspectSteadily inspects again if the relay has made or dropped an upstream slot meanwhile. That slot would otherwise
// be listed as left over, or as missing.
func inspectSteadily(ctx context.Context, relay inspectable) (inspection problems.Inspection, err error) {
	before, err := relay.Status()
	for attempt := 0; attempt < maxInspections && err == nil; attempt++ {
		inspection = check.Inspect(ctx, relay.subject(&before))
		var after admin.Status
		after, err = relay.Status()
		if slices.Equal(ownUpstreamSlots(before), ownUpstreamSlots(after)) {
			break
		}
		before = after
	}
	return inspection, cmp.Or(ctx.Err(), err)
}

// ownUpstreamSlots returns the upstream slots of a relay's feeds and parked slots.
func ownUpstreamSlots(status admin.Status) (names []protocol.SlotName) {
	names = slices.Clone(status.Upstream.Leftovers)
	for _, feed := range status.Feeds {
		names = append(names, feed.Name)
	}
	for _, slot := range status.Slots {
		if slot.Parked != nil {
			names = append(names, slot.Parked.UpstreamSlot)
		}
	}
	return names
}

// watch keeps the list of problems and the log up to date, until stop is called or ctx ends.
func (h *Host) watch(ctx context.Context, relay inspectable) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for pause := minWatchInterval; notify.Pause(ctx, pause, nil); {
			began := time.Now()
			_, _ = relay.Status() // Whoever asks for the status gets its error.
			pause = min(max(restFactor*time.Since(began), minWatchInterval), maxWatchInterval)
		}
	})
	running.Go(func() {
		for notify.Pause(ctx, inspectionInterval, nil) {
			// In an outage the last findings stand, since an inspection would find only the outage.
			if status, err := relay.Status(); err == nil && status.Upstream.State != "connecting" {
				limited, cancel := context.WithTimeout(ctx, inspectionInterval)
				_, _ = h.inspect(limited, relay)
				cancel()
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// facts gathers what only a first relay knows, beside its status.
func (s *Server) facts(now time.Time, status *admin.Status) problems.Facts {
	settings, _ := s.Settings()
	facts := problems.Facts{
		Now: now, Status: status, StaleRoles: s.Logins.StaleRoles(), MissingRules: s.Slots.Rules().Kept,
		Retain: settings.Reach(), TrimmedUntil: s.Retention.TrimmedUntil(),
	}
	for _, name := range settings.Upstream.AckSlots {
		if _, found := s.Slots.Find(name); !found {
			facts.AbsentAckSlots = append(facts.AbsentAckSlots, name)
		}
	}
	for _, request := range s.Slots.MissingSlots() {
		facts.MissingSlots = append(facts.MissingSlots,
			problems.MissingSlot{Name: request.Name, Consumer: request.Client.String(), At: request.At})
	}
	return facts
}
