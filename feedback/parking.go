package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// ParkingID numbers an upstream slot that keeps WAL for a parked physical slot. Zero means "none".
type ParkingID uint32

// Parking says who keeps the WAL of a physical slot that no longer fits into the spool: the spool up to Until, and an
// upstream slot from there on. That slot never stands past Until. The zero value is a slot that is not parked.
type Parking struct {
	// ID is zero once the upstream has lost the WAL.
	ID    ParkingID    `json:"id,omitzero"`
	Until protocol.LSN `json:"until"`
}

// Set reports whether the slot is parked.
func (p Parking) Set() bool { return p.Until != 0 }

// Lost reports whether the slot is parked, and the upstream no longer keeps its WAL.
func (p Parking) Lost() bool { return p.Set() && p.ID == 0 }

// Kept returns what the spool keeps for the slot's consumer at a position. That begins a segment early, since a
// restarted standby asks for the segment in which its last, unfinished record began.
func (p Parking) Kept(pos protocol.LSN, size protocol.SegmentSize) Span {
	return Span{From: size.Floor(pos - min(pos, protocol.LSN(size))), To: protocol.PageCeiling(p.Until)}
}

// ParkingAction is what a parked slot's upstream slot needs.
type ParkingAction string

const (
	// ParkingRest says that the upstream slot is as it should be.
	ParkingRest ParkingAction = "rest"
	// ParkingMove moves it to Until.
	ParkingMove ParkingAction = "move"
	// ParkingRecreate creates it on another server, and moves it to Until.
	ParkingRecreate ParkingAction = "recreate"
	// ParkingDropped gives the parking up, since something has dropped the upstream slot. The WAL is lost unless the
	// spool still has all of it.
	ParkingDropped ParkingAction = "dropped"
	// ParkingLost records that the WAL is lost.
	ParkingLost ParkingAction = "lost"
)

// ParkingLook is what the relay finds when it looks at a parked slot's upstream slot.
type ParkingLook struct {
	Sighting
	// SameServer says that the relay has not reconnected since it last saw that slot.
	SameServer bool
	// Streaming says that the parked slot has a consumer.
	Streaming bool
}

// Next returns what is due after a look.
func (p Parking) Next(look ParkingLook) ParkingAction {
	switch {
	// Another server, such as a promoted standby, never had the slot but may have the WAL.
	case !look.Exists && !look.SameServer:
		return ParkingRecreate
	case !look.Exists:
		return ParkingDropped
	case !look.Usable:
		return ParkingLost
	// A move also keeps idle_replication_slot_timeout from a slot that has a consumer.
	case look.Inexact, look.Position != p.Until, look.Streaming:
		return ParkingMove
	}
	return ParkingRest
}

// maxWALEnds bounds a parked feed's record.
const maxWALEnds = 256

// WALEnd says that the upstream's WAL reached a position at some time of the relay's clock.
type WALEnd struct {
	Position protocol.LSN `json:"position"`
	At       time.Time    `json:"at"`
}

// WALEnds are what a parked feed has seen of the upstream's progress, in order. They tell when each item would have
// arrived, so that a delay does not begin anew for what had to wait on the upstream. They are immutable.
type WALEnds []WALEnd

// With adds a newer end, and forgets those that a feed has reached. If that is one too many, the one goes that makes
// items the least later.
func (w WALEnds) With(newer WALEnd, reached protocol.LSN) WALEnds {
	ends := slices.DeleteFunc(slices.Clone(w), func(e WALEnd) bool { return e.Position <= reached })
	if newer.Position <= max(reached, ends.Last()) {
		return ends
	}
	ends = append(ends, newer)
	if len(ends) <= maxWALEnds {
		return ends
	}
	gone := 1
	for i := 2; i < len(ends)-1; i++ {
		if ends[i+1].At.Sub(ends[i-1].At) < ends[gone+1].At.Sub(ends[gone-1].At) {
			gone = i
		}
	}
	return slices.Delete(ends, gone, gone+1)
}

// Last returns the position of the newest end, or zero if there is none.
func (w WALEnds) Last() protocol.LSN {
	if len(w) == 0 {
		return 0
	}
	return w[len(w)-1].Position
}

// Before returns the ends that still hold after a fork.
func (w WALEnds) Before(fork protocol.LSN) WALEnds {
	return slices.DeleteFunc(slices.Clone(w), func(e WALEnd) bool { return e.Position > fork })
}

// Passed returns the first time at which the upstream was seen past a position, or zero if it never was.
func (w WALEnds) Passed(pos protocol.LSN) time.Time {
	for _, end := range w {
		if end.Position > pos {
			return end.At
		}
	}
	return time.Time{}
}
