package queue_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
)

// remaining lists the IDs of the transactions that a scanner still finds.
func remaining(t *testing.T, scanner *queue.Scanner) string {
	var xids []protocol.XID
	for {
		head, found, err := scanner.Next(t.Context())
		must(t, err)
		if !found {
			return fmt.Sprint(xids)
		}
		xids = append(xids, head.XID)
	}
}

func TestAScannerFollowsARouteAndLeavesOutWhatIsNotSent(t *testing.T) {
	earlier, later, row := queuetest.NewFeed(t), queuetest.NewFeed(t), insert(1, "a")
	earlier.Commit(1, row)
	earlier.Commit(2)
	earlier.Commit(3, queuetest.Origin("elsewhere"), row)
	earlier.Commit(5, row)
	later.Commit(3, row)
	later.Commit(4, insert(1, strings.Repeat("x", 2<<20)))
	later.Commit(6, row)
	wants, leg := earlier.Record.Key, feedback.Leg{Until: queuetest.End(3)}
	wants.NoOrigin = true
	locate := func(pos protocol.LSN) (*queue.Source, error) {
		if pos < leg.Until {
			return queue.NewSource(earlier.Current, earlier.Log, leg, wants, nil), nil
		}
		return later.Source(), nil
	}
	equal(t, "all", remaining(t, queue.NewScanner(locate, 0, protocol.MaxLSN)), "[1 4 6]")
	equal(t, "a range", remaining(t, queue.NewScanner(locate, queuetest.Position(4), queuetest.Position(6))), "[4]")
}

func TestAnItemThatIsTrimmedWhileItIsReadHasMoved(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, strings.Repeat("x", 2<<20)))
	feed.Commit(2, insert(1, "a"))
	scanner := scannerAt(t, feed.Source())
	must(t, feed.Log.Trim(queuetest.Position(2)))
	_, err := scanner.Summarize(t.Context(), feedback.Skip{})
	equal(t, "moved", errors.Is(err, queue.ErrMoved), true)
	equal(t, "the rest", remaining(t, scanner), "[2]")
}

func TestScansEndWithTheirContext(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, "a"))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, scanErr := queue.NewScanner(feed.Locate, 0, protocol.MaxLSN).Next(ctx)
	_, tailErr := queue.ReadTail(ctx, feed.Log, protocol.Pgoutput, queuetest.Start, queuetest.End(1))
	_, firstErr := feed.Log.FirstItem(ctx, queuetest.Start)
	for i, err := range []error{scanErr, tailErr, firstErr} {
		equal(t, fmt.Sprint("scan ", i, " was cancelled"), errors.Is(err, context.Canceled), true)
	}
}

func TestCompleteSinceGoesByTheFirstCommitOfABacklog(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, "a"))
	feed.Commit(2, queuetest.Origin("elsewhere"), insert(1, "a"))
	for start, want := range map[protocol.LSN]bool{queuetest.Start: true, queuetest.End(1): false} {
		since, err := queue.CompleteSince(t.Context(), feed.Locate, start)
		must(t, err)
		equal(t, "it is a commit time", !since.After(queuetest.Committed(2)), want)
	}
}

func TestATailEndsWithTheLastItemOfItsRange(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, strings.Repeat("x", 2<<20)))
	feed.Commit(2)
	feed.Commit(3, insert(1, "a"))
	tail, err := queue.ReadTail(t.Context(), feed.Log, protocol.Pgoutput, queuetest.Start, queuetest.End(2))
	must(t, err)
	want := feedback.Fingerprint{Position: queuetest.Position(2), XID: 2, Committed: queuetest.Committed(2).UnixMicro()}
	equal(t, "last item", tail.Items[len(tail.Items)-1], want)
}
