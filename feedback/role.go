package feedback

import "slices"

// RoleState is a relay's place in the life cycle of a pair, which is a first relay and its mirror.
type RoleState string

const (
	// RoleNew is a data directory that has no lineage yet.
	RoleNew RoleState = "new"

	// RoleSingle is a first relay that no mirror has copied, so no relay can have replaced it.
	RoleSingle RoleState = "single"
	// RolePaired is a first relay that a mirror has copied, and that knows of no successor.
	RolePaired RoleState = "paired"
	// RoleUnsure is a paired relay after a start. Its mirror may have been promoted meanwhile, so it serves nobody.
	RoleUnsure RoleState = "unsure"
	// RoleOutdated is a first relay whose mirror has shown a newer catalog than this directory's.
	RoleOutdated RoleState = "outdated"
	// RoleReplaced is a first relay whose mirror was promoted. It never serves again, except by way of a mirror's states.
	RoleReplaced RoleState = "replaced"

	// RoleEmptyMirror is a mirror that has copied nothing.
	RoleEmptyMirror RoleState = "empty-mirror"
	// RoleReturning is a replaced relay that is to become its successor's mirror. It keeps its old data until that
	// successor answers.
	RoleReturning RoleState = "returning"
	// RolePartialMirror is a mirror that lacks a part of a log which the first relay's slots may need.
	RolePartialMirror RoleState = "partial-mirror"
	// RoleCompleteMirror is a mirror that has caught up since it last began a log in the middle.
	RoleCompleteMirror RoleState = "complete-mirror"
)

// Mirror reports whether the state is one of a mirror that is not promoted.
func (s RoleState) Mirror() bool { return slices.Contains(mirrorStates, s) }

// Ended reports whether a relay that enters the state must stop being a first relay.
func (s RoleState) Ended() bool { return s == RoleReplaced || s == RoleOutdated }

// Role is the state of a relay's life cycle. Only Step changes it.
type Role struct {
	State RoleState
	// Lineage is a random number that a relay shares with its mirrors, and with their mirrors after a promotion.
	// It is zero exactly in RoleNew and RoleEmptyMirror.
	Lineage uint64
	// Generation counts the promotions in the lineage. A mirror has the generation of the relay that it copies.
	Generation uint32
	// MustEvict says that a promoted relay has yet to end its predecessor's streams on the upstream. It does so
	// after it has created its fence, so that the predecessor finds the fence when it reconnects.
	MustEvict bool
	// Unbacked says that the relay waits for no mirror until one has caught up, since it has taken over from the relay
	// that it would wait for. In RoleReplaced it says that the directory may have the only copy of something.
	Unbacked bool
	// Archived says that the relay has had an archive, from which a restore may replace it.
	Archived bool
}

// Stored returns the role that a relay finds on disk after a crash in role r.
func (r Role) Stored() Role {
	if r.State == RoleUnsure {
		r.State = RolePaired
	}
	return r
}

// Promoted reports whether the relay took another's place. Such a relay keeps a fence on the upstream, which is
// a slot with its generation in the name.
func (r Role) Promoted() bool { return r.Generation > 0 && !r.State.Mirror() }

// fencesAhead is how many later generations' fences a relay asks for by name, where it does not list the upstream's
// slots. The next generation's is not enough, since only the newest fence is kept.
const fencesAhead = 4

// Replaceable reports whether a mirror or a restored directory may have taken a first relay's place.
func (r Role) Replaceable() bool { return r.State != RoleSingle || r.Archived }

// SuccessorFences returns the generations whose fences the relay must look for whenever it connects to the upstream.
func (r Role) SuccessorFences() (generations []uint32) {
	if !r.Replaceable() {
		return nil
	}
	for i := range uint32(fencesAhead) {
		generations = append(generations, r.Generation+1+i)
	}
	return generations
}

// RoleEventKind says what has happened to a relay, or what it is asked.
type RoleEventKind string

