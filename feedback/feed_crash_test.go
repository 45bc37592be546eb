package feedback

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// The model has two feeds and two slots. It begins with the old slot on the old feed, and creates the new feed. The
// arrays of feeds leave index zero unused, since that FeedID means none.
const (
	oldFeed, newFeed FeedID = 1, 2
	oldSlot, newSlot        = 0, 1
	// oldBegin is where the old feed's log begins.
	oldBegin protocol.LSN = 2
)

var modelFeeds = [...]FeedID{oldFeed, newFeed}

// modelRoute is a Route with at most one leg, which ends where the new feed begins. It is zero for no slot.
type modelRoute struct{ leg, feed FeedID }

// feedCatalog is what a relay has stored.
type feedCatalog struct {
	phases [3]FeedPhase
	routes [2]modelRoute
	// numberUsed says that the new feed's number has been given out.
	numberUsed bool
}

// creationStage is the last step that the job which creates the new feed has taken. The job pins the feed.
type creationStage int

const (
	notCreating creationStage = iota
	intentStored
	intentMirrored
	slotCopied
	logBegun
)

// upkeepJob is the job that has a feed locked. It is zero if there is none.
type upkeepJob struct {
	// event is the change of phase that the job is about to store.
	event FeedEvent
	// secured says that the job need not wait for the mirror, or no longer. dropped says that the upstream slot is gone.
	secured, dropped bool
}

// feedWorld is a relay with two feeds, its mirror and the upstream. The steps follow the runners in
// proxy/internal/jobs/upkeep.
type feedWorld struct {
	ack AckMode
	// newBegin is where the new feed begins. With rekeys it has another key, and the old slot goes over to it by a
	// leg. Otherwise it has the same key and gets the new slot, and then one of the feeds can be merged away.
	newBegin protocol.LSN
	rekeys   bool

	disk, mirror feedCatalog
	// ends and mirrorEnds say where the logs end. After a promotion the relay has no mirror.
	ends, mirrorEnds [3]protocol.LSN
	promoted         bool

	// A crash loses these.
	creation creationStage
	jobs     [3]upkeepJob
	// reading is the feed whose log the old slot's stream has open.
	reading FeedID

	// upstream has the position of each feed's upstream slot, or zero if there is none.
	upstream [3]protocol.LSN
	// stranger says that the slot with the new feed's name is somebody else's.
	stranger bool
	// consumers has the position from which each slot's consumer needs all.
	consumers [2]protocol.LSN

	// fault is an invariant that a step has broken.
	fault string
}

func (w *feedWorld) begin(id FeedID) protocol.LSN {
	if id == oldFeed {
		return oldBegin
	}
	return w.newBegin
}

// needs returns from where on a slot of the catalog needs a feed, or zero if it does not.
func (w *feedWorld) needs(catalog *feedCatalog, slot int, id FeedID) protocol.LSN {
	route := Route{Feed: catalog.routes[slot].feed}
	if leg := catalog.routes[slot].leg; leg != 0 {
		route.Legs = []Leg{{Feed: leg, Until: w.newBegin}}
	}
	return route.Needs(id, w.consumers[slot])
}

func (w *feedWorld) oldestNeed(id FeedID) protocol.LSN {
	var oldest Oldest[protocol.LSN]
	for slot := range w.consumers {
		oldest.Lower(w.needs(&w.disk, slot, id), "")
	}
	return oldest.Value
}

func (w *feedWorld) life(id FeedID) FeedLife {
	phase := w.disk.phases[id]
	life := FeedLife{Phase: phase, Healthy: phase == FeedReceiving, End: w.ends[id], Ack: w.ack}
	life.Use.Read = w.reading == id
	for _, route := range w.disk.routes {
		if route.feed == id {
			life.Use.Slots = append(life.Use.Slots, "slot")
		} else if route.leg == id {
			life.Use.Legs, life.Use.LegsUntil = append(life.Use.Legs, "slot"), w.newBegin
		}
	}
	return life
}

func (w *feedWorld) commit(id FeedID, event FeedEvent) {
	next, possible := w.disk.phases[id].After(event)
	if !possible {
		w.fault = fmt.Sprintf("the phase %q does not allow %q", w.disk.phases[id], event)
	}
	w.disk.phases[id] = next
}

