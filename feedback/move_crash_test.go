package feedback

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// lastPosition is how far the upstream's WAL grows in the models. Positions count from 1.
const lastPosition protocol.LSN = 3

// slotRecord is what a catalog says of the model's one slot.
type slotRecord struct {
	phase    SlotPhase
	flushed  protocol.LSN
	namesake Namesake
	// xmin says that the record has the xmin of a physical consumer.
	xmin bool
	// dropped tells the SlotAbsent after a drop from the one before a takeover. A real record has no such field.
	dropped bool
}

func (r slotRecord) served() bool { return r.phase != SlotAbsent && !r.phase.Tombstone() }

// modelNamesake is the upstream's slot of the same name. It is zero if there is none.
type modelNamesake struct {
	position protocol.LSN
	// xmin says that the slot has the consumer's xmin, and stranger that somebody else made it or uses it.
	xmin, stranger bool
}

func (n modelNamesake) exists() bool { return n.position != 0 }

// modelRun is a MoveRun without pointers, so that worlds can be compared. The slot is locked while it is not zero.
type modelRun struct {
	secured, looked, created bool
	seen, ahead, handedOver  protocol.LSN
}

// moveWorld is a relay with one slot, its mirror, the upstream and the slot's consumer. The steps follow the runner
// in proxy/internal/jobs/move. A write that only warns if the mirror is absent counts as one that does not wait.
type moveWorld struct {
	logical bool

	// live is the slot's record in memory, which has the consumer's latest progress. disk is the stored record, and
	// mirror is the mirror's copy of that. After a promotion the relay has no mirror.
	live, disk, mirror slotRecord
	promoted           bool
	run                modelRun
	// The spool has all from spoolStart on.
	spoolStart protocol.LSN

	walEnd   protocol.LSN
	namesake modelNamesake
	// feedSlot is the position of the upstream slot of a logical slot's feed.
	feedSlot protocol.LSN
	// ownXmin says that the relay's own upstream slot has the xmin of a physical consumer.
	ownXmin bool

	// The consumer needs all from its position on. It streams from the relay, or directly from the upstream, or not.
	consumer          protocol.LSN
	streaming, direct bool

	// The rest is what only the test knows.

	// waived says that the consumer has no claim left, since its slot was dropped or a stranger has moved it.
	waived bool
	// mayLeak says that a slot was dropped in the one state in which its namesake stays behind. See drop.
	mayLeak bool
	// warned says that the relay has told the operator of a namesake that it left behind.
	warned bool
	// fault is an invariant that a step has broken.
	fault string
}

func (w *moveWorld) move() Move {
	move := Move{
		Phase: w.live.phase, Logical: w.logical, Flushed: w.live.flushed, Namesake: w.live.namesake,
		Run: MoveRun{Secured: w.run.secured, Created: w.run.created, Ahead: w.run.ahead},
	}
	if w.logical {
		move.Protected = Cover{Start: w.spoolStart, Verified: true}.Protects(w.live.flushed, AckSpool)
	} else if w.streaming {
		status := protocol.StandbyStatus{Flush: w.live.flushed, Apply: w.live.flushed}
		move.Protected = Takeover{Status: status, HorizonReported: w.live.xmin, SpoolStart: w.spoolStart}.Protected()
	}
	if w.run.looked {
		move.Run.Seen = new(sightingAt(w.run.seen))
	}
	if w.run.handedOver != 0 {
		move.Run.HandedOver = &Namesake{Position: w.run.handedOver}
	}
	return move
}

// sightingAt describes a sound, idle namesake at a position, or none at zero.
func sightingAt(pos protocol.LSN) Sighting {
	return Sighting{Exists: pos != 0, Usable: pos != 0, Position: pos}
}

func (w *moveWorld) locked() bool { return w.run != modelRun{} }

// commit stores the record after an event, as slots.Draft.Step leaves it.
func (w *moveWorld) commit(event SlotEvent, namesake Namesake) {
	next, possible := w.live.phase.After(event)
	if !possible {
		w.fault = fmt.Sprintf("the phase %q does not allow %q", w.live.phase, event)
	}
	w.live.phase, w.live.namesake = next, namesake
	if next == SlotOwned || next == SlotAbsent {
		w.live.namesake = Namesake{}
	}
	if !w.live.served() {
		w.live.flushed, w.live.xmin = 0, false
	}
	w.store()
}

