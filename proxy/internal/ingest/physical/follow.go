package physical

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// surveyTimeout is how long a host has to say what it is.
	surveyTimeout = 3 * time.Second
	// surveyInterval is how often each of the other hosts is asked whether it was promoted.
	surveyInterval = 500 * time.Millisecond
)

var (
	errNotChosen    error = protocol.Errorf(protocol.CannotConnectNow, "the relay has not found the primary among the upstream's hosts")
	errOtherPrimary error = protocol.Errorf(protocol.CannotConnectNow, "another of the upstream's hosts has become a primary")
)

// sighting is what one of the upstream's hosts said of itself.
type sighting struct {
	host     *upstream.Dialer
	identity upstream.Identity
	standby  bool
	err      error
}

// onPrimary calls run with the dialer aimed at the one primary among its hosts, and ends
// run's context if another appears. With a single host, or one of the user's choosing, it just calls run.
func (r *Receiver) onPrimary(ctx context.Context, run func(context.Context) error) error {
	if !r.Dialer.Follows() {
		return run(ctx)
	}
	primary, err := r.choose(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer cancel(nil)
	for _, host := range r.Dialer.Hosts() {
		if host.Address() != primary.Address() {
			watchers.Go(func() {
				if r.awaitPromotion(ctx, host) {
					r.chosen.Store(false)
					r.interrupted.Fire()
					cancel(errOtherPrimary)
				}
			})
		}
	}
	if err = run(ctx); errors.Is(context.Cause(ctx), errOtherPrimary) {
		return errOtherPrimary
	}
	return err
}

// choose asks all hosts at once. One of another cluster counts only if there is no other, so that the check names it.
func (r *Receiver) choose(ctx context.Context) (*upstream.Dialer, error) {
	hosts := r.Dialer.Hosts()
	sightings := make([]sighting, len(hosts))
	var asking sync.WaitGroup
	for i, host := range hosts {
		asking.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
			defer cancel()
			conn, s := r.visit(ctx, host)
			if sightings[i] = s; conn != nil {
				conn.Close()
			}
		})
	}
	asking.Wait()
	primaries := slices.DeleteFunc(slices.Clone(sightings), func(s sighting) bool { return s.err != nil || s.standby })
	if ours := slices.DeleteFunc(slices.Clone(primaries), r.foreign); len(ours) > 0 {
		primaries = ours
	}
	if len(primaries) != 1 {
		r.chosen.Store(false)
		r.interrupted.Fire()
		return nil, noSinglePrimary(sightings, primaries)
	}
	primary := primaries[0].host
	if r.Dialer.Choose(primary) {
		r.Log.Info("found the primary among the upstream's hosts", zap.String("address", primary.Address()))
		r.interrupted.Fire()
	}
	r.chosen.Store(true)
	r.progressed.Fire()
	return primary, nil
}

func (r *Receiver) foreign(s sighting) bool {
	ours := r.Identity().SystemID
	return ours != 0 && s.identity.SystemID != ours
}

func noSinglePrimary(all, primaries []sighting) error {
	var texts []string
	if len(primaries) > 0 {
		for _, s := range primaries {
			texts = append(texts, fmt.Sprintf("%s on timeline %d", s.host.Address(), s.identity.Timeline))
		}
		return haltError{protocol.Errorf(protocol.CannotConnectNow, "more than one primary is in sight: %s", strings.Join(texts, ", and ")).
			WithDetail("Nothing is received or acknowledged meanwhile.").WithHint("Stop the one that should not be a primary.")}
	}
	for _, s := range all {
		if upstream.Denied(s.err) {
			return s.err
		}
		text := s.host.Address() + " is a standby"
		if s.err != nil {
			text = fmt.Sprintf("%s: %v", s.host.Address(), s.err)
		}
		texts = append(texts, text)
	}
	return protocol.Errorf(protocol.CannotConnectNow, "none of the upstream's hosts is a primary").WithDetail("%s.", strings.Join(texts, "; ")).
		WithHint("The relay follows whichever is promoted. To stream from a standby, set target_session_attrs.")
}

