// Package pair is a first relay's side of a pair: how far its mirror has come, and whether this relay is still the
// one that may serve. It is the only writer of the role of a first relay, whose life cycle is feedback.Role.
//
// Each promotion of a mirror begins a generation, whose relay leaves a fence on the upstream: a slot
// <name>_g<generation> that keeps no WAL. A relay that has ever had a mirror looks for the fences of later
// generations whenever it connects. After a start it serves nobody until it knows that it was not replaced.
//
// A mirror can promote itself only with a feedback.Permit, which this package issues and withdraws. While there is one,
// the relay keeps a session on the primary as its sign of life. If it reaches neither the primary nor the mirror for
// as long as a takeover takes, it acts as if it had been replaced, until it knows better.
package pair

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// PollTimeout is the longest that a mirror's request for changes is kept waiting.
	PollTimeout = time.Second
	// GoneAfter is the silence after which either relay takes the other for gone.
	GoneAfter = 5 * PollTimeout
)

// Pair is a first relay's role, and its view of its mirror. It is safe for concurrent use.
type Pair struct {
	catalog *catalog.Catalog
	wal     *wal.Log
	log     *zap.Logger
	// ancestry is the catalog's ancestry at the start.
	ancestry feedback.Ancestry
	// upstream is set by Attach.
	upstream Upstream
	// moved fires at each report of the named mirror, and whenever a ceiling may have changed for another reason.
	moved notify.Broadcast
	// fenceFailed fires when fenceErr is set.
	fenceFailed notify.Broadcast
	// ended is closed once the role says that the relay must stop.
	ended chan struct{}

	// permitting lets one goroutine at a time change the permit, on the primary and in the role.
	permitting *semaphore.Weighted
	// began is when the relay started. heard is the time from then to its last proof that no takeover had begun, or zero.
	began time.Time
	heard atomic.Int64

	// roleMu is locked while the role is stored. It is taken before mu.
	roleMu   sync.Mutex
	role     catalog.Role
	settings config.Mirror
	// terms follow from those two. They change under both locks.
	terms atomic.Pointer[terms]

	mu sync.Mutex
	// claimed says that Claim has succeeded since the start, or that the role does not need it.
	claimed bool
	// fenceErr says why the predecessor may not learn through the upstream that it was replaced.
	fenceErr error
	// permitErr says why the permit could not be kept up to date.
	permitErr error
	// helloDeadline ends the wait for the mirror's hello after a start. It is zero once the hello has come.
	helloDeadline time.Time
	// refused has the mirrors that were lately refused for their version.
	refused map[protocol.SlotName]refusedMirror
	copy    copyProgress
}

// Upstream is what a Pair needs to reach the servers.
type Upstream struct {
	Dialer  *upstream.Dialer
	Cluster *cluster.Cluster
	// Standbys lead to one host each, beside the Dialer's.
	Standbys []*upstream.Dialer
}

// Open starts a first relay's role. It refuses a directory that was replaced or is outdated. From then on the
// catalog's writes are stamped.
func Open(settings config.Mirror, store *spool.Spool, log *zap.Logger) (*Pair, error) {
	cat := store.Catalog()
	role, err := startRole(cat, settings)
	if err != nil {
		return nil, err
	}
	ancestry, err := cat.BeginRun(role.Generation)
	if err != nil {
		return nil, err
	}
	copied := role.State != feedback.RoleSingle
	p := &Pair{
		catalog: cat, wal: store.WAL(), log: log, ancestry: ancestry, ended: make(chan struct{}),
		permitting: semaphore.NewWeighted(1), began: time.Now(), role: role, settings: settings,
		claimed: !role.Replaceable() && !role.Promoted(), refused: map[protocol.SlotName]refusedMirror{},
	}
	p.terms.Store(&terms{})
	p.copy = p.noProgress()
	p.publishTerms()
	// A directory that no mirror has copied can still be an older copy, from before the mirror came. One that was
	// promoted a moment ago is not.
	if copied || settings.WaitFor != "" && len(ancestry) > 0 && !role.MustEvict {
		p.helloDeadline = time.Now().Add(helloTime)
	}
	return p, nil
}

// Attach completes the pair with what can only be built after it. It must be called before anything connects.
func (p *Pair) Attach(u Upstream) { p.upstream = u }

// Run keeps the permit and the fences until ctx ends. It fails once the relay is replaced, or found to be outdated.
// It calls endSessions whenever the relay has lost touch with both the primary and a mirror that may take over.
func (p *Pair) Run(ctx context.Context, endSessions func(cause *protocol.Error)) error {
	serving, stop := notify.Until(ctx, p.ended, nil)
	defer stop()
	var jobs sync.WaitGroup
	jobs.Go(func() { p.keepPermit(serving) })
	jobs.Go(func() { p.watchTouch(serving, endSessions) })
	jobs.Go(func() { p.keepFencesOnStandbys(serving) })
	p.retryFence(serving)
	jobs.Wait()
	return p.endCause()
}

// Status describes the pair. It returns nil for a relay that is in no pair and has never been in one.
func (p *Pair) Status() *admin.Mirror {
	role, terms := p.Role(), p.terms.Load()
	refusal := refusalError(role.Step(feedback.RoleEvent{Kind: feedback.OnConsumer}).Refusal)
	if refusal == nil {
		refusal = p.InTouch()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	problem := cmp.Or(refusal, p.fenceErr, p.versionProblemLocked(), p.permitErr)
	if role.State == feedback.RoleSingle && !role.Promoted() && terms.mirror == "" && problem == nil {
		return nil
	}
	status := &admin.Mirror{
		Role: "first", Generation: role.Generation, Peer: terms.mirror, Refusing: refusal != nil,
		LastSeen: p.copy.lastSeen, Connected: p.copy.connected(), Unbacked: terms.mirror != "" && !terms.waits,
		Automatic: terms.permit.Binds() && terms.permit.Issued, PromoteAfter: admin.Duration(terms.permit.After),
	}
	if problem != nil {
		status.Problem = problem.Error()
	}
	return status
}
