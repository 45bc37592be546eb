package feedback

import (
	"testing"
	"time"
)

func TestAPermitFollowsTheSettingsAndThePrimary(t *testing.T) {
	issued := Permit{Number: 5, Timeline: 2, Mirror: "second", After: time.Minute, Issued: true}
	begun, waived := issued, issued
	begun.Issued, waived.Waived = false, true
	wanted := PermitWish{Mirror: "second", Polling: true, After: time.Minute}
	there := Arbiter{Timeline: 2, Permits: []uint32{5}}
	for name, c := range map[string]struct {
		permit  Permit
		wish    PermitWish
		arbiter Arbiter
		want    PermitStep
	}{
		"asked for":            {Permit{}, wanted, Arbiter{}, PermitBegin},
		"asked for, then away": {Permit{}, PermitWish{Mirror: "second", After: time.Minute}, Arbiter{}, PermitRest},
		"not asked for":        {Permit{}, PermitWish{Mirror: "second", Polling: true}, Arbiter{}, PermitRest},
		"created":              {begun, wanted, there, PermitIssue},
		"not created":          {begun, wanted, Arbiter{Timeline: 2}, PermitWithdraw},
		"in force":             {issued, wanted, there, PermitRest},
		"its mirror is away":   {issued, PermitWish{Mirror: "second"}, there, PermitRest},
		"another time":         {issued, PermitWish{Mirror: "second", Polling: true, After: time.Hour}, there, PermitIssue},
		"no longer asked for":  {issued, PermitWish{Mirror: "second", Polling: true}, there, PermitWithdraw},
		"no longer waited for": {issued, PermitWish{}, there, PermitWithdraw},
		"after a failover":     {issued, wanted, Arbiter{Timeline: 3, Permits: []uint32{5}}, PermitWithdraw},
		"waived":               {waived, wanted, there, PermitWithdraw},
	} {
		if got := c.permit.Next(c.wish, c.arbiter); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestEachObstacleAloneStopsATakeover(t *testing.T) {
	for _, c := range []struct {
		change func(*Succession)
		want   Obstacle
	}{
		{func(*Succession) {}, ""},
		{func(s *Succession) { s.Role.State = RolePartialMirror }, ObstaclePartial},
		{func(s *Succession) { s.Arbiter.Fences = []uint32{9, 1} }, ObstacleSuperseded},
		{func(s *Succession) { s.Permit = Permit{} }, ObstacleNoPermit},
		{func(s *Succession) { s.Arbiter.Timeline = 3 }, ObstacleTimeline},
		{func(s *Succession) { s.Timeline = 3 }, ObstacleTimeline},
		{func(s *Succession) { s.Arbiter.Permits = []uint32{6} }, ObstacleWithdrawn},
		{func(s *Succession) { s.Damaged = true }, ObstacleDamaged},
		{func(s *Succession) { s.LacksArchive = true }, ObstacleNoArchive},
		{func(s *Succession) { s.Logs[1].Acknowledged++ }, ObstacleLacks},
		{func(s *Succession) { s.Silent-- }, ObstacleFirstHeard},
		{func(s *Succession) { s.After++ }, ObstacleFirstHeard},
		{func(s *Succession) { s.Permit.After++ }, ObstacleFirstHeard},
		{func(s *Succession) { s.Absent-- }, ObstacleFirstIsSeen},
	} {
		s := Succession{
			Role: Role{State: RoleCompleteMirror, Generation: 1}, Timeline: 2,
			Permit:  Permit{Number: 5, Timeline: 2, After: time.Minute},
			Arbiter: Arbiter{Timeline: 2, Fences: []uint32{1}, Permits: []uint32{5}},
			Logs:    []CopiedLog{{End: 9, Acknowledged: 3}, {End: 7, Acknowledged: 7}},
			After:   time.Minute, Silent: time.Minute, Absent: time.Minute,
		}
		c.change(&s)
		if got := s.Obstacle(); got != c.want {
			t.Errorf("%+v: got %q, want %q", s, got, c.want)
		}
	}
}

func TestOnlyAPrimaryWithoutATraceOfThePairLetsARelayFoundIt(t *testing.T) {
	for _, c := range []struct {
		arbiter Arbiter
		want    Founding
	}{
		{Arbiter{}, FoundingBid},
		{Arbiter{Permits: []uint32{5}}, FoundingWon},
		{Arbiter{Permits: []uint32{6}}, FoundingLost},
		{Arbiter{Fences: []uint32{0}}, FoundingLost},
		{Arbiter{Used: true}, FoundingLost},
	} {
		if got := c.arbiter.Founding(5); got != c.want {
			t.Errorf("%+v: got %s, want %s", c.arbiter, got, c.want)
		}
	}
}

// modelContest is a first relay, its mirror and the primary that decides between them. It has no clock: the mirror may
// take the first relay for gone at any moment.
type modelContest struct {
	// slot is the number of the permit that the primary has, and creating that of a command still on its way there.
	slot, creating uint32
	fence          bool
	// between says that the mirror's statement has dropped the permit, and has yet to create the fence.
	between bool

	// permit is the first relay's, and drawn counts its permits. withdrawn counts the steps of a withdrawal.
	permit           Permit
	drawn, withdrawn uint32
	replaced         bool
	// alone says that the first relay has confirmed something that the mirror lacks.
	alone bool

	// held is the mirror's permit, and sent the one in a statement that is on its way.
	held                 Permit
	sent                 uint32
	takingOver, promoted bool
}

func (c *modelContest) arbiter() (a Arbiter) {
	if c.slot != 0 {
		a.Permits = []uint32{c.slot}
	}
	if c.fence {
		a.Fences = []uint32{1}
	}
	return a
}

func (c *modelContest) beat() {
	if c.withdrawn > 0 || c.replaced {
		return
	}
	if c.arbiter().Supersedes(0) {
		c.replaced = true
		return
	}
	switch c.permit.Next(PermitWish{Mirror: "second", Polling: c.drawn < 3, After: 1}, c.arbiter()) {
	case PermitBegin:
		c.drawn++
		c.permit, c.creating = Permit{Number: c.drawn, Mirror: "second", After: 1}, c.drawn
	case PermitIssue:
		c.permit.Issued = true
	case PermitWithdraw:
		c.withdraw()
	case PermitRest:
	}
}

func (c *modelContest) create() {
	if c.creating != 0 {
		c.slot, c.creating = c.creating, 0
	}
}

// withdraw takes the next of its three steps: drop the slot, end takeovers, and look for a fence.
func (c *modelContest) withdraw() {
	if c.permit.Number == 0 || c.replaced {
		return
	}
	c.withdrawn++
	switch {
	case c.withdrawn == 1 && c.slot == c.permit.Number:
		c.slot = 0
	case c.withdrawn == 2:
		c.endTakeovers()
	case c.withdrawn == 3 && c.arbiter().Supersedes(0):
		c.withdrawn, c.replaced = 0, true
	case c.withdrawn == 3:
		c.withdrawn, c.permit = 0, Permit{}
	}
}

func (c *modelContest) endTakeovers() { c.sent, c.between = 0, false }
func (c *modelContest) crashFirst()   { c.withdrawn = 0 }
func (c *modelContest) confirmAlone() { c.alone = c.alone || !c.replaced && !c.permit.Binds() }

func (c *modelContest) catchUp() {
	if c.replaced || c.promoted {
		return
	}
	c.alone, c.held = false, Permit{}
	if c.permit.Issued {
		c.held = c.permit
	}
}

func (c *modelContest) attempt() {
	s := Succession{Role: Role{State: RoleCompleteMirror}, Permit: c.held, Arbiter: c.arbiter(), Silent: 1, Absent: 1}
	if !c.takingOver && s.Obstacle() == "" {
		c.takingOver, c.sent = true, c.held.Number
	}
}

func (c *modelContest) runStatement() {
	switch {
	case c.between:
		c.between, c.fence = false, true
	case c.sent != 0 && c.sent == c.slot:
		c.slot, c.between = 0, true
	}
	c.sent = 0
}

func (c *modelContest) settleTakeover() {
	if c.takingOver {
		c.endTakeovers()
		c.promoted, c.takingOver = c.fence, c.fence
	}
}

func (c modelContest) violation() string {
	if c.fence && c.alone {
		return "the mirror takes over, and lacks what the first relay has confirmed"
	}
	c.settleTakeover()
	if c.fence != c.promoted {
		return "a fence stops the first relay, and the mirror does not follow it"
	}
	return ""
}

func TestThePrimaryLetsOnlyOneRelayGoOnAlone(t *testing.T) {
	states := explore(t, modelContest{}, []modelStep[modelContest]{
		{"beat", (*modelContest).beat}, {"create", (*modelContest).create}, {"withdraw", (*modelContest).withdraw},
		{"crash first", (*modelContest).crashFirst}, {"confirm alone", (*modelContest).confirmAlone},
		{"catch up", (*modelContest).catchUp}, {"attempt", (*modelContest).attempt},
		{"run the statement", (*modelContest).runStatement}, {"settle", (*modelContest).settleTakeover},
		{"crash the primary", (*modelContest).endTakeovers},
	}, modelContest.violation)
	requireReached(t, states, map[string]func(modelContest) bool{
		"a takeover under a later permit": func(c modelContest) bool { return c.promoted && c.replaced && c.drawn > 1 },
		"a first relay that is alone":     func(c modelContest) bool { return c.alone && c.held.Number != 0 },
	})
}
