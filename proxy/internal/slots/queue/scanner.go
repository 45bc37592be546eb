package queue

import (
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Locator returns the source of a slot's items at a position.
type Locator func(pos protocol.LSN) (*Source, error)

// ErrMoved says that an item was trimmed, or its feed merged into another, while it was read.
// If it still exists, the scanner's next item is the same one again.
var ErrMoved error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the transaction left its feed while it was being read").
	WithHint("Run the command again.")

// Scanner goes through a slot's items in order, from feed to feed, and leaves out the
// unwanted and the empty ones. It claims nothing, so it also passes over what is trimmed
// ahead of it. It is not safe for concurrent use.
type Scanner struct {
	locate Locator
	tick   func() error
	// The items in [pos, until) are yet to be read.
	pos, until protocol.LSN

	source *Source
	view   *spool.FeedView
	// reader is nil when the source must be looked up. If unread is set, it stands at head.
	reader *spool.FeedReader
	head   Head
	unread bool
}

// NewScanner returns a scanner of the items in [from, until) that are spooled. It calls
// tick for each item, and now and then within a large one, and stops at its error.
func NewScanner(locate Locator, from, until protocol.LSN, tick func() error) *Scanner {
	return &Scanner{locate: locate, tick: tick, pos: from, until: until}
}

// Next moves to the next item.
func (s *Scanner) Next() (h Head, found bool, err error) {
	for s.pos < s.until {
		if err := s.tick(); err != nil {
			return h, false, err
		}
		found, err := s.advance()
		switch err = s.explain(err); {
		case errors.Is(err, ErrMoved):
		case err != nil:
			return h, false, err
		case !found && s.view.End < s.source.Until:
			return h, false, nil
		case !found || s.head.Position >= s.source.Until:
			s.pos, s.reader = max(s.pos, s.source.Until), nil
		case s.head.Position >= s.until:
			s.pos = s.until
		case s.head.Position >= s.pos && !s.head.Unwanted && !s.head.Empty:
			s.pos = s.head.Position + 1
			return s.head, true, nil
		}
	}
	return h, false, nil
}

func (s *Scanner) advance() (found bool, err error) {
	if s.reader == nil {
		if s.source, err = s.locate(s.pos); err != nil {
			return false, err
		}
		s.view, s.unread = s.source.Log.View(), false
		s.pos = max(s.pos, min(s.view.Start, s.source.Until))
		if s.reader, err = s.source.Log.Reader(max(s.pos, s.view.Start)); err != nil {
			return false, err
		}
	}
	if s.unread {
		s.reader.Skip()
	}
	s.head, s.unread, err = s.source.Head(s.reader, s.view)
	return s.unread, err
}

// explain tells data that has moved from data that is damaged.
func (s *Scanner) explain(err error) error {
	if !errors.Is(err, spool.ErrMissing) {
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

// finish ends the reading of the present item.
func (s *Scanner) finish(err error) error {
	if s.unread = false; err != nil {
		s.pos, s.reader = s.head.Position, nil
	}
	return s.explain(err)
}

// Source returns the present item's.
func (s *Scanner) Source() *Source { return s.source }

// Summarize reads the present item. Each may be read once.
func (s *Scanner) Summarize(skip feedback.Skip) (Summary, error) {
	summary, err := s.source.Summarize(s.reader, s.view, skip, s.tick)
	return summary, s.finish(err)
}

// Find moves to the first item that fits.
func (s *Scanner) Find(fits func(Head) bool) (h Head, found bool, err error) {
	for {
		if h, found, err = s.Next(); !found || fits(h) {
			return h, found, err
		}
	}
}

// CompleteSince returns a time such that whatever committed then or later lies at or after start.
func CompleteSince(locate Locator, start protocol.LSN, tick func() error) (time.Time, error) {
	source, err := locate(start)
	if err != nil {
		return time.Time{}, err
	}
	view := source.Log.View()
	if start = max(start, view.Start); start >= view.End {
		return time.Now(), nil
	}
	since, err := source.Log.ReceivedAt(start)
	if err != nil {
		return since, err
	}
	// A backlog arrives long after it committed. An origin's commit times say nothing of the others.
	first, found, err := NewScanner(locate, start, protocol.MaxLSN, tick).Next()
	if found && first.Origin == "" && first.Committed.Before(since) {
		since = first.Committed
	}
	return since, err
}
