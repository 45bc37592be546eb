package lives

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// span is the positions in [from, to).
type span struct{ from, to protocol.LSN }

// sharingCounts says how much has compared equal.
type sharingCounts struct {
	histories int
	// shared counts those of the messages that came from a feed with several shares.
	messages, shared int
	// streamed counts transactions that came in blocks, and failures streams that failed as their twins did.
	streamed, failures int
	// tunnelled counts streams that were left out, since the publisher may have served them in blocks.
	tunnelled int
}

func (c *sharingCounts) add(s *stint, shared []span) {
	for _, i := range s.items {
		c.messages += len(i.messages)
		if slices.ContainsFunc(shared, func(s span) bool { return s.from <= i.position && i.position < s.to }) {
			c.shared += len(i.messages)
		}
		if i.streamed {
			c.streamed++
		}
	}
	if s.failure != nil {
		c.failures++
	}
}

func (c *sharingCounts) merge(other sharingCounts) {
	c.histories += other.histories
	c.messages += other.messages
	c.shared += other.shared
	c.streamed += other.streamed
	c.failures += other.failures
	c.tunnelled += other.tunnelled
}

// vacuous reports whether too little came from shared feeds. A few histories may have had no chance to share.
func (c *sharingCounts) vacuous() bool { return c.histories >= 4 && c.shared < c.messages/3 }

func (c *sharingCounts) String() string {
	return fmt.Sprintf("%d messages were equal, %d%% of them from shared feeds; %d transactions came in blocks; "+
		"%d streams failed as the direct ones did, and %d were left out as tunnelled",
		c.messages, 100*c.shared/max(c.messages, 1), c.streamed, c.failures, c.tunnelled)
}

// noteShares records what the slots have from shared feeds by now, and returns the feeds. It misses the end of a share
// that has left the list since the last call, so the count of shared messages is a lower bound.
func (l *sharingLife) noteShares() []admin.Feed {
	feeds := l.relay.Status().Feeds
	for _, feed := range feeds {
		for _, share := range feed.Shares {
			for _, slot := range share.Slots {
				if len(feed.Shares) > 1 {
					l.shared[slot] = append(l.shared[slot], span{from: share.StartLSN, to: cmp.Or(share.EndLSN, feed.EndLSN)})
				}
			}
		}
	}
	return feeds
}

// passingReasons are those for which a feed is apart only for a while.
var passingReasons = []string{"behind", "moving", "changed"}

// awaitSharing waits, up to a limit, until all feeds with slots but one have a lasting reason to be apart.
func (l *sharingLife) awaitSharing(limit time.Duration) {
	l.linger(limit, func() bool {
		var unexplained, passing int
		for _, feed := range l.noteShares() {
			switch {
			case len(feed.Slots) == 0, feed.State != "streaming" && feed.State != "connecting":
			case feed.Apart == nil:
				unexplained++
			case slices.Contains(passingReasons, feed.Apart.Reason):
				passing++
			}
		}
		return unexplained <= 1 && passing == 0
	})
}
