//go:build torture

package torture

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// guest is a tap whose slot is created, taken over and dropped in the midst of other faults.
type guest struct {
	*tap
	// brief says that the guest leaves by itself after a moment. Any other guest stays until an audit calls leave.
	brief bool
	leave context.CancelFunc
	gone  chan struct{}
}

func (c *cluster) guestCard(logical, brief bool) card {
	target := map[bool]string{false: "physical", true: "logical"}[logical] +
		map[bool]string{false: ", until the audit", true: ", briefly"}[brief]
	return card{kind: "slot", target: target, holds: newSlots, inject: func(random *rand.Rand) func() {
		c.guestsMade++
		path := []parts{consumerPath, tierConsumerPath}[random.IntN(2)]
		creator := []func() string{c.primaryConninfo, func() string { return c.conninfo(path) }}[random.IntN(2)]
		stay := time.Duration(random.Int64N(int64(maxHold)))
		staying, leave := context.WithCancel(c.ctx)
		g := &guest{
			tap:   &tap{cluster: c, slot: fmt.Sprint("guest", c.guestsMade), path: path, logical: logical},
			brief: brief, leave: leave, gone: make(chan struct{}),
		}
		c.guests = append(c.guests, g)
		c.background.Go(func() {
			defer close(g.gone)
			g.create(creator)
			if brief {
				time.AfterFunc(stay, leave)
			}
			g.run(staying)
			g.drop()
		})
		return nil
	}}
}

// drop drops the guest's slot through a relay. It believes a relay that says the slot does not exist, so a
// slot that is left behind shows in the audit.
func (g *guest) drop() {
	retry(g.ctx, func() error {
		_, err := ask(g.ctx, g.conninfo(g.path)+" replication=database", "DROP_REPLICATION_SLOT "+g.slot)
		g.update(func() { g.problem = err })
		if sqlState(err) == "42704" {
			return nil
		}
		return err
	})
}

func (c *cluster) allTaps() []*tap {
	all := slices.Clone(c.taps)
	for _, g := range c.guests {
		all = append(all, g.tap)
	}
	return all
}

// stayingTaps returns the taps that an audit waits for: all but the brief guests.
func (c *cluster) stayingTaps() []*tap {
	all := slices.Clone(c.taps)
	for _, g := range c.guests {
		if !g.brief {
			all = append(all, g.tap)
		}
	}
	return all
}

// dismissGuests has every guest drop its slot, and checks the last changes that the guests got.
func (c *cluster) dismissGuests() {
	for _, g := range c.guests {
		g.leave()
	}
	for _, g := range c.guests {
		c.await(func() error {
			select {
			case <-g.gone:
				return nil
			default:
				_, problem := g.state()
				return fmt.Errorf("%s has not dropped its slot: %w", g.slot, problem)
			}
		})
	}
	c.compareChanges()
	c.guests = nil
}