func (w *moveWorld) store() { w.disk = w.live }

func (w *moveWorld) copyToMirror() {
	if !w.promoted {
		w.mirror = w.disk
	}
}

func (w *moveWorld) reportXmin() { w.ownXmin = w.live.xmin }

// stepMove carries out the one step that Move.Next asks for.
func (w *moveWorld) stepMove() {
	switch step := w.move().Next(); step.Action {
	case MoveRest:
		w.endRun()
	case MoveSecure:
		w.store()
		w.copyToMirror()
		w.reportXmin()
		w.run.secured = true
	case MoveLook:
		w.run.looked, w.run.seen = true, w.namesake.position
	case MoveDrop:
		if w.namesake.stranger {
			w.fault = "a stranger's slot is dropped"
		}
		w.namesake, w.run.seen = modelNamesake{}, 0
	case MoveRecord:
		w.live.namesake = step.Namesake
		w.store()
	case MoveCreate:
		w.createNamesake()
	case MoveHandOver:
		w.handOver()
	case MoveFinish:
		w.warned = w.warned || step.Note != ""
		w.commit(step.Event, step.Namesake)
		w.endRun()
	}
}

func (w *moveWorld) createNamesake() {
	w.run.looked, w.run.seen, w.run.created = false, 0, true
	switch {
	case w.namesake.exists():
		w.fault = "a namesake is created over another"
	case !w.logical:
		w.namesake = modelNamesake{position: w.walEnd}
	case w.feedSlot > w.live.flushed:
		w.run.ahead = w.feedSlot
	default:
		w.namesake = modelNamesake{position: w.feedSlot}
	}
}

func (w *moveWorld) handOver() {
	if w.logical {
		w.streaming = false
		w.namesake.position = max(w.namesake.position, w.live.flushed)
		w.run.handedOver = w.namesake.position
	} else {
		w.namesake.xmin = w.namesake.xmin || w.live.xmin
		w.run.handedOver = w.live.namesake.Position
	}
}

// endRun also stands for a failure of the connection to the upstream, before or after a command took effect.
func (w *moveWorld) endRun() { w.run = modelRun{} }

// finishRun carries the move as far as it goes now.
func (w *moveWorld) finishRun() {
	const maxSteps = 10
	for range maxSteps {
		w.stepMove()
		if !w.locked() {
			return
		}
	}
	w.fault = "a run does not end"
}

// trim gives up all of the spool that no version of the record needs.
func (w *moveWorld) trim() {
	start := w.walEnd
	for _, record := range [...]slotRecord{w.live, w.disk, w.mirror} {
		if record.served() {
			start = min(start, record.flushed)
		}
	}
	w.spoolStart = max(w.spoolStart, start)
}

// acknowledgeFeed moves the feed's upstream slot, which waits for a slot that is being released.
func (w *moveWorld) acknowledgeFeed() {
	if !w.logical {
		return
	}
	margin := Margin{Acknowledged: w.feedSlot}
	if w.live.phase == SlotReleasing {
		margin.Pinned = w.live.flushed
	}
	w.feedSlot = margin.Limit(w.walEnd)
}

func (w *moveWorld) writeWAL() { w.walEnd = min(w.walEnd+1, lastPosition) }

// connect begins the consumer's stream from the relay, which takes the slot over if it should.
func (w *moveWorld) connect() {
	switch {
	case w.streaming || w.locked() || w.live.dropped:
		return
	case w.live.served():
	case !w.namesake.exists() || w.namesake.stranger:
		return
	case !w.move().StaysUpstream(sightingAt(w.namesake.position)):
		w.live.flushed = w.namesake.position
		w.commit(SlotTakeOver, Namesake{Position: w.namesake.position})
		if w.logical { // The feed is a copy of the original, unless one reaches back that far.
			w.spoolStart = min(w.spoolStart, w.namesake.position)
		}
	case w.logical:
		w.commit(SlotForward, Namesake{})
	}
	w.streaming, w.direct = true, false
}

