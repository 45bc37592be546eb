package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Staging is what decides whether a feed takes transactions in while they run. A consumer that wants them whole must
// then get just what PostgreSQL would have sent it.
type Staging struct {
	// Major is the upstream's version. A Begin of PostgreSQL 14 has an LSN that a streamed transaction does not show.
	Major int
	// Opaque says that the feed's plugin is not pgoutput.
	Opaque bool
	// Parked says that the feed has no room to spare.
	Parked bool
	// Failed says that a connection has ended because of a streamed transaction, and none has caught up since.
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

const (
	minWholeSpell, maxWholeSpell = time.Second, time.Hour
	// catchUpShare is how many times as long as a reconnection has kept consumers waiting the next one is put off.
	catchUpShare = 10
)

// WholeSpell is a time for which a feed goes on with whole transactions, after a streamed one has failed and the feed
// has caught up. The zero value is that of a feed which has had none.
type WholeSpell struct {
	Began  time.Time
	Length time.Duration
}

// Next returns the spell that begins now, after the feed has taken some time to catch up. It lasts for the margin,
// within which the upstream would send the transaction again. It is twice as long as the last one, unless that is long
// over.
func (s WholeSpell) Next(now time.Time, catchUp, margin time.Duration) WholeSpell {
	length := max(minWholeSpell, margin, catchUpShare*catchUp)
	if now.Sub(s.Began.Add(s.Length)) < maxWholeSpell {
		length = max(length, 2*s.Length)
	}
	return WholeSpell{Began: now, Length: min(length, maxWholeSpell)}
}
