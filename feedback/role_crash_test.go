package feedback

import (
	"fmt"
	"slices"
	"testing"
)

// modelRelay is a relay with a disk. An event and the write that it needs are two steps, so a crash can part them.
type modelRelay struct {
	disk Role
	// role is zero while the relay is down.
	role Role
	// unstored is the outcome of an event that waits for its write. The relay does nothing else meanwhile.
	unstored Role
}

// idle reports whether the relay runs, and has no write pending.
func (r *modelRelay) idle() bool { return r.role != Role{} && r.unstored == Role{} }

func (r *modelRelay) serves() bool {
	return r.idle() && r.role.Step(RoleEvent{Kind: OnConsumer}).Refusal == ""
}

// take applies an event. It reports whether the relay has accepted the event, and may answer it now.
func (r *modelRelay) take(event RoleEvent) bool {
	step := r.role.Step(event)
	if step.Store {
		r.unstored = step.Next
		return false
	}
	r.role = step.Next
	return step.Refusal == ""
}

func (r *modelRelay) start(event RoleEvent) {
	if r.role != (Role{}) {
		return
	}
	event.Kind, r.role = OnStart, r.disk
	if !r.take(event) && r.idle() {
		r.crash()
	}
}

func (r *modelRelay) store() {
	if r.unstored != (Role{}) {
		*r = modelRelay{disk: r.unstored.Stored(), role: r.unstored}
	}
}

func (r *modelRelay) crash() { *r = modelRelay{disk: r.disk} }

// modelPair is a first relay, its mirror and their upstream.
type modelPair struct {
	// waits says that the first relay has mirror.wait_for.
	waits         bool
	first, second modelRelay
	// answer is the first relay's answer to a poll, on its way to the mirror.
	answer RoleEvent
	// fence says that the upstream has the second relay's fence, and streams that the first relay is connected there.
	fence, streams bool
	// couldKnow says that the first relay has had the means to learn of its successor since it started.
	couldKnow bool
}

func (p *modelPair) promoted() bool { return p.second.idle() && p.second.role.Promoted() }
func (p *modelPair) mirrors() bool  { return p.second.idle() && p.second.role.State.Mirror() }

func (p *modelPair) startFirst() {
	if p.first.role == (Role{}) {
		// A relay that waits for its mirror must not serve before it has asked for fences.
		p.couldKnow = p.first.disk.State == RoleReplaced || p.waits && p.fence
		p.first.start(RoleEvent{WaitsForMirror: p.waits, Lineage: 7})
	}
}

func (p *modelPair) startSecond() { p.second.start(RoleEvent{MirrorOf: true}) }
func (p *modelPair) storeFirst()  { p.first.store() }
func (p *modelPair) storeSecond() { p.second.store() }

func (p *modelPair) crashFirst() {
	p.first.crash()
	p.streams = false
}

func (p *modelPair) crashSecond() {
	p.second.crash()
	p.answer = RoleEvent{}
}

func (p *modelPair) poll() {
	if !p.mirrors() || !p.first.idle() {
		return
	}
	hello := RoleEvent{Kind: OnHello, Lineage: p.second.role.Lineage, Generation: p.second.role.Generation}
	if p.first.take(hello) && p.first.take(RoleEvent{Kind: OnPoll, Named: p.waits}) {
		p.answer = RoleEvent{Kind: OnAnswer, Lineage: p.first.role.Lineage, Generation: p.first.role.Generation}
	}
}

func (p *modelPair) takeAnswer() {
	if p.mirrors() {
		p.second.take(p.answer)
		p.answer = RoleEvent{}
	}
}

func (p *modelPair) catchUp() {
	if p.mirrors() {
		p.second.take(RoleEvent{Kind: OnCaughtUp})
	}
}

// promote is forced, so it also stands for an operator who cannot see that the first relay runs.
func (p *modelPair) promote() {
	if p.mirrors() {
		p.second.take(RoleEvent{Kind: OnPromote, Force: true, KnowsCluster: true})
	}
}

func (p *modelPair) createFence() { p.fence = p.fence || p.promoted() }

func (p *modelPair) endStreams() {
	if p.promoted() && p.fence && p.second.role.MustEvict {
		p.streams = false
	}
}

func (p *modelPair) noteEviction() {
	if p.promoted() && p.fence && p.second.role.MustEvict {
		p.endStreams()
		p.second.take(RoleEvent{Kind: OnEvicted})
	}
}