func (w *moveWorld) disconnect() {
	if w.streaming && w.live.phase == SlotForwarded {
		w.commit(SlotSettle, Namesake{Position: w.namesake.position})
	}
	w.streaming = false
}

// consume has the consumer flush all that there is, and report that with its xmin.
func (w *moveWorld) consume() {
	switch {
	case w.direct, w.streaming && w.live.phase == SlotForwarded:
		w.consumer, w.namesake.position = w.walEnd, w.walEnd
	case w.streaming && w.live.served():
		w.consumer, w.live.flushed = w.walEnd, w.walEnd
		w.sendFeedback()
	}
}

// sendFeedback reports a physical consumer's xmin. An xmin that the record lacks is stored at once.
func (w *moveWorld) sendFeedback() {
	if w.streaming && w.live.served() && !w.logical && !w.live.xmin {
		w.live.xmin = true
		w.store()
	}
}

// leave points the consumer at the upstream, once a release has returned without a warning.
func (w *moveWorld) leave() {
	if w.live.phase == SlotReleased && (w.promoted || w.mirror == w.disk) && !w.namesake.stranger {
		w.streaming, w.direct = false, true
	}
}

func (w *moveWorld) release() {
	if w.locked() || !w.live.phase.Allows(SlotRelease) || w.move().BlocksRelease(sightingAt(w.namesake.position)) {
		return
	}
	// A physical original that has moved serves as the namesake, since it may be the consumer that has moved it.
	if !w.logical && w.live.phase == SlotTakingOver {
		w.namesake.stranger = false
	}
	w.commit(SlotRelease, Namesake{})
	w.copyToMirror()
}

// refuseCreation is an upstream without a free slot.
func (w *moveWorld) refuseCreation() {
	if w.move().Next().Action == MoveCreate {
		w.commit(SlotAbandon, Namesake{})
		w.endRun()
	}
}

func (w *moveWorld) drop() {
	if w.locked() || w.streaming || !w.live.served() {
		return
	}
	// If a release was interrupted before it recorded where it had put the namesake, that looks like a stranger's.
	unrecorded := w.live.phase == SlotReleasing && w.namesake.position > w.live.namesake.Position
	w.mayLeak = w.mayLeak || unrecorded
	w.live.dropped, w.waived = true, true
	w.commit(SlotDrop, w.live.namesake)
}

// intrude has a stranger use the namesake, or make a slot of its name. Either puts the slot past every recorded
// position. The relay cannot defend against a stranger who comes between a look and the command after it, nor tell
// one who comes during a release from the consumer.
func (w *moveWorld) intrude() {
	if w.run.looked || w.namesake.position == w.walEnd || w.live.phase == SlotAbsent && !w.live.dropped {
		return
	}
	for _, record := range [...]slotRecord{w.live, w.mirror} {
		consumerMayUseIt := record.phase == SlotReleasing || record.phase == SlotReleased || record.phase == SlotForwarded
		if consumerMayUseIt || record.namesake.Position == w.walEnd {
			return
		}
	}
	w.waived = w.waived || w.namesake.exists()
	w.namesake = modelNamesake{position: w.walEnd, stranger: true}
}

func (w *moveWorld) crash() {
	w.live, w.streaming = w.disk, false
	w.endRun()
}

func (w *moveWorld) promote() {
	if w.promoted {
		return
	}
	w.disk, w.mirror, w.promoted = w.mirror, slotRecord{}, true
	w.crash()
}

