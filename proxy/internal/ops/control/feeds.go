package control

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

func describeKey(name protocol.SlotName, key catalog.FeedKey) admin.Feed {
	feed := admin.Feed{
		Name: name, Database: key.Database, Publications: key.Publications, Binary: key.Binary, Messages: key.Messages,
		Origin: "any", Settings: key.Settings, Slots: []protocol.SlotName{}, NoFailover: key.NoFailover,
		Plugin: key.Plugin.String(), Options: key.PluginOptions, TwoPhase: key.TwoPhaseAt != 0,
	}
	if feed.Publications == nil {
		feed.Publications = []string{}
	}
	if key.NoOrigin {
		feed.Origin = "none"
	}
	return feed
}

func (s *Server) feed(f *feeds.Feed) admin.Feed {
	record, status, feed := f.Record(), f.Status(), describeKey(f.Slot, f.Key())
	feed.State, feed.Problem, feed.Warning = string(status.State), cmp.Or(status.Failure, status.Problem), status.Warning
	feed.SizeBytes, feed.Slots = f.Size(), append(feed.Slots, s.Claims.SlotsOf(f.ID)...)
	feed.StartLSN, feed.EndLSN = f.Range()
	if record.Phase == feedback.FeedReceiving {
		feed.Shares, feed.Apart = s.shares(f)
	}
	_ = f.WithLog(func(log *feedlog.Log) (err error) { // Damage is reported by itself.
		if s.Archiver.Enabled() {
			feed.CachedLSN, feed.ArchivedLSN = log.View().Cached, s.Retention.Archived(f)
		}
		if view := log.View(); view.Start < view.End {
			feed.StartTime, err = log.ReceivedAt(view.Start)
		}
		return err
	})
	feed.Unmoved, feed.UpstreamLSN = status.Unmoved, record.WALEnds.Last()
	switch {
	case record.Phase == feedback.FeedSetAside:
		feed.State = string(record.Phase)
		feed.Note = fmt.Sprintf("a promotion lost these transactions; "+
			"read them with walrelay queue list %s, and then run walrelay feed drop", f.Slot)
	case record.Salvage != nil:
		feed.State = "salvaged"
		if record.Salvage.Running {
			feed.State = "salvaging"
		}
	case record.Phase != feedback.FeedReceiving:
		feed.State, feed.Problem = string(record.Phase), status.Problem
		if until := record.RememberedUntil(); len(feed.Slots) == 0 && time.Now().Before(until) {
			feed.Note = "its slots have gone on to another feed, and can be rewound into it until " + until.Format(time.DateTime)
		}
	case status.Failure != nil:
		feed.State = "failed"
	case f.Waits() && status.State == feedback.StreamPaused:
		feed.State = "parked"
	case len(feed.Slots) == 0 && time.Now().Before(record.KeepUntil):
		feed.KeptUntil = record.KeepUntil
		feed.Note = fmt.Sprintf("it has no slots, but takes one on the upstream "+
			"and blocks DROP DATABASE %s until %s or walrelay feed drop %s",
			f.Key().Database, record.KeepUntil.Format(time.DateTime), f.Slot)
	}
	return feed
}

// shares describes a feed's shares if it has several, and says why it is apart from the others of its database.
func (s *Server) shares(f *feeds.Feed) (shares []admin.Share, apart *admin.Apart) {
	for _, share := range f.Shares() {
		entry := share.Entry()
		if !entry.Open() && !entry.Held {
			continue
		}
		key := describeKey(f.Slot, entry.Key)
		start, _ := share.Range()
		shares = append(shares, admin.Share{
			Publications: key.Publications, Messages: key.Messages, Origin: key.Origin, Settings: key.Settings,
			Slots: append(key.Slots, s.Sharer.Slots.Use(share).Slots...), StartLSN: start, EndLSN: entry.Until,
			Ended: describeApart(entry.Ended), Problem: s.Sharer.Stuck(share.Ref()),
		})
		apart = cmp.Or(apart, describeApart(s.Sharer.Apart(share.Ref())))
	}
	if len(shares) == 1 {
		return nil, apart
	}
	return shares, apart
}

func describeApart(apart feedback.Apart) *admin.Apart {
	if !apart.Set() {
		return nil
	}
	return &admin.Apart{Reason: string(apart.Reason), Cause: apart.Cause}
}

func (s *Server) dropFeed(ctx context.Context, c command[adminsock.None]) (admin.Feed, error) {
	if err := s.BeforeChange(ctx); err != nil {
		return admin.Feed{}, err
	}
	name := c.name
	for _, f := range s.Feeds.List() {
		if f.Slot == name || fmt.Sprint(f.ID) == string(name) {
			feed := s.feed(f)
			return feed, s.Upkeep.Drop(ctx, f)
		}
	}
	return admin.Feed{}, protocol.Errorf(protocol.UndefinedObject, "feed %q does not exist", name).
		WithHint("Run walrelay feed list.")
}
