package feedback

import (
	"cmp"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// MaxWorkers is the highest value of a slot's setting parallel.
const MaxWorkers = 16

const (
	// A round is one group for each worker. The first is sized to take firstRound, and each one that beats the plain
	// stream doubles that, up to longestRound. They must be long, since a subscriber may start a process for every group.
	firstRound, longestRound = 250 * time.Millisecond, time.Second
	// A group's size in bytes lies between these.
	minGroup, maxGroup = 8 << 10, 8 << 20
	// plainShare is how many plain batches have the size of a first group.
	plainShare = 8
	// maxStreamed is the size of a worker's queue on the subscriber. A larger transaction would overlap with no other.
	maxStreamed = 16 << 20

	// Plain batches are timed for probeTime, again after each probeInterval. Groups are judged after each trialTime.
	probeTime, probeInterval, trialTime = 100 * time.Millisecond, 30 * time.Second, time.Second
	// A subscriber is slow at first, while it loads its caches. So unless its first groups are clearGain times as fast,
	// plain batches are timed again at once.
	clearGain = 2
	// After groups have been slower, the stream is plain for a time that doubles between these.
	minRest, maxRest = 8 * time.Second, 2 * time.Minute
	// After hotBatches in a row have collided, the stream is plain for hotRest. Larger groups would collide at once.
	hotBatches, hotRest = 3, time.Second
	// linkFill is for how many round trips there may always be work on its way. The speed that the reports show is no
	// higher than that work allows, so it must be several times what the link holds for the two to grow.
	linkFill = 4
	// ReplyPatience is how long a stream waits for a report on its batches. Then only the socket holds it back.
	ReplyPatience = 10 * time.Second
)

// Batch is some consecutive transactions, after which the subscriber is asked for a report. It is a group, which goes
// to a parallel worker as one transaction, or else plain.
type Batch struct {
	Group bool
	// Span reaches from the first transaction's commit LSN to the end of the last.
	Span
	Bytes int
	// Compared says of a plain batch that its changes were compared with those of the one before. Collided says that it
	// builds on them, so that as groups the two would not have overlapped.
	Compared, Collided bool
	// Began is when the stream took the first transaction, and Ended when it had sent the last one's commit.
	Began, Ended time.Time
}

// speed is how fast a subscriber has applied some batches.
type speed struct {
	batches, bytes int
	took           time.Duration
}

func (s speed) with(other speed) speed {
	return speed{batches: s.batches + other.batches, bytes: s.bytes + other.bytes, took: s.took + other.took}
}

func (s speed) perSecond() float64 { return float64(s.bytes) / max(s.took, time.Microsecond).Seconds() }

// Pacer decides how large a stream's batches are, and whether groups are worth it. It times both kinds by the
// subscriber's reports, and keeps to the faster. Where groups do not help, they cost only their trials.
//
// It also keeps few batches on their way. Otherwise a slow subscriber's backlog would lie in the sockets, where it can
// no longer be grouped.
type Pacer struct {
	Workers int
	// Timeout is how long the subscriber may be silent, or zero. It is silent while it waits for a worker's commit.
	Timeout time.Duration

	// unreported are the batches that have been sent and not reported, oldest first. bytes is their sum.
	unreported []Batch
	bytes      int
	lastReport time.Time
	// roundTrip is the shortest time from a batch's end to its report.
	roundTrip time.Duration
	// perWorker is how many bytes a worker applies in a second.
	perWorker float64

	// roundTime is how long the next round is to take, or zero before the first.
	roundTime time.Duration

	plain, round, trial speed
	probedAt, restUntil time.Time
	rest                time.Duration
	// warm says that groups have been judged once.
	warm bool
	// collisions counts the last plain batches that have collided. apart says that the last one which was compared has
	// not.
	collisions int
	apart      bool
}

// Size returns how many bytes the next batch of a kind is to have.
func (p *Pacer) Size(group bool) int {
	switch {
	case !group:
		return p.workFor(0) / plainShare
	case p.roundTime == 0: // The subscriber has yet to show that it has the workers, so it gets the work of two.
		return 2 * p.workFor(0) / p.Workers
	}
	return p.workFor(p.roundTime)
}

// workFor returns how many bytes a worker applies in some time, or in a first round if that is longer.
func (p *Pacer) workFor(target time.Duration) int {
	target = max(target, firstRound, 3*p.roundTrip)
	if p.Timeout > 0 {
		target = min(target, p.Timeout/16)
	}
	return int(min(max(p.perWorker*target.Seconds(), minGroup), maxGroup))
}

// Streams reports whether a worker would get through a transaction of that size well within the timeout.
func (p *Pacer) Streams(bytes int) bool { return bytes <= min(maxStreamed, 8*p.workFor(p.roundTime)) }

// Resting reports whether groups have lately been slower than the plain stream.
func (p *Pacer) Resting(now time.Time) bool { return now.Before(p.restUntil) }

// Groups reports whether the next batch should be a group.
func (p *Pacer) Groups(now time.Time) bool {
	return !p.Resting(now) && p.plain.took >= probeTime && p.apart
}

// WaitUntil returns until when the stream must wait for a report before it begins another batch. That is the zero time
// if there is no need to.
func (p *Pacer) WaitUntil() time.Time {
	n := len(p.unreported)
	switch {
	case n < 2, n <= p.Workers+2 && p.bytes < (p.Workers+1)*p.Size(p.unreported[n-1].Group):
		return time.Time{}
	case float64(p.bytes) < p.perWorker*(linkFill*p.roundTrip).Seconds():
		return time.Time{}
	}
	return p.began(p.unreported[0]).Add(ReplyPatience)
}

// began returns when the subscriber could begin with the oldest batch.
func (p *Pacer) began(b Batch) time.Time {
	if p.lastReport.After(b.Began) {
		return p.lastReport
	}
	return b.Began
}

// Sent notes that all of a batch has been sent.
func (p *Pacer) Sent(b Batch) {
	const maxUnreported = 1024 // This many gather only if the consumer reports nothing.
	p.noteCollision(b)
	p.bytes += b.Bytes
	if n := len(p.unreported); n == maxUnreported {
		last := &p.unreported[n-1]
		last.To, last.Bytes, last.Group = b.To, last.Bytes+b.Bytes, last.Group || b.Group
		return
	}
	p.unreported = append(p.unreported, b)
}

func (p *Pacer) noteCollision(b Batch) {
	if !b.Compared {
		return
	}
	p.collisions, p.apart = p.collisions+1, !b.Collided
	switch {
	case !b.Collided:
		p.collisions = 0
	case p.collisions == hotBatches:
		p.collisions, p.restUntil = 0, b.Ended.Add(hotRest)
	}
}

// Report notes that the subscriber has got past a position, and reports whether that ends a batch.
func (p *Pacer) Report(pos protocol.LSN, now time.Time) (progress bool) {
	for len(p.unreported) > 0 && p.unreported[0].To <= pos {
		b := p.unreported[0]
		sample, first := speed{batches: 1, bytes: b.Bytes, took: now.Sub(p.began(b))}, p.lastReport.IsZero()
		p.unreported, p.bytes, p.lastReport, progress = p.unreported[1:], p.bytes-b.Bytes, now, true
		p.roundTrip = min(cmp.Or(p.roundTrip, time.Second), max(1, now.Sub(b.Ended)))
		switch {
		case b.Group:
			p.timeGroup(sample, now)
		case !first || sample.took >= probeTime: // A subscriber's first changes load its caches.
			p.timePlain(sample, now)
		}
	}
	return progress
}

func (p *Pacer) timePlain(sample speed, now time.Time) {
	if p.plain.took > 2*trialTime { // Older batches count less and less.
		p.plain = speed{bytes: p.plain.bytes / 2, took: p.plain.took / 2}
	}
	p.plain, p.probedAt = p.plain.with(sample), now
	if p.plain.took >= probeTime/10 {
		p.perWorker = p.plain.perSecond()
	}
}

func (p *Pacer) timeGroup(sample speed, now time.Time) {
	if p.Resting(now) { // It was on its way when groups were found slower.
		return
	}
	p.round = p.round.with(sample)
	if p.round.batches < p.Workers {
		return
	}
	p.perWorker = p.round.perSecond() / float64(p.Workers)
	p.roundTime = max(p.roundTime, firstRound)
	if p.round.perSecond() > p.plain.perSecond() {
		p.roundTime = min(2*p.roundTime, longestRound)
	}
	p.trial, p.round = p.trial.with(p.round), speed{}
	switch {
	case p.trial.took < trialTime:
		return
	case !p.Groups(now): // These were on their way when the stream went plain.
	case p.trial.perSecond() < p.plain.perSecond():
		p.rest = min(max(2*p.rest, minRest), maxRest)
		p.restUntil, p.roundTime, p.plain, p.apart = now.Add(p.rest), 0, speed{}, false
	case now.Sub(p.probedAt) >= probeInterval:
		p.rest, p.plain, p.apart = 0, speed{}, false
	case !p.warm && p.trial.perSecond() < clearGain*p.plain.perSecond():
		p.plain, p.apart = speed{}, false
	}
	p.trial, p.warm = speed{}, true
}

// Unconfirmed returns the span of the groups that the subscriber has not reported. It is empty if there are none.
func (p *Pacer) Unconfirmed() (span Span) {
	for _, b := range p.unreported {
		if b.Group {
			span = Span{From: cmp.Or(span.From, b.From), To: b.To}
		}
	}
	return span
}
