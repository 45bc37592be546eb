package store

import (
	"cmp"
	"slices"
	"strings"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

const (
	// MissingCause is the cause of damage where keys are absent, though no read has failed.
	MissingCause = "it is not in any file"
	// RefetchHint is the hint for damage that the upstream can replace.
	RefetchHint = "The relay fetches this part again if the upstream still has it; walrelay status says how that goes."
	// LostHint is the hint for damage that nothing can replace.
	LostHint = "Promote a mirror. Or start a relay of another --name on an empty data directory, " +
		"and keep the upstream slots until consumers have caught up."
)

// Damagef returns an error with the SQLSTATE data_corrupted, which says that the spool is damaged.
func Damagef(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.DataCorrupted, "the spool is damaged: "+format, args...)
}

// CauseOf returns the text of an error as the Cause of a damage.Range, without the prefix that Damagef adds.
func CauseOf(err error) string { return strings.TrimPrefix(err.Error(), Damagef("").Message) }

func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return line
}

// Span is the positions [From, To) of a log.
type Span = feedback.Span

// Everything is the span that covers any log.
var Everything = Span{To: protocol.MaxLSN}

// Health keeps what is known and what is suspected of one log's damage. It is safe for concurrent use.
type Health struct {
	// alarm gets a value when there is a new suspicion. All logs share it.
	alarm chan<- struct{}

	mu sync.Mutex
	// suspected covers every position at which a read has failed since the last inspection.
	suspected Span
	// found is the damage that inspections have confirmed, ordered by position.
	found []damage.Range
}

// NewHealth returns the health of a log without known damage.
func NewHealth(alarm chan<- struct{}) *Health { return &Health{alarm: alarm} }

// Suspect notes that a span may be damaged, and raises the alarm so that the span is inspected.
func (h *Health) Suspect(s Span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.suspected.To != 0 {
		s = Span{From: min(s.From, h.suspected.From), To: max(s.To, h.suspected.To)}
	}
	h.suspected = s
	Raise(h.alarm)
}

// Raise sends a value to an alarm channel, unless one is already waiting there.
func Raise(alarm chan<- struct{}) {
	select {
	case alarm <- struct{}{}:
	default:
	}
}

// Observe suspects pos if the error of a read there may mean damage. It returns that error.
func (h *Health) Observe(pos protocol.LSN, err error) error {
	if damage.Is(err) {
		h.Suspect(Span{From: pos, To: pos + 1})
	}
	return err
}

// doubts returns the spans that are suspected or were found damaged, and forgets the suspicion.
func (h *Health) doubts() (spans []Span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		spans = append(spans, Span{From: d.From, To: d.To})
	}
	if h.suspected.To != 0 {
		spans, h.suspected = append(spans, h.suspected), Span{}
	}
	return spans
}

// Record replaces the known damage in a span with what an inspection of that span has found.
func (h *Health) Record(inspected Span, found []damage.Range) {
	h.mu.Lock()
	defer h.mu.Unlock()
	overlaps := func(d damage.Range) bool { return d.From < inspected.To && inspected.From < d.To }
	h.found = append(slices.DeleteFunc(h.found, overlaps), found...)
	slices.SortFunc(h.found, func(a, b damage.Range) int { return cmp.Compare(a.From, b.From) })
}

// Within forgets the damage outside the spans that the log has now, and returns the rest.
func (h *Health) Within(spans ...Span) []damage.Range {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = slices.DeleteFunc(h.found, func(d damage.Range) bool {
		return !slices.ContainsFunc(spans, func(s Span) bool { return s.From < d.To && d.From < s.To })
	})
	return slices.Clone(h.found)
}

// At returns the damage that was found at a position, if any.
func (h *Health) At(pos protocol.LSN) (d damage.Range, found bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		if d.From <= pos && pos < d.To {
			return d, true
		}
	}
	return damage.Range{}, false
}
