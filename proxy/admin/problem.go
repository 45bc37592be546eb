package admin

import (
	"strings"
	"time"
)

// Problem is one entry in the list of what is wrong with a relay. Every command, page and metric shows that one list.
type Problem struct {
	Kind ProblemKind `json:"kind"`
	// Level is Warning or Failure.
	Level Level `json:"level"`
	// Subject names what has the problem, such as "upstream" or "slot billing".
	Subject string `json:"subject"`
	// Cause says what is wrong, and Remedy what to do. Detail has the figures that change while the problem lasts.
	Cause  string `json:"cause"`
	Detail string `json:"detail,omitempty"`
	Remedy string `json:"remedy"`
	// Since is when the running relay first saw the problem.
	Since time.Time `json:"since,omitzero"`
	// Server is the address of the server that a problem of the set-up is about, if any.
	Server string `json:"server,omitempty"`
}

// ProblemKind names a kind of problem. The names stay the same from release to release, and the words may not.
type ProblemKind string

// The kinds of problem, apart from those of the set-up. docs/problems.md describes each.
const (
	KindNotServing      ProblemKind = "not_serving"
	KindUpstreamDown    ProblemKind = "upstream_down"
	KindUpstreamHalted  ProblemKind = "upstream_halted"
	KindUpstreamWarning ProblemKind = "upstream_warning"
	KindBehindUpstream  ProblemKind = "behind_upstream"
	KindLedgerStale     ProblemKind = "ledger_stale"

	KindSpoolFull     ProblemKind = "spool_full"
	KindSpoolFilling  ProblemKind = "spool_filling"
	KindSpoolDamaged  ProblemKind = "spool_damaged"
	KindRetainGivenUp ProblemKind = "retain_given_up"

	KindArchiveDown    ProblemKind = "archive_down"
	KindArchiveBehind  ProblemKind = "archive_behind"
	KindArchiveDamaged ProblemKind = "archive_damaged"
	KindArchiveSlot    ProblemKind = "archive_slot"

	KindFeedFailed    ProblemKind = "feed_failed"
	KindFeedDown      ProblemKind = "feed_down"
	KindFeedSetAside  ProblemKind = "feed_set_aside"
	KindShareStuck    ProblemKind = "share_stuck"
	KindFeedWarning   ProblemKind = "feed_warning"
	KindFeedNotCopied ProblemKind = "feed_not_copied"

	KindSlotLost        ProblemKind = "slot_lost"
	KindSlotParked      ProblemKind = "slot_parked"
	KindCannotPark      ProblemKind = "cannot_park"
	KindSlotHeld        ProblemKind = "slot_held"
	KindResyncFailed    ProblemKind = "resync_failed"
	KindSlotRecovering  ProblemKind = "slot_recovering"
	KindSlotMissing     ProblemKind = "slot_missing"
	KindSlotOnUpstream  ProblemKind = "slot_on_upstream"
	KindConsumerFailing ProblemKind = "consumer_failing"
	KindConsumerWaiting ProblemKind = "consumer_waiting"
	KindSlotInactive    ProblemKind = "slot_inactive"
	KindSlotLagging     ProblemKind = "slot_lagging"
	KindXminStuck       ProblemKind = "xmin_stuck"

	KindStandInDown       ProblemKind = "stand_in_down"
	KindSlotAwaited       ProblemKind = "slot_awaited"
	KindSettingsUnwatched ProblemKind = "settings_unwatched"
	KindFeedUnmoved       ProblemKind = "feed_unmoved"

	KindGuardStuck      ProblemKind = "guard_stuck"
	KindStandbyNotReady ProblemKind = "standby_not_ready"
	KindMirrorDown      ProblemKind = "mirror_down"
	KindMirrorUnsafe    ProblemKind = "mirror_unsafe"

	KindRuleMissing         ProblemKind = "rule_missing"
	KindReloadRefused       ProblemKind = "reload_refused"
	KindRestartPending      ProblemKind = "restart_pending"
	KindCertificateExpiring ProblemKind = "certificate_expiring"
	KindStaleVerifier       ProblemKind = "stale_verifier"
	KindPasswordsExposed    ProblemKind = "passwords_exposed"
)

const setupPrefix = "setup_"

// SetupKind returns the kind of the problems that an inspection of the set-up finds under a topic.
func SetupKind(topic Topic) ProblemKind { return ProblemKind(setupPrefix + topic) }

// SetupTopic is the inverse of SetupKind. ofSetup is false for any other kind.
func (k ProblemKind) SetupTopic() (topic Topic, ofSetup bool) {
	name, ofSetup := strings.CutPrefix(string(k), setupPrefix)
	return Topic(name), ofSetup
}
