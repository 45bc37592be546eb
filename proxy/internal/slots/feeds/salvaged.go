package feeds

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// AddSalvaged makes a feed without an upstream slot, for an Importer to fill.
func (s *Set) AddSalvaged(described spool.Feed) (f *Feed, err error) {
	if err := s.checkCount(); err != nil {
		return nil, err
	}
	// Until it has a log it is a retired feed, which a crash leaves to be deleted.
	record := described
	record.Phase, record.Begin, record.Salvage = spool.FeedRetired, 0, nil
	if record.ID, err = s.Spool.Catalog().NextFeedID(); err != nil {
		return nil, err
	}
	if err := s.Spool.Catalog().AddFeed(record); err != nil {
		return nil, err
	}
	f, record.Begin = s.add(record), described.Begin
	log, err := s.Spool.CreateFeedLog(record)
	if err != nil {
		return nil, err
	}
	f.log.Store(log)
	return f, f.store(func(r *spool.Feed) { r.Begin, r.Salvage = described.Begin, described.Salvage })
}

// EndSalvage records that a salvaged feed gets no more. Its consumers get the problem, if any, once they have drained it.
func (f *Feed) EndSalvage(problem *protocol.Error) error {
	ended := *f.Record().Salvage
	ended.Running, ended.Problem = false, problem
	if err := f.store(func(r *spool.Feed) { r.Salvage = &ended }); err != nil {
		return err
	}
	f.update(func(s *Status) { s.Failure = problem })
	return nil
}

// Importer fills a salvaged feed.
type Importer struct {
	feed   *Feed
	packer *packer
}

// Importer returns the feed's only writer.
func (f *Feed) Importer() *Importer { return &Importer{feed: f, packer: newPacker(f.Log().Writer())} }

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
	defer i.feed.set.grown.Fire()
	return errors.Join(err, i.packer.Commit())
}

// Close discards an unfinished item.
func (i *Importer) Close() error { return i.packer.Close() }