// Each kind's comment names the fields of RoleEvent that count for it.
const (
	// OnStart is the start of the relay: MirrorOf, WaitsForMirror, HasUpstream, OwnName, and a random Lineage.
	OnStart RoleEventKind = "start"
	// OnConsumer asks whether the relay may serve a consumer: AwaitsHello.
	OnConsumer RoleEventKind = "consumer"

	// OnHello is a mirror's handshake: the mirror's Lineage and Generation, and Newer.
	OnHello RoleEventKind = "hello"
	// OnPoll is a mirror's request for the catalog's changes: Named and Complete.
	OnPoll RoleEventKind = "poll"
	// OnNotice is a promoted mirror's word that it has taken over: its Lineage and Generation, and OnFence's fields.
	OnNotice RoleEventKind = "notice"
	// OnFence says that the upstream has a later generation's fence: WaitsForMirror and Ahead.
	// OnNoFence says that it has none.
	OnFence   RoleEventKind = "fence"
	OnNoFence RoleEventKind = "no-fence"
	// OnUnreached says that the upstream could not be asked for fences: WaitsForMirror.
	OnUnreached RoleEventKind = "unreached"
	// OnArchive says that the relay is about to use an archive.
	OnArchive RoleEventKind = "archive"
	// OnEvicted says that the predecessor's streams on the upstream were ended.
	OnEvicted RoleEventKind = "evicted"

	// OnAnswer is the first relay's answer to a poll, before any of it is stored: its Lineage and Generation.
	OnAnswer RoleEventKind = "answer"
	// OnCaughtUp says that a mirror's logs have all that the first relay had at its previous answer.
	OnCaughtUp RoleEventKind = "caught-up"
	// OnFellBehind says that the first relay has trimmed something that the mirror never got.
	OnFellBehind RoleEventKind = "fell-behind"
	// OnPromote is the operator's command, or a takeover: Force, FirstAnswers, KnowsCluster and PromoteAfter.
	OnPromote RoleEventKind = "promote"
	// OnFounded says that an empty relay has won the upstream's decision on who is the first: a random Lineage.
	OnFounded RoleEventKind = "founded"
)

// RoleEvent is an event with the facts that decide its outcome.
type RoleEvent struct {
	Kind       RoleEventKind
	Lineage    uint64
	Generation uint32

	// MirrorOf and PromoteAfter say that mirror.of and mirror.promote_after are set.
	MirrorOf, PromoteAfter bool
	// WaitsForMirror says that the relay names a mirror to wait for.
	WaitsForMirror bool
	// Ahead says that the relay has gone without that mirror, which has not caught up since.
	Ahead bool
	// HasUpstream says that the directory has recorded a slot on an upstream, and OwnName that the settings have its name.
	HasUpstream, OwnName bool
	// AwaitsHello says that the relay has just started, and its mirror still has time to show a newer catalog.
	AwaitsHello bool
	// Newer says that the mirror's catalog has writes which this relay's Ancestry lacks.
	Newer bool
	// Named says that the mirror is the one in mirror.wait_for, and Complete that it has caught up.
	Named, Complete bool
	// Force is the operator's --force, and FirstAnswers says that the first relay is alive.
	Force, FirstAnswers bool
	// KnowsCluster says that the mirror has learnt the cluster's system identifier.
	KnowsCluster bool
}

// RoleRefusal says why a relay refuses to start, or refuses a request. It is empty if the relay does not refuse.
type RoleRefusal string

// The refusals. The caller words them for the operator.
const (
	RefusedReplaced     RoleRefusal = "replaced"
	RefusedOutdated     RoleRefusal = "outdated"
	RefusedUnsure       RoleRefusal = "unsure"
	RefusedAwaitsHello  RoleRefusal = "awaits-hello"
	RefusedIsMirror     RoleRefusal = "is-mirror"
	RefusedIsFirst      RoleRefusal = "is-first"
	RefusedOtherLineage RoleRefusal = "other-lineage"
	RefusedFirstAnswers RoleRefusal = "first-answers"
	RefusedNoCopy       RoleRefusal = "no-copy"
	RefusedReturning    RoleRefusal = "returning"
	RefusedPartialCopy  RoleRefusal = "partial-copy"
)

// RoleStep is the outcome of an event.
type RoleStep struct {
	Next Role
	// Store says that Next must be durable before the relay answers the event or acts on Next.
	Store   bool
	Refusal RoleRefusal
}

// Step returns the outcome of an event, by the first row of roleTransitions that fits. An event that no row fits
// changes nothing, and is not refused.
func (r Role) Step(event RoleEvent) RoleStep {
	for _, row := range roleTransitions {
		if !row.fits(r, event) {
			continue
		}
		next := r
		if row.to != "" {
			next.State = row.to
		}
		if row.effect != nil {
			next = row.effect(next, event)
		}
		return RoleStep{Next: next, Store: next.Stored() != r.Stored(), Refusal: row.refuse}
	}
	return RoleStep{Next: r}
}
