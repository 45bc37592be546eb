package spool

import (
	"cmp"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Damage is a stretch of a log that cannot be read: the positions [From, To).
type Damage struct {
	// Feed is zero for the WAL log.
	Feed     feedback.FeedID
	From, To protocol.LSN
	Cause    string

	// past is the first key after the damaged tables, or nil if keys are merely missing.
	past []byte
}

const (
	missingCause = "it is not in any file"
	refetchHint  = "The relay fetches this part again if the upstream still has it; walrelay status says how that goes."
	lostHint     = "Promote a mirror. Or start a relay of another --name on an empty data directory, and keep the upstream slots until consumers have caught up."
)

func damaged(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.DataCorrupted, "the spool is damaged: "+format, args...)
}

// unreadable tells damage from errors that say nothing of the data, such as a lack of descriptors.
func unreadable(err error) bool {
	return pebble.IsCorruptionError(err) || protocol.CodeOf(err) == protocol.DataCorrupted || errors.Is(err, syscall.EIO) || errors.Is(err, fs.ErrNotExist)
}

// causeOf returns an error of damage as the Cause of a Damage.
func causeOf(err error) string { return strings.TrimPrefix(err.Error(), damaged("").Message) }

func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return line
}

// span is the positions [from, to).
type span struct{ from, to protocol.LSN }

var everything = span{to: protocol.MaxLSN}

// health is what is known of one log's damage.
type health struct {
	// alarm gets a value when there is a new suspicion. All logs share it.
	alarm chan<- struct{}

	mu sync.Mutex
	// suspected covers all that a read has failed on since the last inspection.
	suspected span
	found     []Damage
}

func (h *health) suspect(s span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.suspected.to != 0 {
		s = span{min(s.from, h.suspected.from), max(s.to, h.suspected.to)}
	}
	h.suspected = s
	raise(h.alarm)
}

func raise(alarm chan<- struct{}) {
	select {
	case alarm <- struct{}{}:
	default:
	}
}

// observe takes note of a read's error, and returns it.
func (h *health) observe(pos protocol.LSN, err error) error {
	if Damaged(err) {
		h.suspect(span{pos, pos + 1})
	}
	return err
}

// doubts returns what is suspected or was found damaged, and forgets the suspicion.
func (h *health) doubts() (spans []span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		spans = append(spans, span{d.From, d.To})
	}
	if h.suspected.to != 0 {
		spans, h.suspected = append(spans, h.suspected), span{}
	}
	return spans
}

// record replaces what was known of a stretch.
func (h *health) record(inspected span, found []Damage) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = append(slices.DeleteFunc(h.found, func(d Damage) bool { return d.From < inspected.to && inspected.from < d.To }), found...)
	slices.SortFunc(h.found, func(a, b Damage) int { return cmp.Compare(a.From, b.From) })
}

// within returns the damage to a log that now has those positions.
func (h *health) within(s span) []Damage {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = slices.DeleteFunc(h.found, func(d Damage) bool { return d.To <= s.from || d.From >= s.to })
	return slices.Clone(h.found)
}

// at returns the damage that was found at a position, if any.
func (h *health) at(pos protocol.LSN) (d Damage, found bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		if d.From <= pos && pos < d.To {
			return d, true
		}
	}
	return Damage{}, false
}
