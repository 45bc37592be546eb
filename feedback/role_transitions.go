package feedback

import "slices"

// roleTransition is one row of the table of a relay's life cycle.
type roleTransition struct {
	on   RoleEventKind
	from roleStates
	// when narrows the row down. If it is nil, the row fits every such event.
	when func(Role, RoleEvent) bool
	// to is the next state. If it is empty, the state stays.
	to RoleState
	// effect, if set, changes the role's other fields.
	effect func(Role, RoleEvent) Role
	refuse RoleRefusal
}

func (t roleTransition) fits(r Role, event RoleEvent) bool {
	return t.on == event.Kind && slices.Contains(t.from, r.State) && (t.when == nil || t.when(r, event))
}

type roleStates []RoleState

var (
	mirrorStates = roleStates{RoleEmptyMirror, RoleReturning, RolePartialMirror, RoleCompleteMirror}
	// copyStates are the states of a mirror that has copied something.
	copyStates = roleStates{RolePartialMirror, RoleCompleteMirror}
	// runningStates are the states in which a first relay goes on running.
	runningStates = roleStates{RoleSingle, RolePaired, RoleUnsure}
	// firstStates are the states of a directory that is not a mirror's, and was not replaced.
	firstStates = roleStates{RoleNew, RoleSingle, RolePaired, RoleUnsure, RoleOutdated}
)

// roleTransitions is the whole life cycle of a relay's role. The first row that fits counts.
var roleTransitions = []roleTransition{
	// At a start, the settings must agree with the directory. A first relay may have mirror.of, for its return.
	{on: OnStart, from: roleStates{RoleReplaced}, when: mayReturn, to: RoleReturning, effect: noteEviction},
	{on: OnStart, from: roleStates{RoleReplaced}, refuse: RefusedReplaced},
	{on: OnStart, from: mirrorStates, when: lacksMirrorOf, refuse: RefusedIsMirror},
	{on: OnStart, from: firstStates, when: wouldMirrorOverData, refuse: RefusedIsFirst},
	{on: OnStart, from: firstStates, when: wouldMirror, to: RoleEmptyMirror, effect: forgetLineage},
	{on: OnStart, from: roleStates{RoleNew}, to: RoleSingle, effect: adoptLineage},
	// An operator gives up a mirror's newer catalog by starting the first relay without mirror.wait_for.
	{on: OnStart, from: roleStates{RoleOutdated}, when: waitsForMirror, refuse: RefusedOutdated},
	{on: OnStart, from: roleStates{RoleOutdated, RolePaired}, to: RoleUnsure},

	// Only a first relay that knows of no successor serves.
	{on: OnConsumer, from: roleStates{RoleReplaced}, refuse: RefusedReplaced},
	{on: OnConsumer, from: roleStates{RoleOutdated}, refuse: RefusedOutdated},
	{on: OnConsumer, from: roleStates{RoleNew, RoleUnsure}, refuse: RefusedUnsure},
	{on: OnConsumer, from: mirrorStates, refuse: RefusedIsMirror},
	{on: OnConsumer, from: runningStates, when: awaitsHello, refuse: RefusedAwaitsHello},

	// A first relay never overwrites a copy that has more than its own directory.
	{on: OnHello, from: roleStates{RoleReplaced}, refuse: RefusedReplaced},
	{on: OnHello, from: roleStates{RoleOutdated}, refuse: RefusedOutdated},
	{on: OnHello, from: runningStates, when: copiedAnotherRelay, refuse: RefusedOtherLineage},
	{on: OnHello, from: runningStates, when: copiedNewerCatalog, to: RoleOutdated, refuse: RefusedOutdated},

	// A relay records that it has a mirror before the mirror gets anything. A mirror that polls is not promoted.
	{on: OnPoll, from: roleStates{RoleReplaced}, refuse: RefusedReplaced},
	{on: OnPoll, from: roleStates{RoleOutdated}, refuse: RefusedOutdated},
	{on: OnPoll, from: runningStates, when: namedMirrorIsComplete, to: RolePaired, effect: noteBacking},
	{on: OnPoll, from: roleStates{RoleSingle}, to: RolePaired},
	{on: OnPoll, from: roleStates{RoleUnsure}, when: isNamedMirror, to: RolePaired},
	{on: OnPoll, from: roleStates{RoleUnsure}, refuse: RefusedUnsure},

	// A relay learns of its successor from the successor itself, or from a fence on the upstream.
	{on: OnNotice, from: roleStates{RoleReplaced}, when: isSuccessor, refuse: RefusedReplaced},
	{on: OnNotice, from: firstStates, when: isSuccessor, to: RoleReplaced, effect: noteLoss, refuse: RefusedReplaced},
	{on: OnFence, from: roleStates{RoleReplaced}, refuse: RefusedReplaced},
	{on: OnFence, from: firstStates, to: RoleReplaced, effect: noteLoss, refuse: RefusedReplaced},
	{on: OnNoFence, from: roleStates{RoleUnsure}, to: RolePaired},
	// A relay that names no mirror serves through an outage of the upstream, at the risk of having been replaced.
	{on: OnUnreached, from: roleStates{RoleUnsure}, when: waitsForNoMirror, to: RolePaired},
	{on: OnArchive, from: runningStates, effect: noteArchive},
	{on: OnEvicted, from: runningStates, effect: noteEviction},

	// A mirror begins anew with each generation, whose feeds can have the same numbers and other contents.
	{on: OnAnswer, from: roleStates{RoleEmptyMirror}, to: RolePartialMirror, effect: adoptLineage},
	{on: OnAnswer, from: roleStates{RoleReturning}, when: isSuccessor, to: RolePartialMirror, effect: adoptLineage},
	{on: OnAnswer, from: roleStates{RoleReturning}, refuse: RefusedOtherLineage},
	{on: OnAnswer, from: copyStates, when: isStrangerOrPredecessor, refuse: RefusedOtherLineage},
	{on: OnAnswer, from: copyStates, when: isSuccessor, to: RolePartialMirror, effect: adoptLineage},
	{on: OnCaughtUp, from: roleStates{RolePartialMirror}, to: RoleCompleteMirror},
	{on: OnFellBehind, from: roleStates{RoleCompleteMirror}, to: RolePartialMirror},

	// A promotion begins a generation. Even force cannot promote a mirror that has nothing to serve.
	{on: OnPromote, from: mirrorStates, when: firstAnswersUnforced, refuse: RefusedFirstAnswers},
	{on: OnPromote, from: roleStates{RoleEmptyMirror}, refuse: RefusedNoCopy},
	{on: OnPromote, from: roleStates{RoleReturning}, refuse: RefusedReturning},
	{on: OnPromote, from: copyStates, when: lacksCluster, refuse: RefusedNoCopy},
	{on: OnPromote, from: roleStates{RolePartialMirror}, when: unforced, refuse: RefusedPartialCopy},
	{on: OnPromote, from: copyStates, to: RoleSingle, effect: beginGeneration},
	{on: OnFounded, from: roleStates{RoleEmptyMirror}, to: RoleSingle, effect: adoptLineage},
}

