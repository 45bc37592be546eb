package feedback

import "github.com/walrelay/walrelay/protocol"

// Staging is what decides whether a feed takes transactions in while they run. A consumer that wants them whole must
// then get just what PostgreSQL would have sent it.
type Staging struct {
	// Major is the upstream's version. A Begin of PostgreSQL 14 has an LSN that a streamed transaction does not show.
	Major int
	// Opaque says that the feed's plugin is not pgoutput.
	Opaque bool
	// Parked says that the feed has no room to spare.
	Parked bool
	// Failed says that the last connection has ended because of a streamed transaction.
	Failed bool
}

// Streaming returns the option for the feed's next connection.
func (s Staging) Streaming() protocol.Streaming {
	switch {
	case s.Major < 15, s.Opaque, s.Parked, s.Failed:
		return protocol.StreamingOff
	case s.Major == 15:
		return protocol.StreamingOn
	}
	return protocol.StreamingParallel
}