var (
	// With these steps alone, every move must come to its end.
	moveSettlingSteps = []modelStep[moveWorld]{
		{"finish run", (*moveWorld).finishRun}, {"connect", (*moveWorld).stayOrConnect},
		{"consume", (*moveWorld).consume},
	}
	moveSteps = []modelStep[moveWorld]{
		// The relay.
		{"step", (*moveWorld).stepMove}, {"store", (*moveWorld).store}, {"copy to mirror", (*moveWorld).copyToMirror},
		{"report xmin", (*moveWorld).reportXmin}, {"acknowledge", (*moveWorld).acknowledgeFeed},
		{"trim", (*moveWorld).trim},
		// The consumer and the operator.
		{"connect", (*moveWorld).connect}, {"disconnect", (*moveWorld).disconnect}, {"leave", (*moveWorld).leave},
		{"consume", (*moveWorld).consume}, {"send feedback", (*moveWorld).sendFeedback},
		{"release", (*moveWorld).release}, {"drop", (*moveWorld).drop},
		// The upstream, and bad luck.
		{"write WAL", (*moveWorld).writeWAL}, {"refuse", (*moveWorld).refuseCreation},
		{"intrude", (*moveWorld).intrude}, {"fail", (*moveWorld).endRun},
		{"crash", (*moveWorld).crash}, {"promote", (*moveWorld).promote},
	}
)

// stayOrConnect is connect for a consumer that does not come back once it has left.
func (w *moveWorld) stayOrConnect() {
	if !w.direct {
		w.connect()
	}
}

// violation names the invariant that a state breaks, if any.
func (w moveWorld) violation() string {
	// The disk counts, not the memory. What a promotion would lose shows in the state after it.
	namesakeKeeps := w.namesake.exists() && !w.namesake.stranger && w.namesake.position <= w.consumer
	relayKeeps := w.disk.served() && w.spoolStart <= w.consumer
	switch {
	case w.fault != "":
		return w.fault
	case !w.waived && !namesakeKeeps && !relayKeeps:
		return "nothing keeps the changes that the consumer needs"
	case !w.waived && !w.logical && !w.namesake.xmin && !w.ownXmin:
		return "nothing keeps the rows that the consumer needs"
	}
	atRest := settle(&w, moveSettlingSteps)
	if !atRest {
		return "the move does not come to rest"
	}
	return w.flawAtRest()
}

// flawAtRest says what is wrong with a state in which the relay has nothing left to do.
func (w *moveWorld) flawAtRest() string {
	ours := w.namesake.exists() && !w.namesake.stranger
	switch phase := w.live.phase; {
	case w.fault != "":
		return w.fault
	case phase == SlotReleasing, phase == SlotDropping:
		return "the slot stays in the phase " + string(phase)
	case phase == SlotTakingOver && !w.namesake.stranger && !w.mayLeak:
		return "the takeover does not end"
	case (phase == SlotReleased || phase == SlotForwarded) && !ours:
		return "a released slot has no namesake"
	case (phase == SlotOwned || w.live.dropped) && ours && !w.mayLeak:
		return "a namesake is leaked"
	case w.live.dropped && ours && !w.warned && !w.promoted:
		return "a drop leaves a namesake behind without a warning"
	}
	return ""
}

// TestAMoveSurvivesACrashBetweenAnyTwoSteps begins with a slot on the upstream, and visits every state that takeovers,
// releases and drops can reach, with any number of crashes and one promotion of the mirror.
func TestAMoveSurvivesACrashBetweenAnyTwoSteps(t *testing.T) {
	for name, logical := range map[string]bool{"physical": false, "logical": true} {
		t.Run(name, func(t *testing.T) {
			start := moveWorld{
				logical: logical, walEnd: 1, spoolStart: 1, feedSlot: 1, consumer: 1,
				namesake: modelNamesake{position: 1, xmin: !logical},
			}
			states := explore(t, start, moveSteps, moveWorld.violation)
			goals := map[string]func(moveWorld) bool{
				"a stranger's slot that a drop has spared": func(w moveWorld) bool { return w.warned && w.namesake.stranger },
				"a second takeover": func(w moveWorld) bool {
					return w.live.phase == SlotTakingOver && w.mirror.phase == SlotReleased
				},
			}
			phases := []SlotPhase{SlotTakingOver, SlotOwned, SlotReleasing, SlotReleased, SlotDropping}
			for _, phase := range phases {
				goals["a promoted mirror in the phase "+string(phase)] = func(w moveWorld) bool {
					return w.promoted && w.live.phase == phase
				}
			}
			requireReached(t, states, goals)
		})
	}
}
