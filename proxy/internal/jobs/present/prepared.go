package present

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// PreparedBefore returns a two-phase feed's transactions that were prepared before a position, and either commit from
// another one on or are still open. It gives the feed, which is pinned, some time to catch up. Unless it has, complete
// is false, and the result may lack those that have committed past the feed's end.
func PreparedBefore(
	ctx context.Context, conn *upstream.Conn, feed *feeds.Feed, patience time.Duration, before, commitFrom protocol.LSN,
) (found []protocol.XID, complete bool, err error) {
	prepared, now, err := conn.PreparedTransactions(ctx)
	if err != nil {
		return nil, false, err
	}
	complete = feed.Reaches(ctx, now, patience)
	found, err = queue.PreparedBefore(ctx, feed.Log(), before, commitFrom, prepared)
	return found, complete, err
}
