package archiver

import (
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

// errOvertaken ends a round whose logs were trimmed, cut or deleted meanwhile. The next one begins at once.
var errOvertaken = errors.New("the spool has changed during the upload")

// instant is the relay at one moment, as a crash would leave it.
type instant struct {
	point archive.Point
	// entries lead from the restore point's catalog to that of version. With whole they replace all records.
	entries []catalog.JournalEntry
	whole   bool
	version catalog.Version
	logs    map[feedback.FeedID]source
	// floors has where each log is to begin in the archive.
	floors map[feedback.FeedID]protocol.LSN
}

// source is one log at one moment.
type source struct {
	id      feedback.FeedID
	begin   protocol.LSN
	history protocol.History
	// cached is where the spool's part begins, and end is where the log ends. spans has that part and any remnants.
	cached, end protocol.LSN
	spans       feedback.Spans
	// cutAt is where the log has been cut back to a fork, if its history is still the old one.
	cutAt protocol.LSN

	// Either wal is set, or the other two are.
	wal  *wal.View
	log  *feedlog.Log
	view *feedlog.View
}

func walSource(view *wal.View) source {
	return source{history: view.History(), cached: view.Cached(), end: view.End(), spans: view.CachedSpans(), wal: view}
}

func feedSource(record catalog.Feed, log *feedlog.Log) source {
	view := log.View()
	s := source{
		id: record.ID, begin: record.Begin, history: record.History, cached: view.Cached, end: view.End,
		spans: feedback.Union(feedback.Span{From: view.Cached, To: view.End}), log: log, view: view,
	}
	if record.Cut.At >= view.End {
		s.cutAt = record.Cut.At
	}
	return s
}

// cut reports whether a feed's log has been cut back since the moment.
func (s source) cut() bool { return s.log != nil && s.log.View().Cuts != s.view.Cuts }

// capture returns the relay as it is now. With whole it has a copy of the catalog, and not only its changes.
func (a *Archiver) capture(whole bool) (now instant, err error) {
	cat, since := a.Spool.Catalog(), a.version
	if whole {
		since = catalog.Version{}
	}
	a.mu.Lock()
	now.floors = maps.Clone(a.floors)
	a.removing = now.floors
	a.mu.Unlock()
	before, _ := cat.Version()
	now.point = archive.Point{Time: time.Now(), Generation: a.Role.Role().Generation}
	if now.logs, err = a.sources(); err != nil {
		return now, err
	}
	if now.point.Stamp, err = cat.Stamp(); err != nil {
		return now, err
	}
	if now.point.Upstream, err = cat.Upstream(); err != nil {
		return now, err
	}
	now.entries, now.version, err = cat.ChangesSince(since)
	now.whole = since == catalog.Version{}
	if err == nil && now.version != before {
		err = errOvertaken
	}
	return now, err
}

// sources returns the logs. The WAL comes last, since a shared feed relies on the WAL up to its own end.
func (a *Archiver) sources() (map[feedback.FeedID]source, error) {
	records, err := a.Spool.Catalog().Feeds()
	if err != nil {
		return nil, err
	}
	logs := map[feedback.FeedID]source{}
	for _, record := range records {
		if record.Begin == 0 {
			continue
		}
		var log *feedlog.Log
		if feed := a.Feeds.Get(record.ID); feed != nil {
			log = feed.Log()
		}
		if log == nil {
			return nil, errOvertaken
		}
		logs[record.ID] = feedSource(record, log)
	}
	if view := a.Spool.WAL().View(); view.Started() {
		logs[0] = walSource(view)
	}
	return logs, nil
}

// validTo returns the position up to which a manifest's content of a log is that of the source.
func (a *Archiver) validTo(m *archive.Manifest, s source) protocol.LSN {
	log := m.Logs[s.id]
	if log.History == nil || log.Begin != s.begin {
		return 0
	}
	limit := log.History.Fork(s.history)
	// A feed from a server that was promoted under it keeps what it has past the fork. Any other has cut that off.
	if cold := a.Spool.Cold()[s.id]; s.id != 0 && len(cold) > 0 {
		limit = max(limit, min(cold[len(cold)-1].To, s.cached))
	}
	if s.cutAt != 0 {
		limit = min(limit, s.cutAt)
	}
	// The log is uploaded again from its damage on, once the spool has a sound copy of all that this replaces.
	for _, d := range a.mendable(s) {
		replaced := feedback.Union(feedback.Span{From: d.From, To: min(limit, log.Index.End())})
		if len(replaced.Without(a.sound(s)...)) == 0 {
			limit = min(limit, d.From)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.inherited != nil {
		limit = min(limit, a.inherited[s.id])
	}
	return limit
}

// mendable returns the archive's damage to a log, as far as that lies in the spool's part.
func (a *Archiver) mendable(s source) (spans []feedback.Span) {
	for _, d := range a.reader.Damage() {
		if d.Log == s.id && d.From >= s.cached {
			spans = append(spans, d.Span)
		}
	}
	return spans
}

// lacking returns what the spool has of a log, whole, and an index lacks.
func (a *Archiver) lacking(s source, index archive.Index) feedback.Spans {
	return a.sound(s).Without(index.Spans()...)
}

// sound returns what the spool has of a log, without its damage.
func (a *Archiver) sound(s source) feedback.Spans {
	spans := s.spans
	for _, d := range a.Spool.Damage() {
		if d.Feed == s.id {
			spans = spans.Without(feedback.Span{From: d.From, To: d.To})
		}
	}
	return spans
}

// expired returns the part of a log that the archive is to give up. That is nothing which the spool has.
func (now instant) expired(s source) feedback.Span {
	oldest := s.cached
	if len(s.spans) > 0 {
		oldest = s.spans[0].From
	}
	return feedback.Span{To: min(now.floors[s.id], oldest)}
}

// isNews reports whether a manifest lacks anything of the instant, or has anything that it should not.
func (a *Archiver) isNews(now instant, m *archive.Manifest) bool {
	if now.version != a.version || now.whole || len(now.logs) != len(m.Logs) ||
		!reflect.DeepEqual(now.point.Upstream, m.Point.Upstream) {
		return true
	}
	for id, s := range now.logs {
		log := m.Logs[id]
		if !slices.Equal(log.History, s.history) || m.Point.Ends[id] < s.end || len(a.lacking(s, log.Index)) > 0 ||
			log.Index.End() > a.validTo(m, s) ||
			len(log.Index) > 0 && now.expired(s).To > max(log.Index[0].From.LSN, a.trimmed[id]) {
			return true
		}
	}
	return false
}
