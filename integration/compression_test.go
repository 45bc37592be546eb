package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestStreamsBetweenRelaysAreCompressedIfBothAgree(t *testing.T) {
	const rows, rowSize = 4000, 1000
	w := newWorld(t)
	primary := w.Publisher()
	upper := w.Relay(primary, "--mirror-wait-for", "second")
	w.Mirror(upper, "second")
	link := w.Link(upper)
	lower := w.Relay(link, "--name", "lower")
	standby, subscriber := w.Standby(lower, "s1"), w.Subscriber(lower, "sub")
	upper.Await("compressed streams to the lower relay and the mirror", func(s admin.Status) bool {
		compressed := 0
		for _, consumer := range s.Consumers {
			if consumer.Compressed {
				compressed++
			}
		}
		return compressed == 3 && len(s.Consumers) == 3
	})
	// copies returns how many times the size of some new rows passes the link. They are in the WAL and in the feed.
	copies := func() float64 {
		before := link.Carried()
		primary.Exec(fmt.Sprintf("INSERT INTO t (v) SELECT rpad(n::text, %d, 'x') FROM generate_series(1, %d) n",
			rowSize, rows))
		subscriber.AwaitSame(primary, "t")
		standby.AwaitEqual(primary)
		return float64(link.Carried()-before) / (rows * rowSize)
	}
	restart := func(flags ...string) {
		lower.Stop()
		lower.Flags = append(lower.Flags, flags...)
		lower.Start()
	}

	if got := copies(); got > 0.3 {
		t.Errorf("compressed, the rows passed the link %.2f times", got)
	}
	link.Garble("walrelay.compression") // The upper relay now sees a request that it does not know.
	restart()
	if got := copies(); got < 2 {
		t.Errorf("without an agreement, the rows passed the link %.2f times", got)
	}
	link.Garble("")
	restart("--upstream-compress=false")
	if got := copies(); got < 2 {
		t.Errorf("with compression off, the rows passed the link %.2f times", got)
	}
}
