package feedback

import "github.com/walrelay/walrelay/protocol"

// ChangesCall is one call of a function that gets or peeks at a slot's changes.
type ChangesCall struct {
	// Get says that the call confirms what it returns.
	Get bool
	// Present is where the upstream's WAL ended when the call was made.
	Present protocol.LSN
	// UpToLSN and UpToRows are the arguments upto_lsn and upto_nchanges. Zero means no limit.
	UpToLSN  protocol.LSN
	UpToRows int
}

// End returns the position before which the call's items lie, given what the slot's consumer has been shown.
//
// Some clients peek up to a position, work on the rows, and then get up to that position only to discard them. So a
// get goes no further than a peek that was cut short, even if the gate has opened since.
func (c ChangesCall) End(d Delivery) protocol.LSN {
	end := c.Present
	if c.UpToLSN != 0 {
		end = min(end, c.UpToLSN)
	}
	if c.Get && d.Withheld != 0 {
		end = min(end, d.Withheld)
	}
	return end
}

// Satisfied reports whether the call stops once it has that many rows. As in PostgreSQL, that is asked only between two
// items.
func (c ChangesCall) Satisfied(rows int) bool { return c.UpToRows != 0 && c.UpToRows <= rows }

// Peeked returns the delivery once a call's rows have been read, given the one before. withheld is where the last peek
// was cut short, or zero. To read a transaction again in SQL is no sign of failing on it.
func (d Delivery) Peeked(before Delivery, withheld protocol.LSN) Delivery {
	d.Resent, d.Withheld = before.Resent, withheld
	return d
}

// Got returns the delivery once the consumer has all before a position by a get. A stream reaches them all.
func (d Delivery) Got(reached protocol.LSN) Delivery {
	if reached >= d.Withheld {
		d.Withheld = 0
	}
	return d
}