func lacksMirrorOf(_ Role, e RoleEvent) bool        { return !e.MirrorOf }
func wouldMirror(r Role, e RoleEvent) bool          { return e.MirrorOf && !r.Promoted() && !e.OwnName }
func mayReturn(r Role, e RoleEvent) bool            { return e.MirrorOf && !r.Unbacked }
func wouldMirrorOverData(r Role, e RoleEvent) bool  { return wouldMirror(r, e) && e.HasUpstream }
func waitsForMirror(_ Role, e RoleEvent) bool       { return e.WaitsForMirror }
func waitsForNoMirror(_ Role, e RoleEvent) bool     { return !e.WaitsForMirror }
func awaitsHello(_ Role, e RoleEvent) bool          { return e.AwaitsHello }
func isNamedMirror(_ Role, e RoleEvent) bool        { return e.Named }
func firstAnswersUnforced(_ Role, e RoleEvent) bool { return e.FirstAnswers && !e.Force }
func lacksCluster(_ Role, e RoleEvent) bool         { return !e.KnowsCluster }
func unforced(_ Role, e RoleEvent) bool             { return !e.Force }

func namedMirrorIsComplete(_ Role, e RoleEvent) bool { return e.Named && e.Complete }

func isSuccessor(r Role, e RoleEvent) bool {
	return e.Lineage == r.Lineage && e.Generation > r.Generation
}

func isStrangerOrPredecessor(r Role, e RoleEvent) bool {
	return e.Lineage != r.Lineage || e.Generation < r.Generation
}

// copiedAnotherRelay reports whether a mirror's copy is from another lineage, or from a successor of this relay.
func copiedAnotherRelay(r Role, e RoleEvent) bool {
	return e.Lineage != 0 && (e.Lineage != r.Lineage || e.Generation > r.Generation)
}

// copiedNewerCatalog ignores a mirror without a lineage: it has copied nothing, whatever its directory once was.
func copiedNewerCatalog(_ Role, e RoleEvent) bool { return e.Lineage != 0 && e.Newer }

// forgetLineage drops the lineage of a relay that never reached an upstream, and so has no data.
func forgetLineage(r Role, _ RoleEvent) Role { return Role{State: r.State} }

func adoptLineage(r Role, e RoleEvent) Role {
	r.Lineage, r.Generation = e.Lineage, e.Generation
	return r
}

func beginGeneration(r Role, e RoleEvent) Role {
	r.Generation++
	r.MustEvict, r.Unbacked = true, e.PromoteAfter
	return r
}

func noteArchive(r Role, _ RoleEvent) Role {
	r.Archived = true
	return r
}

func noteBacking(r Role, _ RoleEvent) Role {
	r.Unbacked = false
	return r
}

// noteLoss records whether the relay has acknowledged without a mirror, and so may have what its successor lacks.
func noteLoss(r Role, e RoleEvent) Role {
	r.Unbacked = r.Unbacked || !e.WaitsForMirror || e.Ahead
	return r
}

func noteEviction(r Role, _ RoleEvent) Role {
	r.MustEvict = false
	return r
}
