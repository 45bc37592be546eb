package queue

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Locator returns the source of a slot's items at a position.
type Locator func(pos protocol.LSN) (*Source, error)

// ErrMoved says that an item was trimmed, or that its feed was merged into another, while the item was read.
// If the item still exists, the scanner's next item is the same one again.
var ErrMoved error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
	"the transaction left its feed while it was being read").WithHint("Run the command again.")

// Scanner goes through a slot's items in order, from feed to feed, and leaves out the unwanted and the empty items.
// It does not hold back trimming, so it also passes over what is trimmed ahead of it. It is not safe for concurrent
// use.
type Scanner struct {
	locate Locator
	// The items in [pos, until) are yet to be read.
	pos, until protocol.LSN

	source *Source
	// view is the source's log as it was when the source was looked up.
	view *feedlog.View
	// reader is nil when the source must be looked up.
	reader *Reader
	// head is the header of the present item.
	head Head
}

// NewScanner returns a scanner of the spooled items in [from, until).
func NewScanner(locate Locator, from, until protocol.LSN) *Scanner {
	return &Scanner{locate: locate, pos: from, until: until}
}

// Next moves to the next item, and reports whether there is one.
func (s *Scanner) Next(ctx context.Context) (head Head, found bool, err error) {
	for s.pos < s.until {
		if err := ctx.Err(); err != nil {
			return Head{}, false, err
		}
		found, err := s.advance()
		err = s.explain(err)
		switch {
		case errors.Is(err, ErrMoved):
		case err != nil:
			return Head{}, false, err
		case !found && s.reader.Reached() < s.source.Until:
			return Head{}, false, nil
		case !found || s.head.Position >= s.source.Until:
			s.pos, s.reader = max(s.pos, s.source.Until), nil
		case s.head.Position >= s.until:
			s.pos = s.until
		case s.head.Position >= s.pos && !s.head.Unwanted && !s.head.Empty:
			s.pos = s.head.Position + 1
			return s.head, true, nil
		}
	}
	return Head{}, false, nil
}

// advance reads the next header of the present source. It looks the source up first if there is no reader.
func (s *Scanner) advance() (found bool, err error) {
	if s.reader == nil {
		source, err := s.locate(s.pos)
		if err != nil {
			return false, err
		}
		s.source, s.view = source, source.Log.View()
		s.pos = max(s.pos, min(source.Start(s.view), source.Until))
		s.reader, err = source.Reader(max(s.pos, source.Start(s.view)))
		if err != nil {
			return false, err
		}
		s.reader.takeView(s.view)
	}
	s.reader.Pass()
	s.head, found, err = s.reader.Head()
	return found, err
}

// explain turns an error about missing data into ErrMoved if the data has moved, and is therefore not damaged.
func (s *Scanner) explain(err error) error {
	if !errors.Is(err, damage.ErrMissing) {
		return err
	}
	now, locateErr := s.locate(s.pos)
	if locateErr != nil {
		return locateErr
	}
	if now.Log == s.source.Log && now.Log.View().Start == s.view.Start {
		return err
	}
	s.reader = nil
	return ErrMoved
}

// finish ends the reading of the present item. After an error the scanner comes to that item again.
func (s *Scanner) finish(err error) error {
	if err != nil {
		s.pos, s.reader = s.head.Position, nil
	}
	return s.explain(err)
}

// Source returns the source of the present item.
func (s *Scanner) Source() *Source { return s.source }

// Summarize reads the present item and counts its changes. Each item may be read once.
func (s *Scanner) Summarize(ctx context.Context, skip feedback.Skip) (Summary, error) {
	if s.head.Plugin.Opaque() { // It has no changes that could be counted.
		return Summary{}, nil
	}
	summary, err := s.reader.Summarize(ctx, skip, nil)
	return summary, s.finish(err)
}

// Find moves to the next item whose header fits, and reports whether there is one.
func (s *Scanner) Find(ctx context.Context, fits func(Head) bool) (head Head, found bool, err error) {
	for {
		head, found, err = s.Next(ctx)
		if !found || fits(head) {
			return head, found, err
		}
	}
}

// CompleteSince returns a time such that every transaction that committed then or later lies at or after start.
func CompleteSince(ctx context.Context, locate Locator, start protocol.LSN) (time.Time, error) {
	source, err := locate(start)
	if err != nil {
		return time.Time{}, err
	}
	view := source.Log.View()
	start = max(start, source.Start(view))
	if start >= view.End {
		return time.Now(), nil
	}
	since, err := source.Log.ReceivedAt(start)
	if err != nil {
		return since, err
	}
	// A backlog arrives long after it committed. The commit time of a replicated transaction is its origin's, and says
	// nothing of the other transactions. An opaque plugin does not tell which were replicated.
	first, found, err := NewScanner(locate, start, protocol.MaxLSN).Next(ctx)
	if found && first.Origin == "" && !first.Plugin.Opaque() && first.Committed.Before(since) {
		since = first.Committed
	}
	return since, err
}
