package retention

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// CheckFeeds fails if a spool.max_size is too small for that many feeds.
func CheckFeeds(maxSize uint64, feeds int) error {
	most := feedback.MaxFeedsWithin(maxSize)
	if feeds <= most {
		return nil
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"spool.max_size of %dMB has room for %d feeds, and not for %d", maxSize>>20, most, feeds).
		WithHint("Set spool.max_size to at least %dMB.", feeds*feedback.MinSizePerFeed>>20)
}
