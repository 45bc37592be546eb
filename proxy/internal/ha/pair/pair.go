// Package pair is a first relay's side of a pair: how far its mirror has come, and whether
// it is still the one that may serve. It is the only writer of the role of a relay that serves.
//
// Each promotion of a mirror begins a generation, whose relay leaves a mark on the upstream: a
// slot <name>_g<generation> that holds nothing. A relay that has ever had a mirror looks for the
// marks of the next generations whenever it connects, and after a start serves nobody until it knows.
package pair

import (
	"cmp"
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
)

const (
	// PollTimeout is the longest that a mirror's request for changes is kept waiting.
	PollTimeout = time.Second
	// GoneAfter is the silence after which either relay takes the other for gone.
	GoneAfter = 5 * PollTimeout
	// awaitTimeout is how long a mirror that is there may take.
	awaitTimeout = 5 * time.Second
)

// Pair is safe for concurrent use.
type Pair struct {
	// Mirror is the one that acknowledgements wait for, if any.
	Mirror protocol.SlotName

	catalog *spool.Catalog
	log     *zap.Logger
	moved   notify.Broadcast
	// fenceFailed fires when unfenced is set.
	fenceFailed notify.Broadcast
	// ended is closed once the role says that the relay must not serve.
	ended chan struct{}
	// ancestry is that of the catalog at the start.
	ancestry feedback.Ancestry

	roleMu sync.Mutex
	role   spool.Role

	mu sync.Mutex
	// sure says that no later generation is known to exist, and marked that the upstream was looked at.
	sure, marked bool
	// hearingUntil is how long the relay waits after its start for a mirror to show its state. It is zero once one has.
	hearingUntil time.Time
	// unfenced says why the relay before may not learn through the upstream that it was replaced.
	unfenced error
	lastSeen time.Time
	version  spool.Version
	// wal only grows, and is zero until it passes walAtStart: a lower flush would move the upstream slot back.
	wal, walAtStart protocol.LSN
	feeds           map[feedback.FeedID]feedCopy
}

// feedCopy is how far the mirror has a feed, on the history of a timeline.
type feedCopy struct {
	timeline protocol.TimelineID
	end      protocol.LSN
}

// Open refuses a directory whose relay was replaced, or that is outdated. From then on the catalog's writes are stamped.
func Open(mirror protocol.SlotName, store *spool.Spool, log *zap.Logger) (*Pair, error) {
	catalog := store.Catalog()
	role, err := openRole(catalog, mirror)
	if err != nil {
		return nil, err
	}
	p := &Pair{
		Mirror: mirror, catalog: catalog, log: log, role: role, ended: make(chan struct{}),
		sure: !role.Mirrored, marked: !role.Mirrored && role.Generation == 0, feeds: map[feedback.FeedID]feedCopy{},
	}
	if p.ancestry, err = catalog.BeginRun(role.Generation); err != nil {
		return nil, err
	}
	if role.Mirrored || mirror != "" && len(p.ancestry) > 0 {
		p.hearingUntil = time.Now().Add(hearingTime)
	}
	if view := store.WAL().View(); view.Started() {
		p.walAtStart = view.End()
	}
	return p, nil
}

// openRole gives a directory its lineage at the first start, so that a mirror knows even the earliest copy of it.
// A relay that names no mirror may serve from an outdated directory, until a mirror objects again.
func openRole(catalog *spool.Catalog, mirror protocol.SlotName) (spool.Role, error) {
	role, err := catalog.Role()
	switch {
	case err != nil:
		return role, err
	case role.Replaced:
		return role, ErrReplaced
	case role.Outdated && mirror != "":
		return role, ErrOutdated
	case role.Lineage != 0 && !role.Outdated:
		return role, nil
	}
	role.Lineage, role.Outdated = cmp.Or(role.Lineage, rand.Uint64()|1), false
	return role, catalog.PutRole(role)
}

// ErrReplaced ends a relay, and keeps it from starting.
var ErrReplaced error = protocol.Fatalf(protocol.CannotConnectNow, "this relay was replaced by its mirror, and must not serve").
	WithHint("To make it the mirror of its successor, start it on an empty data directory, with mirror.of and another name.")

// Role returns what the catalog has.
func (p *Pair) Role() spool.Role {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	return p.role
}

// Enroll durably notes that there is a mirror, before that gets anything.
func (p *Pair) Enroll() (spool.Role, error) {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	if p.role.Mirrored {
		return p.role, nil
	}
	next := p.role
	next.Mirrored = true
	if err := p.catalog.PutRole(next); err != nil {
		return next, err
	}
	p.role = next
	return next, nil
}

// Replace durably ends this relay's service, and returns ErrReplaced.
func (p *Pair) Replace() error { return p.end(func(r *spool.Role) { r.Replaced = true }) }

// end durably notes why the relay must not serve, ends it, and returns that reason.
func (p *Pair) end(note func(*spool.Role)) error {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	before := p.role
	note(&p.role)
	if p.role == before {
		return refusal(p.role)
	}
	if refusal(before) == nil {
		defer close(p.ended)
	}
	if err := p.catalog.PutRole(p.role); err != nil {
		return err
	}
	return refusal(p.role)
}

// refusal returns why a relay in that role must not serve, or nil.
func refusal(role spool.Role) error {
	switch {
	case role.Replaced:
		return ErrReplaced
	case role.Outdated:
		return ErrOutdated
	}
	return nil
}

// MayServe fails unless the relay knows that it was not replaced, and its mirror has had time to object to its state.
func (p *Pair) MayServe() error {
	if err := p.MayBeCopied(); err != nil {
		return err
	}
	if p.hearingLeft() > 0 {
		return protocol.Fatalf(protocol.CannotConnectNow, "the relay has just started, and waits a moment to hear from its mirror")
	}
	return nil
}

// MayBeCopied fails unless the relay knows that it was not replaced.
func (p *Pair) MayBeCopied() error {
	if err := refusal(p.Role()); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sure {
		return nil
	}
	return protocol.Fatalf(protocol.CannotConnectNow, "the relay cannot tell yet whether its mirror has replaced it").
		WithHint("It needs to reach the upstream or its mirror. If both are gone for good, start it without mirror.wait_for.")
}

// Unreached notes that the upstream could not be asked. Only a relay that names its mirror waits for that then.
func (p *Pair) Unreached() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sure = p.sure || p.Mirror == ""
}

// Status returns nil for a relay that has never been in a pair.
func (p *Pair) Status() *admin.Mirror {
	role := p.Role()
	if !role.Mirrored && role.Generation == 0 && p.Mirror == "" {
		return nil
	}
	status := &admin.Mirror{Role: "first", Generation: role.Generation, Peer: p.Mirror}
	refused := p.MayBeCopied()
	status.Refusing = refused != nil
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := cmp.Or(refused, p.unfenced); err != nil {
		status.Problem = err.Error()
	}
	status.LastSeen, status.Connected = p.lastSeen, time.Since(p.lastSeen) < GoneAfter
	return status
}
