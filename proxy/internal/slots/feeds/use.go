package feeds

import (
	"context"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
)

// useLock lets any number of jobs pin a feed, or one lock it. A job that waits for the lock does not keep
// others from pinning. So jobs can pin several feeds, in any order, without a deadlock.
type useLock struct {
	freed notify.Broadcast

	mu     sync.Mutex
	pins   int
	locked bool
}

func (u *useLock) tryPin() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.locked {
		u.pins++
	}
	return !u.locked
}

func (u *useLock) unpin() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.pins--
	u.freed.Fire()
}

func (u *useLock) tryLock() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	free := !u.locked && u.pins == 0
	u.locked = u.locked || free
	return free
}

func (u *useLock) unlock() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.locked = false
	u.freed.Fire()
}

// await repeats an attempt whenever the feed's use has changed, until it succeeds or ctx ends.
func (u *useLock) await(ctx context.Context, attempt func() bool) error {
	for {
		freed := u.freed.Next()
		succeeded := attempt()
		if succeeded {
			return nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Lock waits until no job uses the feed, and keeps them all away until unlock is called.
// The feed may have been deleted meanwhile.
func (f *Feed) Lock(ctx context.Context) (unlock func(), err error) {
	if err := f.use.await(ctx, f.use.tryLock); err != nil {
		return nil, err
	}
	return f.use.unlock, nil
}

// TryLock is Lock without the wait. It returns nil if a job uses the feed.
func (f *Feed) TryLock() (unlock func()) {
	locked := f.use.tryLock()
	if !locked {
		return nil
	}
	return f.use.unlock
}

// Pinned reports whether a job has the feed among its Pins.
func (f *Feed) Pinned() bool {
	f.use.mu.Lock()
	defer f.use.mu.Unlock()
	return f.use.pins > 0
}

// Pins are the feeds that one job uses. A pinned feed is not merged away, retired, cut or repaired.
// It can have been before, so the job looks at it after pinning it. The zero value has none.
type Pins struct{ feeds []*Feed }

// Has reports whether a feed is among the pins.
func (p *Pins) Has(f *Feed) bool { return slices.Contains(p.feeds, f) }

// Add pins a feed, and waits for that while another job has it locked.
func (p *Pins) Add(ctx context.Context, f *Feed) error {
	return f.use.await(ctx, func() bool { return p.TryAdd(f) })
}

// TryAdd is Add without the wait, and reports whether the feed is pinned.
func (p *Pins) TryAdd(f *Feed) bool {
	if p.Has(f) {
		return true
	}
	pinned := f.use.tryPin()
	if pinned {
		p.feeds = append(p.feeds, f)
	}
	return pinned
}

// Release lets all the feeds go.
func (p *Pins) Release() {
	for _, f := range p.feeds {
		f.use.unpin()
	}
	p.feeds = nil
}

// PinAll pins those of some feeds that exist, and reports whether any was not pinned yet. Then what the caller knows of
// them may be outdated.
func (s *Set) PinAll(ctx context.Context, pins *Pins, ids []feedback.FeedID) (added bool, err error) {
	for _, id := range ids {
		if f := s.Get(id); f != nil && !pins.Has(f) {
			if err := pins.Add(ctx, f); err != nil {
				return added, err
			}
			added = true
		}
	}
	return added, nil
}

// PinHealthy pins and returns the healthy share with that key that reaches back furthest, or nil if there is none.
func (s *Set) PinHealthy(ctx context.Context, pins *Pins, key catalog.FeedKey) (*Share, error) {
	return pins.AddBest(ctx, func() []*Share { return s.Healthy(key) })
}

// AddBest pins and returns the first of the shares that rank lists, or nil if it lists none.
// A feed can end while it is waited for, so the list is made again until its first is pinned.
func (p *Pins) AddBest(ctx context.Context, rank func() []*Share) (*Share, error) {
	for {
		ranked := rank()
		if len(ranked) == 0 {
			return nil, nil
		}
		if p.Has(ranked[0].Feed) {
			return ranked[0], nil
		}
		if err := p.Add(ctx, ranked[0].Feed); err != nil {
			return nil, err
		}
	}
}
