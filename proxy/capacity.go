package proxy

import (
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/spool/catalog"
)

// checkCapacity refuses to run on a data directory whose feeds the process has no room for.
func checkCapacity(cat *catalog.Catalog) error {
	feeds, err := cat.Feeds()
	if err != nil {
		return err
	}
	if err := descriptors.CheckSpool(descriptors.Limit(), len(feeds)); err != nil {
		return settingsError{err}
	}
	return nil
}

// admitFeed is feeds.Options.Admit.
func (r *relay) admitFeed(all, _ int) error { return r.files.CheckFeeds(all) }
