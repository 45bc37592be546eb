package proxy

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/spool/catalog"
)

// checkCapacity refuses settings, or a limit on open files, that have no room for a data directory's feeds.
func checkCapacity(settings *config.Config, cat *catalog.Catalog) error {
	feeds, err := cat.Feeds()
	if err != nil {
		return err
	}
	serving := 0
	for _, feed := range feeds {
		if feed.Phase != feedback.FeedSetAside {
			serving++
		}
	}
	err = descriptors.CheckSpool(descriptors.Limit(), len(feeds))
	if err == nil && settings.Mirror.Of == "" { // A mirror has whatever its first relay has.
		err = retention.CheckFeeds(settings.Spool.MaxSize, min(serving, feedback.MaxFeeds))
	}
	if err != nil {
		return settingsError{err}
	}
	return nil
}

// admitFeed is feeds.Options.Admit.
func (r *relay) admitFeed(all, serving int) error {
	if err := r.files.CheckFeeds(all); err != nil {
		return err
	}
	return retention.CheckFeeds(r.live.Load().Spool.MaxSize, serving)
}