// visit returns no connection after an error.
func (r *Receiver) visit(ctx context.Context, host *upstream.Dialer) (*upstream.Conn, sighting) {
	s := sighting{host: host}
	if !r.Config.Physical {
		host = host.To(upstream.Target{Mode: upstream.Logical})
	}
	conn, err := host.Dial(ctx, upstream.ForSurvey)
	if err == nil {
		s.identity, err = conn.Identify()
		if s.standby = conn.Standby(); err == nil && s.standby {
			var slot string
			slot, err = conn.Show(upstream.OwnSlotSetting)
			r.standbySlots.Store(host.Address(), protocol.SlotName(slot))
		}
		if err != nil {
			conn.Close()
		}
	}
	if s.err = err; err != nil {
		return nil, s
	}
	return conn, s
}

// awaitPromotion reports whether a host became a primary of this cluster before ctx ended.
func (r *Receiver) awaitPromotion(ctx context.Context, host *upstream.Dialer) bool {
	nap := func() bool { return notify.Pause(ctx, surveyInterval, nil) }
	for nap() {
		conn, s := r.visit(ctx, host)
		if conn == nil {
			continue
		}
		for s.err == nil && (s.standby || r.foreign(s)) && nap() {
			var value string
			value, s.err = conn.Show("in_hot_standby")
			s.standby = value != "off"
		}
		if conn.Close(); s.err == nil && !s.standby && !r.foreign(s) {
			return true
		}
	}
	return false
}

// promotedSlot returns the slot that a primary used while it was a standby, if any. Tools
// that promote may clear the setting, so the last survey counts too.
func (r *Receiver) promotedSlot(conn *upstream.Conn) protocol.SlotName {
	if conn.Standby() {
		return ""
	}
	if slot, _ := r.Setting(upstream.OwnSlotSetting); slot != "" {
		return protocol.SlotName(slot)
	}
	remembered, _ := r.standbySlots.Load(conn.Address())
	slot, _ := remembered.(protocol.SlotName)
	return slot
}

// track tells the slots and the feeds of the history that the upstream has just shown.
func (r *Receiver) track(conn *upstream.Conn, history protocol.History) error {
	changed, err := r.Claims.Track(history, r.promotedSlot(conn))
	if changed {
		r.interrupted.Fire()
	}
	r.progressed.Fire()
	return err
}

// refuseOwnConsumer keeps the relay from streaming in a circle, in which no WAL arrives and an xmin holds itself.
func (r *Receiver) refuseOwnConsumer(conn *upstream.Conn) error {
	if slot, _ := r.Setting(upstream.OwnSlotSetting); conn.Standby() && r.Claims.Serves(protocol.SlotName(slot)) {
		return protocol.Errorf(protocol.CannotConnectNow, "the upstream is a standby that streams from this relay, on the slot %q", slot).
			WithHint("Point the relay at the primary, or promote that standby. If it no longer streams from here, drop that slot.")
	}
	return nil
}

// Admit says whether a feed may stream from a server on that timeline now. The receiver
// follows a promotion first, since the slots' positions must lie on the feed's timeline.
func (r *Receiver) Admit(timeline protocol.TimelineID) error {
	ours := r.record.Load().Timeline
	if view := r.wal.View(); r.Config.Physical && view.Started() {
		ours = view.History().Tip()
	}
	switch {
	case r.Dialer.Follows() && !r.chosen.Load():
		return errNotChosen
	case !r.Tenure.Marked():
		return errNotReached
	case timeline > ours:
		r.lookSoon.Fire()
		return protocol.Errorf(protocol.CannotConnectNow, "the relay has not followed the upstream to timeline %d yet", timeline)
	}
	return nil
}

// Interrupted is closed when streams from the upstream must end, since it may be another server or timeline now.
func (r *Receiver) Interrupted() <-chan struct{} { return r.interrupted.Next() }

// Progressed is closed when Admit may have changed its mind.
func (r *Receiver) Progressed() <-chan struct{} { return r.progressed.Next() }
