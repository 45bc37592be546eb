package store

import (
	"cmp"
	"slices"
	"strings"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

const (
	MissingCause = "it is not in any file"
	RefetchHint  = "The relay fetches this part again if the upstream still has it; walrelay status says how that goes."
	LostHint     = "Promote a mirror. Or start a relay of another --name on an empty data directory, and keep the upstream slots until consumers have caught up."
)

func Damagef(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.DataCorrupted, "the spool is damaged: "+format, args...)
}

// CauseOf returns an error of damage as the Cause of a Damage.
func CauseOf(err error) string { return strings.TrimPrefix(err.Error(), Damagef("").Message) }

func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return line
}

// Span is the positions [from, to).
type Span struct{ From, To protocol.LSN }

var Everything = Span{To: protocol.MaxLSN}

// Health is what is known of one log's damage.
type Health struct {
	// alarm gets a value when there is a new suspicion. All logs share it.
	alarm chan<- struct{}

	mu sync.Mutex
	// suspected covers all that a read has failed on since the last inspection.
	suspected Span
	found     []damage.Range
}

// NewHealth returns the health of a log without known damage.
func NewHealth(alarm chan<- struct{}) *Health { return &Health{alarm: alarm} }

func (h *Health) Suspect(s Span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.suspected.To != 0 {
		s = Span{min(s.From, h.suspected.From), max(s.To, h.suspected.To)}
	}
	h.suspected = s
	Raise(h.alarm)
}

func Raise(alarm chan<- struct{}) {
	select {
	case alarm <- struct{}{}:
	default:
	}
}

// Observe takes note of a read's error, and returns it.
func (h *Health) Observe(pos protocol.LSN, err error) error {
	if damage.Is(err) {
		h.Suspect(Span{pos, pos + 1})
	}
	return err
}

// doubts returns what is suspected or was found damaged, and forgets the suspicion.
func (h *Health) doubts() (spans []Span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, d := range h.found {
		spans = append(spans, Span{d.From, d.To})
	}
	if h.suspected.To != 0 {
		spans, h.suspected = append(spans, h.suspected), Span{}
	}
	return spans
}

// Record replaces what was known of a stretch.
func (h *Health) Record(inspected Span, found []damage.Range) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = append(slices.DeleteFunc(h.found, func(d damage.Range) bool { return d.From < inspected.To && inspected.From < d.To }), found...)
	slices.SortFunc(h.found, func(a, b damage.Range) int { return cmp.Compare(a.From, b.From) })
}

// Within returns the damage to a log that now has those positions.
func (h *Health) Within(s Span) []damage.Range {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.found = slices.DeleteFunc(h.found, func(d damage.Range) bool { return d.To <= s.From || d.From >= s.To })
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
