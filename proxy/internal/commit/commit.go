// Package commit is the one path by which a change to a slot, a gate or a feed reaches the catalog.
// Each change says whether it waits for the mirror and the archive, and nothing else waits for their catalogs.
//
// The owner of a record gives Do a function that writes the change, and that changes its own memory only if
// the write has succeeded. That function takes the owner's locks. None of them is held during the wait.
package commit

import (
	"cmp"
	"context"
	"sync/atomic"

	"go.uber.org/zap"
)

// Wait says what a change waits for.
type Wait int

const (
	// Local waits only for this relay's disk. It is for a change that a promoted mirror can do without.
	Local Wait = iota
	// Mirrored also waits for the mirror and the archive, so that a promotion or a restore keeps what a user was told is
	// done. If either does not answer, the change stands, with a warning. It fails if that mirror could take over.
	Mirrored
	// Confirmed fails unless the mirror has the change, and every change before it. It comes before a step that
	// only the upstream could undo. The change is not made if the mirror is absent, but stands if it leaves meanwhile.
	//
	// It does not wait for the archive, whose store must stop no consumer. The upstream keeps all that the archive lacks,
	// so a restored relay can take the step again.
	Confirmed
	// Secured is Confirmed for the archive too. It comes before a step that no relay could take again, such as the
	// dropping of an upstream slot.
	Secured
)

// Copy is the relay's view of the mirror that mirror.wait_for names, or of its archive.
type Copy interface {
	// Await returns once the copy has the catalog as it is now, and at once if there is to be none.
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
	// Mirror and Archive may be nil in a relay that can have none.
	Mirror, Archive Copy
	// Permit may be nil if no mirror can promote itself.
	Permit Permit
	Log    *zap.Logger
}

// Do calls store, which makes one change durable on this relay, and waits as the change asks.
func (p Path) Do(ctx context.Context, wait Wait, store func() error) error {
	if err := p.admit(ctx, wait); err != nil {
		return err
	}
	if err := store(); err != nil || wait == Local {
		return err
	}
	ofMirror, ofArchive := p.await(ctx, wait)
	err := cmp.Or(ofMirror, ofArchive)
	if err == nil || wait >= Confirmed {
		return err
	}
	if ofMirror != nil && p.Permit != nil {
		if err := p.Permit.WithoutMirror(ctx); err != nil {
			return err
		}
	}
	p.Log.Warn("a change has no copy yet", zap.Error(err))
	if receipt, wanted := ctx.Value(receiptKey{}).(*Receipt); wanted {
		receipt.warning.Store(new(err.Error() + ", so only this relay has the change for now"))
	}
	return nil
}

// admit fails if a change must not even be stored.
func (p Path) admit(ctx context.Context, wait Wait) error {
	switch {
	case wait >= Confirmed:
		ofMirror, ofArchive := p.await(ctx, wait)
		return cmp.Or(ofMirror, ofArchive)
	case wait == Mirrored && p.Permit != nil:
		return p.Permit.BeforeChange(ctx)
	}
	return nil
}

// await waits for each copy that a change asks for.
func (p Path) await(ctx context.Context, wait Wait) (ofMirror, ofArchive error) {
	if p.Mirror != nil {
		ofMirror = p.Mirror.Await(ctx)
	}
	if p.Archive != nil && wait != Confirmed {
		ofArchive = p.Archive.Await(ctx)
	}
	return ofMirror, ofArchive
}

// Receipt tells whoever ran a command whether the mirror and the archive have all of its changes.
type Receipt struct{ warning atomic.Pointer[string] }

type receiptKey struct{}

// WithReceipt returns a context for a command, and the receipt for the changes that are made with it.
func WithReceipt(ctx context.Context) (context.Context, *Receipt) {
	receipt := new(Receipt)
	return context.WithValue(ctx, receiptKey{}, receipt), receipt
}

// Warning says why one of the two lacks a change. It is empty if they have them all.
func (r *Receipt) Warning() string {
	if warning := r.warning.Load(); warning != nil {
		return *warning
	}
	return ""
}
