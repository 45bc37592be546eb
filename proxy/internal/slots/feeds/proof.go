package feeds

import (
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Proof says when the upstream was known to have a feed's history, since the relay started.
type Proof struct {
	mu sync.Mutex
	// The latest stream that showed the history began at since. The history
	// was last known to be there at until, and still is while running is set.
	since, until time.Time
	running      bool
	// run stands for the server of that stream, and its start. It may be empty.
	run string
}

// Begin notes that a stream from a run of a server has shown the history. The result must be called when it ends.
func (p *Proof) Begin(run string) (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since, p.running, p.run = time.Now(), true, run
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.until, p.running = time.Now(), false
	}
}

// Renew notes that the history was shown just now, by other means than the feed's stream.
func (p *Proof) Renew() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.until = time.Now()
}

func (p *Proof) began() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since
}

// HeldSince reports whether the history was known to be there at some moment from t on.
func (p *Proof) HeldSince(t time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.running || !p.until.Before(t)
}

// ShownBy is HeldSince, if the latest stream came from that run of a server.
func (p *Proof) ShownBy(run string, t time.Time) bool {
	p.mu.Lock()
	same := run != "" && run == p.run
	p.mu.Unlock()
	return same && p.HeldSince(t)
}

// Continues reports whether all that another feed has lies on this one's history. Timelines do not
// show a restored server, so the upstream must have had the other's history since this one's stream began.
func (f *Feed) Continues(other *Feed) bool {
	ours, theirs := f.Record(), other.Record()
	_, end := other.Range()
	return ours.SystemID == theirs.SystemID && ours.History.Fork(theirs.History) >= end &&
		!f.lost() && !other.lost() && other.Proof.HeldSince(f.Proof.began())
}

// lost reports whether the feed has stopped at a gap or a fork. An upstream relay has the feed's history
// even then, and says so only by its error.
func (f *Feed) lost() bool {
	failure := f.Status().Failure
	return f.Record().Diverged != nil || failure != nil && failure.Code == protocol.ObjectNotInPrerequisiteState
}
