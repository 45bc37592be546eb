package proxy

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/memory"
)

// checkCapacity refuses settings, or a limit on open files, that have no room for a data directory's feeds.
func (s *settings) checkCapacity(wanted *config.Config) error {
	feeds, err := s.catalog.Feeds()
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
	if err == nil {
		err = memory.CheckFeeds(s.memory, feedback.MemoryUsers{Feeds: serving, Archive: wanted.Archive.Set()})
	}
	if err == nil && (wanted.Mirror.Of == "" || wanted.Mirror.Shared()) { // A mirror has whatever its first relay has.
		err = retention.CheckFeeds(wanted.Spool.MaxSize, min(serving, feedback.MaxFeeds))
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
	users := feedback.MemoryUsers{Feeds: serving, Sessions: r.files.Sessions(), Archive: r.archiver.Enabled()}
	if err := memory.CheckFeeds(r.live.memory, users); err != nil {
		return err
	}
	return retention.CheckFeeds(r.live.Load().Spool.MaxSize, serving)
}
