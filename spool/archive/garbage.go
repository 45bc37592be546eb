package archive

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/spool/damage"
)

// maxGarbage bounds the entries that wait to be deleted. Any more are left to the next lease's Sweep.
const maxGarbage = 10_000

// Garbage is the objects that a Writer is done with. It is safe for concurrent use.
type Garbage struct {
	store Store

	mu sync.Mutex
	// entries each stand for their object, and for all that it leads to.
	entries []Entry
}

func (g *Garbage) add(entries ...Entry) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, e := range entries {
		if !e.Idle() && len(g.entries) < maxGarbage {
			g.entries = append(g.entries, e)
		}
	}
}

func (g *Garbage) take() (e Entry, found bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.entries) == 0 {
		return e, false
	}
	e, g.entries = g.entries[len(g.entries)-1], g.entries[:len(g.entries)-1]
	return e, true
}

// Collect deletes the objects. It stops at the first failure, and keeps the rest for the next call.
func (g *Garbage) Collect(ctx context.Context) (err error) {
	for e, found := g.take(); found; e, found = g.take() {
		var page Index
		if e.Level > 0 {
			page, err = load[Index](ctx, g.store, e.Object)
		}
		if err == nil || damage.Unreadable(err) {
			err = g.store.Delete(ctx, e.Object.Name)
		}
		if err != nil {
			g.add(e)
			return err
		}
		g.add(page...)
	}
	return nil
}

// Sweep deletes the objects that earlier leases have left behind, and that the manifest in use does not lead to. It
// touches nothing that a Writer has not named, and nothing under a page that cannot be read.
func (r *Reader) Sweep(ctx context.Context) error {
	epoch := r.Manifest().Epoch
	return r.cache.store.List(ctx, func(name string) error {
		parsed, ours := parseName(name)
		if !ours || parsed.epoch >= epoch {
			return nil
		}
		used, err := r.uses(ctx, name, parsed)
		if damage.Unreadable(err) || used {
			return nil
		}
		if err != nil {
			return err
		}
		return r.cache.store.Delete(ctx, name)
	})
}

// uses reports whether the manifest leads to an object.
func (r *Reader) uses(ctx context.Context, name string, parsed objectName) (bool, error) {
	if parsed.folder == stateFolder {
		return slices.ContainsFunc(r.Manifest().stateObjects(), func(o Object) bool { return o.Name == name }), nil
	}
	// The pieces of a large item all begin at one LSN.
	for key := (Key{LSN: parsed.from}); key.LSN == parsed.from; {
		path, err := r.path(parsed.log, key, Until(ctx))
		if errors.Is(err, damage.ErrMissing) {
			break
		}
		if err != nil || leadsTo(path, name) {
			return err == nil, err
		}
		key = path[len(path)-1].To
	}
	return false, nil
}
