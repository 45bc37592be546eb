package feedback

import (
	"time"
)

// Disabled is why every key is decoded apart if the operator says so.
var Disabled = ApartOff.Because("upstream.share is false")

// Limited is why a key with a slot that has a quota is decoded apart.
var Limited = ApartQuota.Because("one of its slots has a max_size or can be evicted, and others' changes would count")

// Candidate has the facts, short of the catalog, that decide whether a key shares a feed with others.
type Candidate struct {
	Asking
	TwoPhase, NoFailover bool
	// Slots counts those that go on from it. Moving says that one of them is being taken over or released, has changed its
	// key provisionally, or has yet to be checked after a fork. Limited says that one has a quota.
	Slots           int
	Moving, Limited bool
	// Named says that synchronous_standby_names has its feed's name.
	Named bool
	// Ready says that its feed has caught up, and has been streaming for a moment.
	Ready bool
	// Burdened says that the backlogs on its feed take much of the spool.
	Burdened bool
	Splits   Splits
}

// With returns the facts of a feed that has a further key.
func (c Candidate) With(other Candidate) Candidate {
	c.Slots, c.Limited, c.Splits = c.Slots+other.Slots, c.Limited || other.Limited, Splits{}
	return c
}

// ApartFrom says why the key does not join a feed now, if that does not take the catalog to tell.
func (c Candidate) ApartFrom(host Candidate, now time.Time) Apart {
	encoding, hostEncoding := c.Settings["client_encoding"], host.Settings["client_encoding"]
	switch {
	case c.Plugin.Opaque():
		return ApartPlugin.Because("the relay cannot tell which tables the messages of %s are about", c.Plugin)
	case c.TwoPhase:
		return ApartTwoPhase.Because("a prepared transaction can be decoded long after its publications have changed")
	case host.Plugin.Opaque(), host.TwoPhase, host.Limited, host.Named, host.Slots == 0:
		return ApartOptions.Because("no other feed of its database can take in a key")
	case c.Binary != host.Binary:
		return ApartOptions.Because("one stream cannot have both text and binary values")
	case encoding != hostEncoding:
		return ApartOptions.Because("its client_encoding is %q, and another feed's is %q", encoding, hostEncoding)
	case c.NoFailover != host.NoFailover:
		return ApartOptions.Because("only one of two feeds waits for synchronized_standby_slots")
	case c.Limited:
		return Limited
	case c.Named:
		return ApartNamed.Because("synchronous_standby_names names its feed")
	case c.Burdened || host.Burdened:
		return ApartBacklog.Because("a slot on its feed, or on the one that it would join, has a large backlog")
	case c.Splits.Wait(now) > 0:
		return c.Splits.Last
	case c.Moving:
		return ApartMoving.Because("one of its slots is being taken over, released or given another key")
	case !c.Ready || !host.Ready || host.Splits.Wait(now) > 0 ||
		len(c.Settings) != len(ShapingSettings) || len(host.Settings) != len(ShapingSettings):
		return ApartBehind.Because("its feed, or the one that it would join, has yet to catch up and settle")
	}
	return Apart{}
}

// MayFollow reports whether the key's slots may go on from a share with the same key on another feed.
func (c Candidate) MayFollow(twin Candidate) bool {
	return c.Ready && twin.Ready && !c.Moving && !c.Named && !c.Limited && !c.Burdened && !twin.Burdened
}

const firstRefusalPause, longestRefusalPause = 2 * time.Second, time.Minute

// Refusal remembers that the catalog has kept a key from joining a feed. Only another look shows when that is over.
type Refusal struct {
	Apart
	at    time.Time
	pause time.Duration
}

// Again notes a further refusal.
func (r Refusal) Again(why Apart, now time.Time) Refusal {
	return Refusal{Apart: why, at: now, pause: min(max(2*r.pause, firstRefusalPause), longestRefusalPause)}
}

// Due reports whether it is time for another look.
func (r Refusal) Due(now time.Time) bool { return now.Sub(r.at) >= r.pause }