func (w *feedWorld) mirrorHasCatalog() bool { return w.promoted || w.mirror == w.disk }

// busy reports whether a job has the feed locked or pinned.
func (w *feedWorld) busy(id FeedID) bool {
	return w.jobs[id] != upkeepJob{} || id == newFeed && w.creation != notCreating
}

// create takes the next step in making the new feed and putting a slot on it.
func (w *feedWorld) create() {
	switch w.creation {
	case notCreating:
		if !w.disk.numberUsed && !w.stranger {
			w.disk.numberUsed, w.creation = true, intentStored
			w.commit(newFeed, FeedCreate)
		}
	case intentStored:
		if w.mirrorHasCatalog() {
			w.creation = intentMirrored
		}
	case intentMirrored:
		w.upstream[newFeed], w.creation = w.newBegin, slotCopied
	case slotCopied:
		w.ends[newFeed], w.creation = w.newBegin, logBegun
		w.commit(newFeed, FeedBegin)
	case logBegun:
		w.putSlotOnNewFeed()
	}
}

func (w *feedWorld) putSlotOnNewFeed() {
	switch {
	case !w.rekeys:
		w.disk.routes[newSlot] = modelRoute{feed: newFeed}
	case w.disk.routes[oldSlot].feed != oldFeed:
	case w.ends[oldFeed] < w.newBegin:
		return // A leg must be complete in the spool.
	default:
		w.disk.routes[oldSlot] = modelRoute{leg: oldFeed, feed: newFeed}
	}
	w.creation = notCreating
}

// refuseCopy is an upstream without a free slot.
func (w *feedWorld) refuseCopy() {
	if w.creation == intentMirrored {
		w.commit(newFeed, FeedAbandon)
		w.creation = notCreating
	}
}

// receive has a feed's stream get all that the upstream has.
func (w *feedWorld) receive(id FeedID) {
	if w.disk.phases[id] == FeedReceiving && w.upstream[id] != 0 {
		w.ends[id] = lastPosition
	}
}

// acknowledge moves a feed's upstream slot, up to the ceiling that the mirror sets. The margin keeps the slot of a
// new feed in place until the feed has its first slot.
func (w *feedWorld) acknowledge(id FeedID) {
	if w.disk.phases[id] != FeedReceiving || id == newFeed && w.creation != notCreating {
		return
	}
	summary := Summary{Flushed: Oldest[protocol.LSN]{Value: w.oldestNeed(id)}}
	if !w.promoted {
		summary = summary.WithCeiling(w.mirrorEnds[id])
	}
	w.upstream[id] = max(w.upstream[id], summary.Status(w.ack, w.ends[id], false).Flush)
}

// copyCatalog also has the mirror begin the log of a feed that is new, and remove the log of one that is gone.
func (w *feedWorld) copyCatalog() {
	if w.promoted {
		return
	}
	w.mirror = w.disk
	for _, id := range modelFeeds {
		w.mirrorEnds[id] = min(w.ends[id], cmp.Or(w.mirrorEnds[id], w.begin(id)))
	}
}

func (w *feedWorld) copyLog(id FeedID) {
	if w.mirrorEnds[id] != 0 {
		w.mirrorEnds[id] = max(w.mirrorEnds[id], w.ends[id])
	}
}

func (w *feedWorld) replacement(survivor, feed FeedID) Replacement {
	return Replacement{
		Survivor:  Cover{Start: w.begin(survivor), Acknowledged: w.upstream[survivor], Verified: true},
		Continues: true, Start: w.begin(feed), Needed: w.oldestNeed(feed), Ack: w.ack,
	}
}

// merge points the slots of a feed at the other feed. The job then stops the feed, without waiting for the mirror.
func (w *feedWorld) merge(id FeedID) {
	other := oldFeed + newFeed - id
	bothReceive := w.disk.phases[id] == FeedReceiving && w.disk.phases[other] == FeedReceiving
	if w.rekeys || !bothReceive || w.busy(id) || w.jobs[other] != (upkeepJob{}) || w.ends[other] < w.ends[id] {
		return
	}
	merge := Merge{Feed: id, Other: other, ByOther: w.replacement(other, id), ByFeed: w.replacement(id, other)}
	if !merge.GivesWay() {
		return
	}
	for slot, route := range w.disk.routes {
		if route.feed == id {
			w.disk.routes[slot].feed = other
		}
	}
	w.jobs[id] = upkeepJob{event: FeedStop, secured: true}
}

