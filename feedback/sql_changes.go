package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// ChangesCall is one call of a function that gets or peeks at a slot's changes.
type ChangesCall struct {
	// Get says that the call confirms what it returns.
	Get bool
	// Reader tells one program that reads the slot from another, such as a consumer from a monitor.
	Reader string
	// From is the slot's position, and Present is where the upstream's WAL ended when the call was made.
	From, Present protocol.LSN
	// UpToLSN and UpToRows are the arguments upto_lsn and upto_nchanges. Zero means no limit.
	UpToLSN  protocol.LSN
	UpToRows int
}

// End returns the position before which the call's items lie, given what the slot's readers have been shown.
//
// Some clients peek up to a position, work on the rows, and then get up to that position only to discard them. So a
// get goes no further than a peek that was cut short, even if the gate has opened since.
func (c ChangesCall) End(d Delivery) protocol.LSN {
	end := c.askedEnd()
	if !c.Get {
		return end
	}
	peeks := slices.DeleteFunc(d.Cutoffs.list(), func(cut Cutoff) bool { return !cut.Peek })
	return min(end, limitAmong(peeks, c.Reader, c.From))
}

func (c ChangesCall) askedEnd() protocol.LSN {
	if c.UpToLSN != 0 {
		return min(c.Present, c.UpToLSN)
	}
	return c.Present
}

// Satisfied reports whether the call stops once it has that many rows. As in PostgreSQL, that is asked only between two
// items.
func (c ChangesCall) Satisfied(rows int) bool { return c.UpToRows != 0 && c.UpToRows <= rows }

// Outcome describes the call once its rows have reached a position. short says that a gate or a feed stopped them.
func (c ChangesCall) Outcome(d Delivery, reached protocol.LSN, short bool) ChangesOutcome {
	end := c.End(d)
	return ChangesOutcome{Reader: c.Reader, Reached: reached, Short: short || end < c.askedEnd() && reached >= end}
}

// ChangesOutcome says how far the rows of a reader's call went.
type ChangesOutcome struct {
	Reader  string
	Reached protocol.LSN
	// Short says that a direct slot may have had more.
	Short bool
}

// Cutoff is where a reader's last call was cut short of what a direct slot would have returned. The reader may take all
// that it asked for as dealt with, so it must not discard anything past that position.
type Cutoff struct {
	Reader string `json:"reader,omitzero"`
	// At is MaxLSN after a peek that was not cut short.
	At   protocol.LSN `json:"at,omitzero"`
	Peek bool         `json:"peek,omitzero"`
}

// Cutoffs are those of a slot's latest readers, the latest first. Unused elements are zero.
type Cutoffs [4]Cutoff

func (c Cutoffs) list() []Cutoff {
	return slices.DeleteFunc(c[:], func(cut Cutoff) bool { return cut.At == 0 })
}

func (c Cutoffs) of(reader string) Cutoff {
	if i := slices.IndexFunc(c.list(), func(cut Cutoff) bool { return cut.Reader == reader }); i >= 0 {
		return c[i]
	}
	return Cutoff{}
}

// with puts a reader's cutoff in the place of its earlier one, or else of the oldest.
func (c Cutoffs) with(latest Cutoff) (next Cutoffs) {
	next[0] = latest
	copy(next[1:], slices.DeleteFunc(c.list(), func(cut Cutoff) bool { return cut.Reader == latest.Reader }))
	return next
}

// AdvanceLimit returns how far a reader may advance a slot that stands at pos. That is MaxLSN if there is no limit.
func (c Cutoffs) AdvanceLimit(reader string, pos protocol.LSN) protocol.LSN {
	return limitAmong(c.list(), reader, pos)
}

// limitAmong returns the position of the reader's own cutoff, or else of the latest one, since a client may peek under
// one name and discard under another. A cutoff that the slot has passed does not count.
func limitAmong(cutoffs []Cutoff, reader string, pos protocol.LSN) protocol.LSN {
	cutoffs = slices.DeleteFunc(cutoffs, func(cut Cutoff) bool { return cut.At < pos })
	if len(cutoffs) == 0 {
		return protocol.MaxLSN
	}
	own := slices.IndexFunc(cutoffs, func(cut Cutoff) bool { return cut.Reader == reader })
	return cutoffs[max(own, 0)].At
}

// Read returns the delivery once a call has read its rows or has failed, given the one before. To read a transaction
// again in SQL is no sign of failing on it. Anyone may peek, so a peek says nothing of what the consumer has.
func (d Delivery) Read(call ChangesCall, before Delivery) Delivery {
	d.Resent = before.Resent
	if !call.Get {
		d.Started, d.Doubt = before.Started, before.Doubt
	}
	return d
}

// Peeked returns the delivery after a peek. One that asks for no more than its reader was shown before lifts no cutoff.
func (d Delivery) Peeked(o ChangesOutcome) Delivery {
	cut := Cutoff{Reader: o.Reader, At: protocol.MaxLSN, Peek: true}
	switch last := d.Cutoffs.of(o.Reader); {
	case o.Short:
		cut.At = o.Reached
	case o.Reached <= last.At:
		cut.At = last.At
	}
	d.Cutoffs = d.Cutoffs.with(cut)
	return d
}

// Got returns the delivery once a get has confirmed its rows. That settles the peeks whose rows it has covered.
func (d Delivery) Got(o ChangesOutcome) Delivery {
	left := slices.DeleteFunc(d.Cutoffs.list(), func(cut Cutoff) bool {
		return cut.At <= o.Reached || cut.At == protocol.MaxLSN
	})
	d.Cutoffs = Cutoffs{}
	copy(d.Cutoffs[:], left)
	if o.Short && !d.Cutoffs.of(o.Reader).Peek {
		d.Cutoffs = d.Cutoffs.with(Cutoff{Reader: o.Reader, At: o.Reached})
	}
	return d
}

// Streamed returns the delivery once a stream begins, which is going to have all that a call was not shown.
func (d Delivery) Streamed() Delivery {
	d.Cutoffs = Cutoffs{}
	return d
}
