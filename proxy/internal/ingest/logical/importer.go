package logical

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

// Importer fills a salvaged feed.
type Importer struct {
	feed   *feeds.Feed
	packer *packer
}

// NewImporter returns the only writer of a feed that has no stream.
func NewImporter(f *feeds.Feed) *Importer {
	return &Importer{feed: f, packer: newPacker(f.Log().Writer())}
}

// Add takes a message of pgoutput.
func (i *Importer) Add(m protocol.XLogData) error { return i.packer.add(m) }

// Reach makes it durable that the feed has all items before pos.
func (i *Importer) Reach(pos protocol.LSN) (err error) {
	if i.packer.open {
		return errors.New("the decoded messages end within a transaction")
	}
	if pos > i.packer.End() {
		err = i.packer.Advance(pos)
	}
	defer i.feed.Grew()
	return errors.Join(err, i.packer.Commit())
}

// Close discards an unfinished item.
func (i *Importer) Close() error { return i.packer.Close() }
