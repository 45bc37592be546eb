//go:build torture

package torture

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/walrelay/walrelay/proxy/admin"
)

// noise is a transaction of 1 MB that does not compress, and that every tap gets.
const noise = `SELECT pg_logical_emit_message(true, 'noise', string_agg(sha512(i::text::bytea), ''))
	FROM generate_series(1, 16384) i`

// abandonedCard returns the fault in which two consumers stay away until their slots no longer fit into the first
// relay's spool. They stay away through the next rounds' faults too, and return at the audit. They
// are parked if the store is stalled, and otherwise served from the archive.
func (c *cluster) abandonedCard(stalled bool) card {
	target, gone := "served from the archive", c.isCold
	if stalled {
		target, gone = "at a full spool", func(g *guest) bool { return c.slotOf(g).Parked != nil }
	}
	inject := func(*rand.Rand) func() {
		standby, subscriber := c.abandon(false), c.abandon(true)
		if stalled {
			defer c.gateway.Stall()()
		}
		for !gone(standby) || !gone(subscriber) {
			c.primary().Exec(noise)
			end := c.mark()
			c.await(func() error {
				err := errors.Join(c.taps[0].reached(end), c.taps[1].reached(end))
				return unless(err == nil, "promise %s: %v", independence, err)
			})
		}
		return nil
	}
	return card{kind: "abandoned slots", target: target, holds: trunk | newSlots, probe: true, inject: inject}
}

// abandon has a new guest stream until the first relay has taken its slot over, and then stay away until an audit.
func (c *cluster) abandon(logical bool) *guest {
	c.guestsMade++
	staying, leave := context.WithCancel(c.ctx)
	away, back := context.WithCancel(c.ctx)
	beginning, goAway := context.WithCancel(c.ctx)
	defer goAway()
	g := &guest{
		tap: &tap{
			cluster: c, slot: fmt.Sprint("guest", c.guestsMade), path: consumerPath, logical: logical, archives: true,
		},
		leave: leave, back: back, gone: make(chan struct{}),
	}
	c.guests = append(c.guests, g)
	c.background.Go(func() {
		defer close(g.gone)
		g.create(c.primaryConninfo)
		g.run(beginning)
		<-away.Done()
		g.run(staying)
		g.drop()
	})
	c.await(func() error {
		return unless(c.slotOf(g).State == admin.Owned, "%s is not taken over", g.slot)
	})
	return g
}

// slotOf returns a guest's slot in the first relay, or the zero value.
func (c *cluster) slotOf(g *guest) admin.Slot {
	for _, slot := range c.first().Status().Slots {
		if string(slot.Name) == g.slot {
			return slot
		}
	}
	return admin.Slot{}
}
