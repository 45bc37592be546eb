package archive

import (
	"container/list"
	"context"
	"sync"
	"time"
)

const (
	// maxFetches bounds the requests that are under way for readers.
	maxFetches = 16
	// retryPause is how long a failure is given to whoever asks for the same object.
	retryPause = time.Second
	// slowFetch is how long a request may take before no hurried reader waits for the store any more.
	slowFetch = time.Second
	// entryMemory is about what an Entry takes with its name.
	entryMemory = 200
)

// fetched is a piece or a page that is in memory, or on its way there. Its results count once done is closed.
type fetched struct {
	name string
	done chan struct{}
	// size is what it counts for in the cache.
	size  uint64
	began time.Time

	frames []storedFrame
	page   Index
	err    error

	// place is nil until it has arrived.
	place *list.Element
}

func (f *fetched) ready() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// cache fetches objects in the background, and keeps those that were last used. It is safe for concurrent use.
type cache struct {
	store    Store
	capacity uint64
	// observe is told the outcome of each fetch.
	observe func(e Entry, err error)
	// ctx ends the fetches, and running counts them.
	ctx     context.Context
	running sync.WaitGroup

	mu      sync.Mutex
	objects map[string]*fetched
	// arrived has the objects that can be evicted, the least recently used first.
	arrived list.List
	// underWay has the others.
	underWay map[*fetched]struct{}
	// size is the sum of all objects' sizes. It passes capacity only for an object that is alone.
	size uint64
	// roomy is closed and replaced whenever a fetch ends.
	roomy chan struct{}
}

// get returns an entry's object, which it begins to fetch if need be. If there is no room for that now, it returns nil
// and a channel that is closed once there may be.
func (c *cache) get(e Entry) (*fetched, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.lookLocked(e); f != nil {
		return f, f.done
	}
	f := &fetched{name: e.Object.Name, done: make(chan struct{}), size: e.Object.Size, began: time.Now()}
	if e.Level > 0 {
		f.size = pageSize * entryMemory
	}
	for c.size+f.size > c.capacity && c.arrived.Len() > 0 && len(c.underWay) < maxFetches {
		oldest, _ := c.arrived.Front().Value.(*fetched)
		c.evictLocked(oldest)
	}
	if c.ctx.Err() != nil || len(c.underWay) == maxFetches || c.size > 0 && c.size+f.size > c.capacity {
		return nil, c.roomy
	}
	c.objects[f.name], c.underWay[f], c.size = f, struct{}{}, c.size+f.size
	c.running.Go(func() { c.fetch(e, f) })
	return f, f.done
}

// peek returns an entry's object if it has arrived whole, and otherwise nil.
func (c *cache) peek(e Entry) *fetched {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.lookLocked(e); f != nil && f.ready() && f.err == nil {
		return f
	}
	return nil
}

// lookLocked returns an object that has arrived or is under way, and counts that as a use.
func (c *cache) lookLocked(e Entry) *fetched {
	f := c.objects[e.Object.Name]
	switch {
	case f == nil || f.place == nil:
	case f.err != nil && time.Since(f.began) > retryPause:
		c.evictLocked(f)
		return nil
	default:
		c.arrived.MoveToBack(f.place)
	}
	return f
}

func (c *cache) evictLocked(f *fetched) {
	c.arrived.Remove(f.place)
	delete(c.objects, f.name)
	c.size -= f.size
}

func (c *cache) fetch(e Entry, f *fetched) {
	content, err := e.Object.fetch(c.ctx, c.store)
	switch {
	case err != nil:
	case e.Level > 0:
		f.page, err = decode[Index](f.name, content)
	default:
		f.frames, err = parsePiece(f.name, content)
	}
	c.observe(e, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	f.err, f.began, f.place = err, time.Now(), c.arrived.PushBack(f)
	delete(c.underWay, f)
	close(f.done)
	close(c.roomy)
	c.roomy = make(chan struct{})
}

// oldestFetch returns how long the oldest request has been under way, or zero.
func (c *cache) oldestFetch() (longest time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for f := range c.underWay {
		longest = max(longest, time.Since(f.began))
	}
	return longest
}

// wait returns once no fetch is running. The context must have ended.
func (c *cache) wait() {
	c.mu.Lock() // No fetch is about to begin once this is had.
	defer c.running.Wait()
	c.mu.Unlock()
}
