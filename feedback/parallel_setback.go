package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// After a second setback in a row a slot is serial for a time that doubles between these.
	minSerial, maxSerial = 30 * time.Second, time.Hour
	// setbackMemory is how long parallel apply must have been allowed again for the next setback to count as the first.
	setbackMemory = 10 * time.Minute
)

// Setback says that a stream ended while its subscriber had groups to apply. The relay is not told why. It may have
// been a deadlock or a conflict between two workers, which would happen again, or a transaction that fails by itself,
// which only a serial stream names. So those transactions are sent one by one.
type Setback struct {
	Span
	// Times counts the setbacks in a row, of which the last was At. Each costs the subscriber a restart.
	Times int       `json:"times,omitzero"`
	At    time.Time `json:"at,omitzero"`
	// Resumed says that another stream has begun since.
	Resumed bool `json:"resumed,omitzero"`
}

// Again returns the setback after another one, over the transactions in a span.
func (s Setback) Again(span Span, now time.Time) Setback {
	if now.Sub(s.serialUntil()) > setbackMemory {
		s.Times = 0
	}
	return Setback{Span: span, Times: s.Times + 1, At: now}
}

func (s Setback) serialUntil() time.Time {
	if s.Times < 2 {
		return s.At
	}
	return s.At.Add(min(minSerial<<min(s.Times-2, 8), maxSerial))
}

// Serial reports whether an item must go by itself, as a plain transaction.
func (s Setback) Serial(item Item, now time.Time) bool {
	return s.From <= item.Position && item.Position < s.To || !now.Before(s.At) && now.Before(s.serialUntil())
}

// Resume notes that a stream starts at a position. unreported says that the subscriber claims groups by that which it
// had not reported. Usually only the report was lost. But PostgreSQL can also move an origin past a group whose
// deferred trigger has failed, and the relay cannot tell the two apart.
func (s Setback) Resume(start protocol.LSN) (next Setback, unreported bool) {
	unreported = !s.Resumed && s.From < start && start <= s.To
	s.Resumed = s.To != 0
	return s, unreported
}

// Forgiven returns the setback without its time of rest. Its transactions stay serial.
func (s Setback) Forgiven() Setback { return Setback{Span: s.Span, Resumed: s.Resumed} }
