// Package pair is a first relay's side of a pair: how far its mirror has come, and whether this relay is still the
// one that may serve. It is the only writer of the role of a first relay, whose life cycle is feedback.Role.
//
// Each promotion of a mirror begins a generation, whose relay leaves a fence on the upstream: a slot
// <name>_g<generation> that keeps no WAL. A relay that has ever had a mirror looks for the fences of the next
// generations whenever it connects. After a start it serves nobody until it knows that it was not replaced.
package pair

import (
	"cmp"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// PollTimeout is the longest that a mirror's request for changes is kept waiting.
	PollTimeout = time.Second
	// GoneAfter is the silence after which either relay takes the other for gone.
	GoneAfter = 5 * PollTimeout
)

// Pair is a first relay's role, and its view of its mirror. It is safe for concurrent use.
type Pair struct {
	// Mirror names the mirror that acknowledgements wait for. If it is empty, they wait for none.
	Mirror protocol.SlotName

	catalog *catalog.Catalog
	log     *zap.Logger
	// ancestry is the catalog's ancestry at the start.
	ancestry feedback.Ancestry
	// moved fires at each report of the named mirror.
	moved notify.Broadcast
	// fenceFailed fires when fenceErr is set.
	fenceFailed notify.Broadcast
	// ended is closed once the role says that the relay must exit.
	ended chan struct{}

	// roleMu is locked while the role is stored. It is never locked together with mu.
	roleMu sync.Mutex
	role   catalog.Role

	mu sync.Mutex
	// claimed says that Claim has succeeded since the start, or that the role does not need it.
	claimed bool
	// fenceErr says why the predecessor may not learn through the upstream that it was replaced.
	fenceErr error
	// helloDeadline ends the wait for the mirror's hello after a start. It is zero once the hello has come.
	helloDeadline time.Time
	// refused has the mirrors that were lately refused for their version.
	refused map[protocol.SlotName]refusedMirror
	// lastSeen is the time of the named mirror's last poll, and version is the catalog that it had then.
	lastSeen time.Time
	version  catalog.Version
	// wal is how far the named mirror has flushed WAL. It stays zero until it reaches walAtStart, the spool's end at
	// the start: a lower flush would move the upstream slot back.
	wal, walAtStart protocol.LSN
	// walFrom is where its copy of the WAL log starts, or zero if that is not known.
	walFrom protocol.LSN
	feeds   map[feedback.FeedID]feedCopy
}

// Open starts a first relay's role. It refuses a directory that was replaced or is outdated. From then on the
// catalog's writes are stamped. mirror is the setting mirror.wait_for.
func Open(mirror protocol.SlotName, store *spool.Spool, log *zap.Logger) (*Pair, error) {
	cat := store.Catalog()
	role, err := startRole(cat, mirror != "")
	if err != nil {
		return nil, err
	}
	ancestry, err := cat.BeginRun(role.Generation)
	if err != nil {
		return nil, err
	}
	copied := role.State != feedback.RoleSingle
	p := &Pair{
		Mirror: mirror, catalog: cat, log: log, ancestry: ancestry, ended: make(chan struct{}), role: role,
		claimed: !copied && !role.Promoted(),
		refused: map[protocol.SlotName]refusedMirror{}, feeds: map[feedback.FeedID]feedCopy{},
	}
	// A directory that no mirror has copied can still be an older copy, from before the mirror came.
	if copied || mirror != "" && len(ancestry) > 0 {
		p.helloDeadline = time.Now().Add(helloTime)
	}
	if view := store.WAL().View(); view.Started() {
		p.walAtStart = view.End()
	}
	return p, nil
}

// Status describes the pair. It returns nil for a relay that is in no pair and has never been in one.
func (p *Pair) Status() *admin.Mirror {
	role := p.Role()
	refusal := refusalError(role.Step(feedback.RoleEvent{Kind: feedback.OnConsumer}).Refusal)
	p.mu.Lock()
	defer p.mu.Unlock()
	problem := cmp.Or(refusal, p.fenceErr, p.versionProblemLocked())
	if role.State == feedback.RoleSingle && !role.Promoted() && p.Mirror == "" && problem == nil {
		return nil
	}
	status := &admin.Mirror{
		Role: "first", Generation: role.Generation, Peer: p.Mirror, Refusing: refusal != nil,
		LastSeen: p.lastSeen, Connected: time.Since(p.lastSeen) < GoneAfter,
	}
	if problem != nil {
		status.Problem = problem.Error()
	}
	return status
}
