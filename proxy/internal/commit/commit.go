// Package commit is the one path by which a change to a slot, a gate or a feed reaches the catalog.
// Each change says whether it waits for the mirror, and nothing else waits for the mirror's copy of the catalog.
//
// The owner of a record gives Do a function that writes the change, and that changes its own memory only if
// the write has succeeded. That function takes the owner's locks. None of them is held during the wait.
package commit

import (
	"context"
	"sync/atomic"

	"go.uber.org/zap"
)

// Wait says what a change waits for.
type Wait int

const (
	// Local waits only for this relay's disk. It is for a change that a promoted mirror can do without.
	Local Wait = iota
	// Mirrored also waits for the mirror, so that a promotion keeps what a user was told is done.
	// If the mirror does not answer, the change stands, with a warning. It fails if that mirror could take over.
	Mirrored
	// Confirmed fails unless the mirror has the change, and every change before it. It comes before a step that
	// only the upstream could undo. The change is not made if the mirror is absent, but stands if it leaves meanwhile.
	Confirmed
)

// Mirror is the relay's view of the mirror that mirror.wait_for names.
type Mirror interface {
	// Await returns once the mirror has the catalog as it is now, and at once if none is named.
	Await(ctx context.Context) error
}

// Permit keeps a relay from confirming a change behind the back of a mirror that may promote itself.
type Permit interface {
	// BeforeChange fails unless the mirror is connected, or cannot take over.
	BeforeChange(ctx context.Context) error
	// WithoutMirror comes after a change that the mirror has not confirmed. It fails unless that cannot take over.
	WithoutMirror(ctx context.Context) error
}

// Path makes changes. It is safe for concurrent use.
type Path struct {
	// Mirror may be nil in a relay that can have none.
	Mirror Mirror
	// Permit may be nil if no mirror can promote itself.
	Permit Permit
	Log    *zap.Logger
}

// Do calls store, which makes one change durable on this relay, and waits as the change asks.
func (p Path) Do(ctx context.Context, wait Wait, store func() error) error {
	if p.Mirror == nil {
		wait = Local
	}
	if err := p.admit(ctx, wait); err != nil {
		return err
	}
	if err := store(); err != nil || wait == Local {
		return err
	}
	err := p.Mirror.Await(ctx)
	if err == nil || wait == Confirmed {
		return err
	}
	if p.Permit != nil {
		if err := p.Permit.WithoutMirror(ctx); err != nil {
			return err
		}
	}
	p.Log.Warn("a change is not on the mirror yet", zap.Error(err))
	if receipt, wanted := ctx.Value(receiptKey{}).(*Receipt); wanted {
		receipt.warning.Store(new(err.Error() + ", so only this relay has the change for now"))
	}
	return nil
}

// admit fails if a change must not even be stored.
func (p Path) admit(ctx context.Context, wait Wait) error {
	switch {
	case wait == Confirmed:
		return p.Mirror.Await(ctx)
	case wait == Mirrored && p.Permit != nil:
		return p.Permit.BeforeChange(ctx)
	}
	return nil
}

// Receipt tells whoever ran a command whether the mirror has all of its changes.
type Receipt struct{ warning atomic.Pointer[string] }

type receiptKey struct{}

// WithReceipt returns a context for a command, and the receipt for the changes that are made with it.
func WithReceipt(ctx context.Context) (context.Context, *Receipt) {
	receipt := new(Receipt)
	return context.WithValue(ctx, receiptKey{}, receipt), receipt
}

// Warning says why the mirror lacks one of the changes. It is empty if the mirror has them all.
func (r *Receipt) Warning() string {
	if warning := r.warning.Load(); warning != nil {
		return *warning
	}
	return ""
}
