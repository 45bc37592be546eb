package archiver

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// stallAfter is how long a round may make no progress before the store counts as failing.
	stallAfter = 5 * time.Second
	// awaitTimeout is how long a command waits for a restore point.
	awaitTimeout = 5 * time.Second
)

// Moved returns a channel that is closed once a ceiling may have changed. It is nil without an archive.
func (a *Archiver) Moved() <-chan struct{} {
	if !a.Enabled() {
		return nil
	}
	return a.moved.Next()
}

// Failure says why the archive is not being written, or returns nil.
func (a *Archiver) Failure() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.failure == nil && !a.busySince.IsZero() && time.Since(a.busySince) > stallAfter {
		return archive.ErrSilent
	}
	return a.failure
}

// Await returns once the restore point has the catalog and the logs as they are now. It fails at once if the store is
// known to fail.
func (a *Archiver) Await(ctx context.Context) error {
	if !a.Enabled() {
		return nil
	}
	a.mu.Lock()
	wanted := a.begun + 1
	a.mu.Unlock()
	a.wake.Raise()
	for timeout := time.After(awaitTimeout); ; {
		moved := a.Moved()
		a.mu.Lock()
		done := a.finished >= wanted
		a.mu.Unlock()
		if done {
			return nil
		}
		if a.Failure() == nil {
			select {
			case <-moved:
				continue
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-timeout:
			}
		}
		return protocol.Errorf(protocol.CannotConnectNow, "the archive has not confirmed the relay's state").
			WithHint("walrelay status says what is wrong with it.")
	}
}

// restorable returns how far the restore point has a log with that beginning and history, or zero.
func (a *Archiver) restorable(id feedback.FeedID, begin protocol.LSN, history protocol.History) protocol.LSN {
	m := a.reader.Manifest()
	if m == nil || m.Point == nil || m.Logs[id].Begin != begin {
		return 0
	}
	return min(m.Point.Ends[id], m.Logs[id].History.Fork(history))
}

// covered reports whether a slot of the archive's keeps a log on the server of a timeline.
func (a *Archiver) covered(id feedback.FeedID, timeline protocol.TimelineID) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.slots[id] != nil && a.slots[id].covers == timeline
}

// WALCeiling returns how far WAL may be acknowledged.
func (a *Archiver) WALCeiling() protocol.LSN {
	if !a.Enabled() {
		return protocol.MaxLSN
	}
	view := a.Spool.WAL().View()
	if a.covered(0, view.History().Tip()) {
		return protocol.MaxLSN
	}
	a.tend.Raise()
	end := a.restorable(0, 0, view.History())
	a.mu.Lock()
	defer a.mu.Unlock()
	if end < a.walFloor {
		return 0
	}
	return end
}

// FeedCeiling returns how far a feed may be acknowledged.
func (a *Archiver) FeedCeiling(feed catalog.Feed) protocol.LSN {
	if !a.Enabled() || a.covered(feed.ID, feed.History.Tip()) {
		return protocol.MaxLSN
	}
	return a.restorable(feed.ID, feed.Begin, feed.History)
}
