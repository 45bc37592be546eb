// Package move takes slots over from the upstream, releases them to it, and drops them on both sides.
//
// A slot's namesake is the upstream's slot of the same name: the original during a takeover, the new one
// during a release. The steps are those of feedback.Move, for physical and logical slots alike. Each is stored
// before the next, and Run takes a move up again after a crash. A job locks only its own slot.
//
// A slot that cannot be taken over stays on the upstream, and its streams are tunnelled. The lookout reads what such
// slots hold, and tries again once the reason is gone.
package move

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// shortRetry is the pause after a step has failed, or while a release waits.
	shortRetry = time.Second
	// keepRetry is the pause after the upstream gave a reason to keep an original.
	keepRetry = 10 * time.Second
	// unusedRetry is how often the relay looks whether a slot that was created on the upstream still exists.
	unusedRetry = time.Minute
	// lookTimeout is how long a command that also works without the upstream waits for it.
	lookTimeout = 3 * time.Second
	// maxBackground is how many moves Run carries forward at a time. Each takes a walsender.
	maxBackground = 4
)

// Options are a Mover's collaborators.
type Options struct {
	// TakeOver is upstream.take_over, and Physical is upstream.physical.
	TakeOver, Physical bool

	Slots   *slots.Table
	Moves   slots.Moves
	Claims  slots.Claims
	Names   slots.Names
	Feeds   *feeds.Set
	Streams *logical.Streams
	Creator *upkeep.Creator
	Cluster *cluster.Cluster
	Control *cluster.Control
	// ConfirmHorizon returns once the relay's upstream slot holds the physical consumers' xmins.
	ConfirmHorizon func(ctx context.Context) error
	// WAL is the log that an adoption extends backwards, by as much as WALRoom allows. MirrorHasWAL returns once the
	// mirror's copy reaches back to a position.
	WAL          *wal.Log
	WALRoom      func() uint64
	MirrorHasWAL func(ctx context.Context, from protocol.LSN) error
	// AwaitLedger, if set, returns once the ledger on the upstream has the slots, if it can.
	AwaitLedger func(ctx context.Context)
	Log         *zap.Logger
}

// Mover is safe for concurrent use.
type Mover struct {
	Options
	// seen has the upstream's slots as the lookout last read them.
	seen atomic.Pointer[UpstreamSlots]

	mu sync.Mutex
	// attempts has the last attempt at each move that is not over.
	attempts map[protocol.SlotName]attempt
}

// attempt is a run of a slot's move that has come to rest.
type attempt struct {
	// A slot in another phase, or with another stream, is tried again at once.
	phase       feedback.SlotPhase
	streamSince time.Time
	retryAt     time.Time
}

// New returns a mover that is not running yet.
func New(options Options) *Mover {
	return &Mover{Options: options, attempts: map[protocol.SlotName]attempt{}}
}

// Run carries takeovers and releases forward, also those that a crash interrupted, until ctx ends.
func (m *Mover) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { m.keepLookout(ctx) })
	places, finished := make(chan struct{}, maxBackground), notify.NewSignal()
	var pacer notify.Pacer
	for ctx.Err() == nil {
		edited := m.Slots.Edited()
		due := m.due()
		for _, name := range due {
			if len(places) == cap(places) {
				break
			}
			unlock := m.Slots.TryLock(name)
			if unlock == nil {
				continue
			}
			places <- struct{}{}
			running.Go(func() {
				_ = m.advance(ctx, name, nil) // The slot's note has the failure.
				unlock()
				<-places
				finished.Raise()
			})
		}
		pacer.Wait(ctx, len(due) > 0, edited, finished)
	}
}

// due returns the slots that are ready for their next step.
func (m *Mover) due() (names []protocol.SlotName) {
	pending, now := m.Moves.Pending(), time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	current := map[protocol.SlotName]attempt{}
	for _, move := range pending {
		last, tried := m.attempts[move.Name]
		newStream := move.StreamSince.After(last.streamSince)
		if tried && last.phase == move.Phase && !newStream && now.Before(last.retryAt) {
			current[move.Name] = last
		} else {
			names = append(names, move.Name)
		}
	}
	m.attempts = current
	return names
}

// advance carries a slot's move as far as it goes now, and notes what it then waits for. The caller has the
// slot locked. conn is nil, or a connection that suits the slot, which advance closes.
func (m *Mover) advance(ctx context.Context, name protocol.SlotName, conn *cluster.Conn) error {
	r := &run{mover: m, name: name, conn: conn}
	defer r.close()
	note, err := r.toRest(ctx)
	move, pause := m.Moves.Of(name), shortRetry
	switch {
	case ctx.Err() != nil:
		return err
	case move.Phase == feedback.SlotUpstream: // A look that fails is no news to an operator.
		note, pause = "", unusedRetry
	case err != nil:
		note = err.Error()
	case move.Phase == feedback.SlotTakingOver && (note != "" || move.Namesake.Followed):
		pause = keepRetry
	}
	news := m.Moves.Note(name, note)
	if news && note == feedback.WentTooEarly {
		m.Log.Error("a consumer went to the upstream before its release was over, and may have missed changes",
			slots.Field(name), zap.Stringer("from", move.Flushed), zap.Stringer("to", move.Namesake.Position))
	}
	if news && note != "" {
		m.Log.Warn("a slot's move is held up",
			slots.Field(name), zap.String("phase", string(move.Phase)), zap.String("cause", note))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.attempts[name] = attempt{phase: move.Phase, streamSince: move.StreamSince, retryAt: time.Now().Add(pause)}
	return err
}
