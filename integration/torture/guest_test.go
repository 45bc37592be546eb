//go:build torture

package torture

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// maxAbsence is how long the guest of an adopted slot may stay away. That is beyond the margin.
const maxAbsence = 8 * time.Second

// guest is a tap whose slot is created, taken over and dropped in the midst of other faults.
type guest struct {
	*tap
	// brief says that the guest leaves by itself after a moment. Any other guest stays until an audit calls leave.
	brief bool
	leave context.CancelFunc
	// back is set for a guest that stays away until an audit calls it.
	back context.CancelFunc
	gone chan struct{}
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

// adoptionCard returns the fault in which an operator adopts the slot of a guest that has yet to stream. The adoption
// may fail or be cut short by the round's other faults. Either way the guest must get all that follows its slot.
func (c *cluster) adoptionCard(logical bool) card {
	target := map[bool]string{false: "of a physical slot", true: "of a logical slot"}[logical]
	return card{kind: "adoption", target: target, holds: newSlots, inject: func(random *rand.Rand) func() {
		c.guestsMade++
		staying, leave := context.WithCancel(c.ctx)
		g := &guest{
			tap:   &tap{cluster: c, slot: fmt.Sprint("guest", c.guestsMade), path: consumerPath, logical: logical},
			leave: leave, gone: make(chan struct{}),
		}
		c.guests = append(c.guests, g)
		away, dirs := time.Duration(random.Int64N(int64(maxAbsence))), []string{c.pair[0].Dir, c.pair[1].Dir}
		// By then the spool may have trimmed a physical slot's WAL, which the adoption has to fetch again.
		unnoticed := time.Duration(random.Int64N(int64(maxAbsence)))
		c.background.Go(func() {
			defer close(g.gone)
			g.create(c.primaryConninfo)
			nap(c.ctx, unnoticed)
			g.adopt(dirs)
			nap(c.ctx, away)
			g.run(staying)
			g.drop()
		})
		return nil
	}}
}

// adopt asks each relay of the pair to adopt the guest's slot, a few times. Only the first relay can.
func (g *guest) adopt(dataDirs []string) {
	var adoption admin.Adoption
	if g.logical {
		adoption.Publications = []string{"p"}
		// The guest's key still differs, in settings that write values alike. So its stream makes a change of key.
		adoption.Settings = map[string]string{"search_path": `"$user", public`}
	}
	ctx, cancel := context.WithTimeout(g.ctx, 2*timeout)
	defer cancel()
	retry(ctx, func() (err error) {
		for _, dir := range dataDirs {
			_, err = adminclient.New(dir).AdoptSlot(ctx, protocol.SlotName(g.slot), adoption)
			if err == nil {
				g.adoptions.Add(1)
				break
			}
		}
		return err
	})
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

// recallGuests has the guests return that have stayed away.
func (c *cluster) recallGuests() {
	for _, g := range c.guests {
		if g.back != nil {
			g.back()
		}
	}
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
	c.compareChanges(c.references...)
	c.guests = nil
}