// retire takes the next step towards the end of a feed.
func (w *feedWorld) retire(id FeedID) {
	switch job := &w.jobs[id]; {
	case !w.busy(id):
		job.event = w.life(id).Next()
	case job.event == "": // The feed is pinned.
	case job.event == FeedDelete:
		w.commit(id, FeedDelete)
		w.ends[id], *job = 0, upkeepJob{}
	case !job.secured:
		job.secured = w.promoted || w.mirrorHasCatalog() && w.mirrorEnds[id] >= w.life(id).Use.LegsUntil
	case job.event == FeedDropSlot && !job.dropped:
		w.upstream[id], job.dropped = 0, true
	default:
		w.commit(id, job.event)
		*job = upkeepJob{}
	}
}

// consume has a slot's consumer flush all that its first feed has.
func (w *feedWorld) consume(slot int) {
	for _, id := range modelFeeds {
		if w.needs(&w.disk, slot, id) != 0 {
			w.consumers[slot] = max(w.consumers[slot], w.ends[id])
			return
		}
	}
}

// pruneRoute forgets the leg that the old slot's consumer has passed.
func (w *feedWorld) pruneRoute() {
	if w.consumers[oldSlot] >= w.newBegin {
		w.disk.routes[oldSlot].leg = 0
	}
}

// followRoute has the old slot's stream open the log that its route names now.
func (w *feedWorld) followRoute() {
	route := w.disk.routes[oldSlot]
	w.reading = cmp.Or(route.leg, route.feed)
}

func (w *feedWorld) dropSlot(slot int) { w.disk.routes[slot] = modelRoute{} }

// failJobs ends every job where it stands, as an error from the upstream or the mirror does.
func (w *feedWorld) failJobs() { w.creation, w.jobs = notCreating, [3]upkeepJob{} }

func (w *feedWorld) crash() {
	w.failJobs()
	w.reading = 0
}

func (w *feedWorld) promote() {
	if !w.promoted {
		w.disk, w.ends, w.promoted = w.mirror, w.mirrorEnds, true
		w.mirror, w.mirrorEnds = feedCatalog{}, [3]protocol.LSN{}
		w.crash()
	}
}

// forBoth makes two steps of one that takes a feed or a slot.
func forBoth[T any](name string, older, newer T, run func(*feedWorld, T)) []modelStep[feedWorld] {
	return []modelStep[feedWorld]{
		{name + " old", func(w *feedWorld) { run(w, older) }},
		{name + " new", func(w *feedWorld) { run(w, newer) }},
	}
}

var (
	// With these steps alone, every feed that no slot needs must go.
	feedSettlingSteps = slices.Concat(
		[]modelStep[feedWorld]{
			{"create", (*feedWorld).create}, {"copy catalog", (*feedWorld).copyCatalog},
			{"prune route", (*feedWorld).pruneRoute}, {"follow route", (*feedWorld).followRoute},
		},
		forBoth("receive", oldFeed, newFeed, (*feedWorld).receive),
		forBoth("copy log", oldFeed, newFeed, (*feedWorld).copyLog),
		forBoth("acknowledge", oldFeed, newFeed, (*feedWorld).acknowledge),
		forBoth("merge", oldFeed, newFeed, (*feedWorld).merge),
		forBoth("retire", oldFeed, newFeed, (*feedWorld).retire),
		forBoth("consume", oldSlot, newSlot, (*feedWorld).consume),
	)
	feedChanceSteps = slices.Concat(
		[]modelStep[feedWorld]{
			{"refuse", (*feedWorld).refuseCopy}, {"fail", (*feedWorld).failJobs},
			{"crash", (*feedWorld).crash}, {"promote", (*feedWorld).promote},
		},
		forBoth("drop slot", oldSlot, newSlot, (*feedWorld).dropSlot),
	)
)

