package feedback

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// ShareID numbers the shares of one feed. A share is what a feed has for one key. Zero is that of the key which the
// feed was made for.
type ShareID uint32

// ShareRef names a share of a feed.
type ShareRef struct {
	Feed  FeedID  `json:"feed"`
	Share ShareID `json:"share,omitzero"`
}

// Route returns the route that has nothing but the share.
func (r ShareRef) Route() Route { return Route{Feed: r.Feed, Share: r.Share} }

// Basis is what a key's publications were when it began to share a feed with others. It is immutable.
type Basis struct {
	// Since is where the feed's log ended then. That is past all that the snapshot has.
	Since    protocol.LSN      `json:"since"`
	Snapshot protocol.Snapshot `json:"snapshot"`
	// Digest is Inventory.Digest of the publications.
	Digest string `json:"digest"`
	// Commands is the event trigger's count, if that is the evidence.
	Commands int64 `json:"commands,omitzero"`
}

// ApartReason says why a key is decoded apart from others of its database.
type ApartReason string

// The reasons. docs/sharing.md explains each.
const (
	ApartOff        ApartReason = "off"
	ApartNoEvidence ApartReason = "no_evidence"
	ApartPlugin     ApartReason = "other_plugin"
	ApartTwoPhase   ApartReason = "two_phase"
	ApartOptions    ApartReason = "options"
	ApartSettings   ApartReason = "settings"
	ApartNarrowed   ApartReason = "filter"
	ApartRoot       ApartReason = "partition_root"
	ApartMissing    ApartReason = "no_publication"
	ApartQuota      ApartReason = "quota"
	ApartNamed      ApartReason = "synchronous"
	ApartBacklog    ApartReason = "backlog"
	ApartBehind     ApartReason = "behind"
	ApartMoving     ApartReason = "moving"
	ApartChanged    ApartReason = "changed"
	ApartFailed     ApartReason = "failed"
	ApartLimit      ApartReason = "limit"
)

// Apart is a reason, and its cause in words. The zero value is none.
type Apart struct {
	Reason ApartReason `json:"reason"`
	Cause  string      `json:"cause"`
}

// Because returns the reason with a cause.
func (r ApartReason) Because(format string, args ...any) Apart {
	return Apart{Reason: r, Cause: fmt.Sprintf(format, args...)}
}

// Set reports whether there is a reason.
func (a Apart) Set() bool { return a.Reason != "" }

// Doubts has the shares that a feed cannot go on serving exactly, and why.
type Doubts map[ShareID]Apart

const (
	firstRejoinPause, longestRejoinPause = time.Second, 10 * time.Minute
	// splitMemory is how long a split counts towards the pause after a later one.
	splitMemory = 30 * time.Minute
)

// Splits remembers how often a key was split off lately. Each return costs all other keys a reconnection.
type Splits struct {
	// Last is why it was split off last.
	Last  Apart
	last  time.Time
	pause time.Duration
}

// With notes a split.
func (s Splits) With(now time.Time, why Apart) Splits {
	if s.Forgotten(now) {
		return Splits{Last: why, last: now, pause: firstRejoinPause}
	}
	return Splits{Last: why, last: now, pause: min(2*s.pause, longestRejoinPause)}
}

// Wait returns how much longer the key is to stay apart.
func (s Splits) Wait(now time.Time) time.Duration { return max(0, s.last.Add(s.pause).Sub(now)) }

// Forgotten reports whether the last split no longer counts.
func (s Splits) Forgotten(now time.Time) bool { return now.Sub(s.last) > min(splitMemory, 30*s.pause) }
