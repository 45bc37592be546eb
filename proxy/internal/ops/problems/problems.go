// Package problems decides what is wrong with a relay. The status, walrelay check, the page, the metrics, the alerts
// and the log all show its list, and none of them judges for itself.
//
// Judge is a pure function of Facts. A Journal remembers when each problem began, and logs its beginning and its end.
//
// To add a kind of problem, name it in package admin and in docs/problems.md, put what it depends on into Facts, and
// write a rule. A cause is a sentence that stands alone. Figures that change belong in the detail, since the cause is a
// label of a metric.
package problems

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// maxTextLength is the number of bytes after which a cause, a detail or a remedy is cut off.
const maxTextLength = 2000

// Facts are all that Judge goes by.
type Facts struct {
	Now time.Time
	// Status is nil for a relay that is not running. Its Problems are ignored.
	Status *admin.Status
	// StaleRoles are the roles whose entries in auth.users_file the upstream has refused.
	StaleRoles []string
	// MissingSlots are the slots that consumers have asked for of late, and that do not exist.
	MissingSlots []MissingSlot
	// AbsentAckSlots are the slots that upstream.ack_slots names, and that the relay does not have.
	AbsentAckSlots []protocol.SlotName
	// MissingRules has the rule of each slot to which a predecessor, or a mirror's first relay, gives more than this
	// relay's settings do.
	MissingRules map[protocol.SlotName]feedback.Rule
	// WaitsFor has the standbys and the slots that the primary waits for.
	WaitsFor feedback.Synchrony
	// Consumers has the application_name that each slot's consumer is expected to have.
	Consumers map[protocol.SlotName]string
	// PasswordFiles are the files with passwords that the settings lead to.
	PasswordFiles []PasswordFile
	// Retain is spool.retain. TrimmedUntil is when the newest data that the size limit has trimmed was received.
	Retain       time.Duration
	TrimmedUntil time.Time
	// Standstills is what Standstills.Observe returned for Status.
	Standstills map[Watched]Standstill
	Inspection  Inspection
}

// rule returns the problems of one kind, or of a few related kinds.
type rule func(Facts) []admin.Problem

var (
	// setupRules also apply to a relay that is not running.
	setupRules = []rule{exposedPasswords, inspected}
	// runningRules may count on Facts.Status.
	runningRules = []rule{
		notServing, upstreamState, upstreamWarnings, behindUpstream, staleLedger,
		damage, filling, retainGivenUp, archive, feedStates,
		slotStates, parkedSlots, slotsOnUpstream, missingSlots, recoveringSlots, slowSlots, stuckXmins,
		standIns, awaitedSlots, startingStreams, unwatchedSettings, unmovedFeeds,
		guard, standbys, mirror,
		reloads, missingRules, certificate, staleVerifiers,
	}
)

// Judge returns what is wrong, failures first. The list is never nil.
func Judge(f Facts) []admin.Problem {
	rules := setupRules
	if f.Status != nil {
		rules = slices.Concat(runningRules, setupRules)
	}
	list := []admin.Problem{}
	for _, find := range rules {
		for _, p := range find(f) {
			p.Cause, p.Detail, p.Remedy = clip(p.Cause), clip(p.Detail), clip(p.Remedy)
			list = append(list, p)
		}
	}
	slices.SortStableFunc(list, func(a, b admin.Problem) int { return cmp.Compare(rank(a.Level), rank(b.Level)) })
	return list
}

func rank(level admin.Level) int {
	if level == admin.Failure {
		return 0
	}
	return 1
}

func clip(text string) string {
	if len(text) > maxTextLength {
		text = text[:maxTextLength] + "…"
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

// withError completes a problem from an error. The error's message follows the cause, and its hint replaces the remedy.
func withError(p admin.Problem, err *protocol.Error) admin.Problem {
	if err != nil {
		p.Cause, p.Detail, p.Remedy = p.Cause+": "+err.Message, err.Detail, cmp.Or(err.Hint, p.Remedy)
	}
	return p
}

func date(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 MST") }
