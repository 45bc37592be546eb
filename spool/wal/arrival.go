package wal

import "github.com/walrelay/walrelay/protocol"

// Arrival is the newest WAL that the log has been given, whether or not that is durable yet. It says what the upstream
// has written, and must be neither acknowledged nor served. It is immutable.
type Arrival struct {
	layout  *layout
	tail    tail
	changed chan struct{}
}

// Arrival returns the latest one.
func (w *Log) Arrival() *Arrival { return w.arrival.Load() }

func (w *Log) noteArrival(t tail) {
	close(w.arrival.Swap(&Arrival{layout: w.View().layout, tail: t, changed: make(chan struct{})}).changed)
}

// Changed returns a channel that is closed once there is a newer arrival.
func (a *Arrival) Changed() <-chan struct{} { return a.changed }

// Read returns WAL of a history from pos on, or nil if there is none in memory. The result must not be changed.
func (a *Arrival) Read(pos protocol.LSN, history protocol.History) []byte {
	if pos >= a.tail.end {
		return nil
	}
	return a.tail.read(pos, a.layout.History.Fork(history))
}
