package archive

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

const (
	// defaultPatience is how long a read waits for the store, unless it has a Waiter.
	defaultPatience = 30 * time.Second
	// maxAhead bounds the pieces that are fetched before a stream comes to them.
	maxAhead = 8
	// maxDamaged bounds the damaged objects that are remembered.
	maxDamaged = 256
)

// Waiter is called whenever a read has to wait for the store. It returns nil once ready is closed, or earlier. If it
// returns an error, so does the read.
type Waiter func(ready <-chan struct{}) error

// Until returns a Waiter that waits until ctx ends.
func Until(ctx context.Context) Waiter {
	return func(ready <-chan struct{}) error {
		select {
		case <-ready:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Damage is a stretch of a log whose object is missing or has changed.
type Damage struct {
	Log feedback.FeedID
	feedback.Span
	Cause string
}

// Reader reads the logs of the manifest that it was last given. It is safe for concurrent use.
type Reader struct {
	cache  *cache
	cancel context.CancelFunc
	// Follow says that another process writes the archive. The manifest is then read again if an object is missing.
	Follow bool

	manifest atomic.Pointer[Manifest]
	// loaded is closed once there is a manifest.
	loaded   chan struct{}
	loadOnce sync.Once

	mu sync.Mutex
	// failure is the error of the last fetch, unless that has reached the store.
	failure error
	// damaged has the entries whose objects could not be read, by name.
	damaged map[string]damagedEntry
}

type damagedEntry struct {
	Entry
	cause string
}

// NewReader returns a reader that keeps up to capacity bytes in memory. Reads wait until it has a manifest.
func NewReader(store Store, capacity uint64) *Reader {
	ctx, cancel := context.WithCancel(context.Background())
	r := &Reader{cancel: cancel, loaded: make(chan struct{}), damaged: map[string]damagedEntry{}}
	r.cache = &cache{
		store: store, capacity: capacity, observe: r.observe, ctx: ctx, objects: map[string]*fetched{},
		underWay: map[*fetched]struct{}{}, roomy: make(chan struct{}),
	}
	return r
}

// Close ends the requests that are under way, and the reads that have no Waiter.
func (r *Reader) Close() {
	r.cancel()
	r.cache.wait()
}

// Use has later reads go by a manifest.
func (r *Reader) Use(m *Manifest) {
	r.manifest.Store(m)
	r.loadOnce.Do(func() { close(r.loaded) })
}

// Manifest returns the one that is in use, or nil.
func (r *Reader) Manifest() *Manifest { return r.manifest.Load() }

func (r *Reader) observe(e Entry, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = nil
	switch {
	case err == nil:
		delete(r.damaged, e.Object.Name)
	case !damage.Unreadable(err):
		r.failure = err
	case len(r.damaged) < maxDamaged:
		r.damaged[e.Object.Name] = damagedEntry{Entry: e, cause: protocol.Describe(err).Message}
	}
}

// Failure says why reads wait, if they have for that long. It is nil if the store answers.
func (r *Reader) Failure(after time.Duration) error {
	if r.cache.oldestFetch() > after {
		return ErrSilent
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

// Reached forgets the failure of the last fetch, since another request has reached the store.
func (r *Reader) Reached() { r.observe(Entry{}, nil) }

// ErrSilent says that a request to the store takes long.
var ErrSilent = errors.New("the store does not answer")

// Damage returns the stretches that were found damaged and that the archive still has, in order.
func (r *Reader) Damage() (all []Damage) {
	r.mu.Lock()
	found := maps.Clone(r.damaged)
	r.mu.Unlock()
	for name, e := range found {
		parsed, _ := parseName(name)
		if path, err := r.path(parsed.log, e.From, impatient); errors.Is(err, errImpatient) || leadsTo(path, name) {
			all = append(all, Damage{Log: parsed.log, Span: e.Span(), Cause: e.cause})
		} else {
			r.observe(e.Entry, nil)
		}
	}
	slices.SortFunc(all, func(a, b Damage) int { return cmp.Or(cmp.Compare(a.Log, b.Log), cmp.Compare(a.From, b.From)) })
	return all
}

func leadsTo(path []Entry, name string) bool {
	return slices.ContainsFunc(path, func(e Entry) bool { return e.Object.Name == name })
}

var errImpatient = errors.New("the archive has not answered yet")

// impatient is the Waiter of a read that makes do with what is in memory.
func impatient(<-chan struct{}) error { return errImpatient }

// within returns a Waiter that gives up after some time in all, and says why.
func (r *Reader) within(patience time.Duration) Waiter {
	deadline := time.Now().Add(patience)
	return func(ready <-chan struct{}) error {
		select {
		case <-ready:
			return nil
		case <-time.After(time.Until(deadline)):
		case <-r.cache.ctx.Done():
		}
		return protocol.Errorf(protocol.CannotConnectNow,
			"could not read from the archive: %v", cmp.Or(r.Failure(slowFetch), ErrSilent))
	}
}

// object returns an entry's piece or page. It tries again after any failure but damage.
func (r *Reader) object(e Entry, wait Waiter) (*fetched, error) {
	for f, ready := r.cache.get(e); ; {
		switch {
		case f == nil || !f.ready():
		case f.err == nil || damage.Unreadable(f.err):
			return f, f.err
		default:
			later := make(chan struct{})
			time.AfterFunc(retryPause, func() { close(later) })
			f, ready = nil, later
		}
		if err := wait(ready); err != nil {
			return nil, err
		}
		if f == nil {
			f, ready = r.cache.get(e)
		}
	}
}

// path returns the entries that lead to a key, from the manifest's on. After an error it has those that are known.
func (r *Reader) path(log feedback.FeedID, key Key, wait Waiter) ([]Entry, error) {
	m := r.Manifest()
	if m == nil {
		return nil, errImpatient
	}
	return r.descend(m.Logs[log].Index, key, wait)
}

func (r *Reader) descend(index Index, key Key, wait Waiter) (path []Entry, err error) {
	for {
		e, found := index.at(key)
		if !found {
			return path, damage.ErrMissing
		}
		path = append(path, e)
		if e.Level == 0 {
			return path, nil
		}
		page, err := r.object(e, wait)
		if err != nil {
			return path, err
		}
		index = page.page.upTo(e.To)
	}
}

// Frame returns the frame that has a key of a log. wait may be nil. If the archive lacks the key, the error is
// damage.ErrMissing.
func (r *Reader) Frame(log feedback.FeedID, key Key, wait Waiter) (Frame, error) {
	if wait == nil {
		wait = r.within(defaultPatience)
	}
	for r.Manifest() == nil {
		if err := wait(r.loaded); err != nil {
			return Frame{}, err
		}
	}
	for {
		before := r.Manifest()
		frame, err := r.frame(before.Logs[log].Index, key, wait)
		frame.History = before.Logs[log].History
		// The object may have been replaced by a larger one.
		if !damage.Unreadable(err) || !r.renewed(before) {
			return frame, err
		}
	}
}

func (r *Reader) frame(index Index, key Key, wait Waiter) (Frame, error) {
	path, err := r.descend(index, key, wait)
	if err != nil {
		return Frame{}, err
	}
	e := path[len(path)-1]
	if e.Idle() {
		return Frame{Entry: e, From: e.From, Received: e.First}, nil
	}
	piece, err := r.object(e, wait)
	if err != nil {
		return Frame{}, err
	}
	return frameAt(e, piece.frames, key), nil
}

// renewed reports whether there is a newer manifest than one.
func (r *Reader) renewed(before *Manifest) bool {
	if r.Follow {
		if m, _, _ := ReadManifest(r.cache.ctx, r.cache.store); m != nil && m.Serial != before.Serial {
			r.Use(m)
		}
	}
	return r.Manifest() != before
}

// Prefetch begins to fetch the pieces that follow a frame's, as far as they begin before limit.
func (r *Reader) Prefetch(log feedback.FeedID, after Frame, limit protocol.LSN) {
	key, size := after.Entry.To, after.Entry.Object.Size
	for range maxAhead {
		path, err := r.path(log, key, impatient)
		if err != nil || key.LSN >= limit {
			return
		}
		e := path[len(path)-1]
		key, size = e.To, size+e.Object.Size
		if size > r.cache.capacity/2 {
			return
		}
		if !e.Idle() {
			r.cache.get(e)
		}
	}
}