// violation names the invariant that a state breaks, if any. What a promotion would lose shows in the state after it.
func (w feedWorld) violation() string {
	for _, id := range modelFeeds {
		if flaw := cmp.Or(w.fault, w.flawOfFeed(id), w.flawForSlot(oldSlot, id), w.flawForSlot(newSlot, id)); flaw != "" {
			return flaw
		}
	}
	atRest := settle(&w, feedSettlingSteps)
	if !atRest {
		return "the feeds do not come to rest"
	}
	for _, id := range modelFeeds {
		if w.oldestNeed(id) == 0 && w.disk.phases[id] != FeedAbsent {
			return "a feed that no slot needs stays in the phase " + string(w.disk.phases[id])
		}
	}
	if w.disk.phases[oldFeed] != FeedAbsent && w.disk.phases[newFeed] != FeedAbsent {
		return "two feeds stay, though one would do"
	}
	return w.fault
}

func (w *feedWorld) flawOfFeed(id FeedID) string {
	phase, strangers := w.disk.phases[id], w.stranger && id == newFeed
	switch {
	case strangers && w.upstream[id] == 0:
		return "a stranger's slot is dropped"
	case !strangers && w.upstream[id] != 0 && (phase == FeedAbsent || phase == FeedRetired):
		return "an upstream slot is leaked"
	case phase == FeedReceiving && (w.upstream[id] == 0 || w.upstream[id] > w.ends[id]):
		return "a feed that receives has no upstream slot that continues its log"
	case w.reading == id && phase == FeedAbsent:
		return "a log is deleted while a stream reads it"
	}
	return ""
}

func (w *feedWorld) flawForSlot(slot int, id FeedID) string {
	from := w.needs(&w.disk, slot, id)
	completeLeg := w.disk.routes[slot].feed != id && w.ends[id] >= w.newBegin
	switch {
	case from == 0:
	case w.ends[id] == 0 || w.begin(id) > from:
		return "a feed's log does not reach back to its slot"
	case w.disk.phases[id] != FeedReceiving && !completeLeg:
		return "a feed has stopped before it has all that its slot needs"
	// A promotion can bring back a slot that the upstream has been told to pass. Only the spool serves that one.
	case w.ack == AckDownstream && !w.promoted && (w.upstream[id] == 0 || w.upstream[id] > from):
		return "the upstream does not keep what a consumer lacks"
	}
	return ""
}

// TestAFeedSurvivesACrashBetweenAnyTwoSteps visits every state that the creation, merge and retirement of two feeds
// can reach, with any number of crashes and one promotion of the mirror.
func TestAFeedSurvivesACrashBetweenAnyTwoSteps(t *testing.T) {
	scenarios := map[string]struct {
		world feedWorld
		// goal is the route that the old slot must be able to get, and gone the feed that can then be deleted.
		goal modelRoute
		gone FeedID
	}{
		"the new feed has more history": {feedWorld{newBegin: oldBegin - 1}, modelRoute{feed: newFeed}, oldFeed},
		"the feeds begin together":      {feedWorld{newBegin: oldBegin}, modelRoute{feed: newFeed}, oldFeed},
		"the new feed has less history": {feedWorld{newBegin: oldBegin + 1}, modelRoute{feed: oldFeed}, newFeed},
		"a change of key": {
			feedWorld{newBegin: oldBegin + 1, rekeys: true}, modelRoute{feed: newFeed}, oldFeed,
		},
		"the name is taken": {feedWorld{newBegin: oldBegin, stranger: true}, modelRoute{}, oldFeed},
	}
	for name, scenario := range scenarios {
		for _, ack := range []AckMode{AckSpool, AckDownstream} {
			t.Run(name+"/"+string(ack), func(t *testing.T) {
				w := scenario.world
				w.ack, w.consumers = ack, [2]protocol.LSN{oldBegin, w.newBegin}
				w.disk.phases[oldFeed], w.disk.routes[oldSlot].feed = FeedReceiving, oldFeed
				w.ends[oldFeed], w.upstream[oldFeed] = oldBegin, oldBegin
				if w.stranger {
					w.upstream[newFeed] = 1
				}
				w.copyCatalog()
				states := explore(t, w, slices.Concat(feedSettlingSteps, feedChanceSteps), feedWorld.violation)
				requireReached(t, states, map[string]func(feedWorld) bool{
					"the slots on one feed, and the other deleted": func(w feedWorld) bool {
						shared := w.rekeys || w.disk.routes[newSlot] == scenario.goal
						return shared && w.disk.routes[oldSlot] == scenario.goal && w.disk.phases[scenario.gone] == FeedAbsent
					},
				})
			})
		}
	}
}
