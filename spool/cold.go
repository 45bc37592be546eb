package spool

import (
	"maps"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Attach has the logs read through an archive, as far as the catalog says that they rely on it. With nil they have only
// what the spool has. No feed's log may be open.
func (s *Spool) Attach(reader *archive.Reader) error {
	s.coldMu.Lock()
	defer s.coldMu.Unlock()
	record, err := s.catalog.Archive()
	if reader == nil {
		record.Cold = nil
	}
	s.archive = reader
	s.publishColdLocked(record.Cold)
	return err
}

// Cold returns what each log relies on the archive for. The WAL log's number is zero. The result must not be changed.
func (s *Spool) Cold() map[feedback.FeedID]feedback.Spans {
	s.coldMu.Lock()
	defer s.coldMu.Unlock()
	return s.cold
}

// SetCold durably replaces what Cold returns. That must come before the spool gives any of it up, and before the
// archive gives up what it no longer has.
func (s *Spool) SetCold(cold map[feedback.FeedID]feedback.Spans) error {
	s.coldMu.Lock()
	defer s.coldMu.Unlock()
	record, err := s.catalog.EditArchive(func(a *catalog.Archive) { a.Cold = maps.Clone(cold) })
	if err == nil {
		s.publishColdLocked(record.Cold)
	}
	return err
}

func (s *Spool) publishColdLocked(cold map[feedback.FeedID]feedback.Spans) {
	s.cold = cold
	s.wal.SetCold(s.archive, cold[0])
	s.feedLogs.SetCold(s.archive, cold)
}