func (p *modelPair) giveNotice() {
	if p.promoted() && p.first.idle() {
		p.couldKnow = true
		p.first.take(RoleEvent{Kind: OnNotice, Lineage: p.second.role.Lineage, Generation: p.second.role.Generation})
	}
}

func (p *modelPair) connect() {
	if !p.first.idle() || p.streams {
		return
	}
	p.couldKnow = p.couldKnow || p.fence
	if p.fence && slices.Contains(p.first.role.SuccessorFences(), p.second.disk.Generation) {
		p.first.take(RoleEvent{Kind: OnFence})
	} else {
		p.streams = p.first.take(RoleEvent{Kind: OnNoFence})
	}
}

func (p *modelPair) missUpstream() {
	if p.first.idle() {
		p.streams = false
		p.first.take(RoleEvent{Kind: OnUnreached, WaitsForMirror: p.waits})
	}
}

var (
	// The relays take these steps by themselves.
	ownSteps = []modelStep[modelPair]{
		{"start first", (*modelPair).startFirst}, {"store first", (*modelPair).storeFirst},
		{"start second", (*modelPair).startSecond}, {"store second", (*modelPair).storeSecond},
		{"poll", (*modelPair).poll}, {"answer", (*modelPair).takeAnswer}, {"catch up", (*modelPair).catchUp},
	}
	// A replaced relay can learn of its successor in two ways, and each must be enough.
	upstreamSteps = []modelStep[modelPair]{
		{"create fence", (*modelPair).createFence}, {"end streams", (*modelPair).endStreams},
		{"note eviction", (*modelPair).noteEviction}, {"connect", (*modelPair).connect},
	}
	noticeSteps = []modelStep[modelPair]{{"notice", (*modelPair).giveNotice}}
	// These steps can happen at any time, or never.
	chanceSteps = []modelStep[modelPair]{
		{"crash first", (*modelPair).crashFirst}, {"crash second", (*modelPair).crashSecond},
		{"miss upstream", (*modelPair).missUpstream}, {"promote", (*modelPair).promote},
	}
)

// violation names the invariant that a state breaks, if any.
func (p modelPair) violation() string {
	switch {
	case p.first.serves() && p.second.serves() && p.couldKnow:
		return "both relays serve, though the first could know"
	case p.second.serves() && !p.second.disk.Promoted():
		return "the second relay serves before its promotion is stored"
	case p.second.disk.Lineage != 0 && p.first.disk.State != RolePaired && p.first.disk.State != RoleReplaced:
		return "the mirror has a copy, and the first relay has not recorded that"
	case p.first.disk.State == RoleReplaced && !p.second.disk.Promoted():
		return "the first relay is replaced, and has no successor"
	case !p.settle(slices.Concat(ownSteps, noticeSteps)).proper():
		return "the pair does not settle without the upstream"
	}
	settled := p.settle(slices.Concat(ownSteps, upstreamSteps))
	if !settled.proper() || settled.second.disk.MustEvict || settled.fence != settled.second.disk.Promoted() {
		return "the pair does not settle through the upstream"
	}
	return ""
}

// settle takes steps in turn, with no further crash, until they have had time to finish.
func (p modelPair) settle(steps []modelStep[modelPair]) modelPair {
	for range 10 {
		for _, step := range steps {
			step.run(&p)
		}
	}
	return p
}

// proper reports whether the pair works, or the second relay has wholly taken the first one's place.
func (p modelPair) proper() bool {
	if p.second.disk.Promoted() {
		return p.second.serves() && !p.first.serves() && p.first.disk.State == RoleReplaced
	}
	// A relay that names no mirror stays unsure until it has at least tried the upstream.
	p.missUpstream()
	p = p.settle(ownSteps)
	return p.first.serves() && p.first.disk.State == RolePaired && p.second.disk.State == RoleCompleteMirror
}

// TestAPairSurvivesACrashBetweenAnyTwoSteps visits every state that any order of steps and crashes can reach, from
// two empty directories through enrolment, promotion and replacement.
func TestAPairSurvivesACrashBetweenAnyTwoSteps(t *testing.T) {
	steps := slices.Concat(ownSteps, upstreamSteps, noticeSteps, chanceSteps)
	for _, waits := range []bool{false, true} {
		t.Run(fmt.Sprint("waits=", waits), func(t *testing.T) {
			empty := modelRelay{disk: Role{State: RoleNew}}
			states := explore(t, modelPair{waits: waits, first: empty, second: empty}, steps, modelPair.violation)
			requireReached(t, states, map[string]func(modelPair) bool{
				"a replaced relay": func(p modelPair) bool { return p.first.disk.State == RoleReplaced },
			})
		})
	}
}
