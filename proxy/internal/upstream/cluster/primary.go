package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// surveyTimeout is how long a host has to say whether it is a primary.
	surveyTimeout = 3 * time.Second
	// SurveyInterval is how often each of the other hosts is asked whether it was promoted.
	SurveyInterval = 500 * time.Millisecond
)

var (
	errNoPrimaryYet error = protocol.Errorf(protocol.CannotConnectNow,
		"the relay has not found the primary among the upstream's hosts")
	errOtherPrimary error = protocol.Errorf(protocol.CannotConnectNow,
		"another of the upstream's hosts has become a primary")
)

// answer is what one of the upstream's hosts said of itself.
type answer struct {
	feedback.Host
	dialer   *upstream.Dialer
	timeline protocol.TimelineID
	err      error
}

// SeeksPrimary reports whether the upstream has several hosts, and the relay does not know which is the primary.
func (c *Cluster) SeeksPrimary() bool { return c.dialer.Follows() && !c.hasPrimary.Load() }

// OnPrimary calls run with the dialer aimed at the one primary among its hosts, and ends run's context if another
// primary appears. If there is a single host, or target_session_attrs chooses the host, it just calls run.
func (c *Cluster) OnPrimary(ctx context.Context, run func(context.Context) error) error {
	if !c.dialer.Follows() {
		return run(ctx)
	}
	primary, err := c.choosePrimary(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer cancel(nil)
	for _, host := range c.dialer.Hosts() {
		if host.Address() == primary.Address() {
			continue
		}
		watchers.Go(func() {
			promoted := c.awaitPromotion(ctx, host)
			if promoted {
				c.losePrimary()
				cancel(errOtherPrimary)
			}
		})
	}
	err = run(ctx)
	if errors.Is(context.Cause(ctx), errOtherPrimary) {
		return errOtherPrimary
	}
	return err
}

func (c *Cluster) losePrimary() {
	c.hasPrimary.Store(false)
	c.interrupted.Fire()
}

// choosePrimary asks all hosts at once, and aims the dialer at the primary if there is exactly one.
func (c *Cluster) choosePrimary(ctx context.Context) (*upstream.Dialer, error) {
	dialers := c.dialer.Hosts()
	answers, hosts := make([]answer, len(dialers)), make([]feedback.Host, len(dialers))
	var asking sync.WaitGroup
	for i, dialer := range dialers {
		asking.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
			defer cancel()
			conn, said := c.ask(ctx, dialer)
			answers[i], hosts[i] = said, said.Host
			if conn != nil {
				conn.Close()
			}
		})
	}
	asking.Wait()
	primaries := feedback.Primaries(hosts, c.Identity().SystemID)
	if len(primaries) != 1 {
		c.losePrimary()
		return nil, noSinglePrimary(answers, primaries)
	}
	primary := dialers[primaries[0]]
	changed := c.dialer.Choose(primary)
	if changed {
		c.log.Info("found the primary among the upstream's hosts", zap.String("address", primary.Address()))
	}
	c.hasPrimary.Store(true)
	c.NoteHistory(changed)
	return primary, nil
}

func noSinglePrimary(answers []answer, primaries []int) error {
	var texts []string
	if len(primaries) > 0 {
		for _, i := range primaries {
			texts = append(texts, fmt.Sprintf("%s on timeline %d", answers[i].dialer.Address(), answers[i].timeline))
		}
		return haltError{protocol.Errorf(protocol.CannotConnectNow,
			"more than one primary is in sight: %s", strings.Join(texts, ", and ")).
			WithDetail("Nothing is received or acknowledged meanwhile.").
			WithHint("Stop the one that should not be a primary.")}
	}
	for _, said := range answers {
		if upstream.Denied(said.err) {
			return said.err
		}
		text := said.dialer.Address() + " is a standby"
		if said.err != nil {
			text = fmt.Sprintf("%s: %v", said.dialer.Address(), said.err)
		}
		texts = append(texts, text)
	}
	return protocol.Errorf(protocol.CannotConnectNow, "none of the upstream's hosts is a primary").
		WithDetail("%s.", strings.Join(texts, "; ")).
		WithHint("The relay follows whichever is promoted. To stream from a standby, set target_session_attrs.")
}

// ask connects to a host, and asks for its identity and whether it is a primary. The connection is nil if the answer
// has an error.
func (c *Cluster) ask(ctx context.Context, dialer *upstream.Dialer) (*upstream.Conn, answer) {
	host := dialer
	if !c.config.Physical {
		host = host.To(upstream.Target{Mode: upstream.Logical})
	}
	conn, err := host.Dial(ctx, upstream.ForSurvey)
	if err != nil {
		return nil, answer{dialer: dialer, err: err}
	}
	identity, err := conn.Identify()
	if err == nil && conn.Standby() {
		var slot string
		slot, err = conn.Show(upstream.OwnSlotSetting)
		c.standbySlots.Store(host.Address(), protocol.SlotName(slot))
	}
	if err != nil {
		conn.Close()
		return nil, answer{dialer: dialer, err: err}
	}
	said := feedback.Host{SystemID: identity.SystemID, Primary: !conn.Standby()}
	return conn, answer{Host: said, dialer: dialer, timeline: identity.Timeline}
}

// awaitPromotion reports whether a host became a primary of this cluster before ctx ended.
func (c *Cluster) awaitPromotion(ctx context.Context, dialer *upstream.Dialer) bool {
	for notify.Pause(ctx, SurveyInterval, nil) {
		conn, said := c.ask(ctx, dialer)
		if conn == nil {
			continue
		}
		promoted := func() bool { return said.PrimaryOf(c.Identity().SystemID) }
		for said.err == nil && !promoted() && notify.Pause(ctx, SurveyInterval, nil) {
			var inRecovery string
			inRecovery, said.err = conn.Show("in_hot_standby")
			said.Primary = inRecovery == "off"
		}
		conn.Close()
		if promoted() {
			return true
		}
	}
	return false
}

// PromotedSlot returns the slot that a primary used while it was a standby, if any. Tools that promote a standby may
// clear its primary_slot_name, so the value from the last survey is used if the setting is empty.
func (c *Cluster) PromotedSlot(conn *upstream.Conn) protocol.SlotName {
	if conn.Standby() {
		return ""
	}
	if slot, _ := c.Setting(upstream.OwnSlotSetting); slot != "" {
		return protocol.SlotName(slot)
	}
	remembered, _ := c.standbySlots.Load(conn.Address())
	slot, _ := remembered.(protocol.SlotName)
	return slot
}
