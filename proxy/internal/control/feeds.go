package control

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/feeds"
	"github.com/walrelay/walrelay/spool"
)

func (s *Server) feed(f *feeds.Feed) admin.Feed {
	record, status := f.Record(), f.Status()
	feed := admin.Feed{
		Name: f.Slot, State: string(status.State), Database: f.Key.Database, Publications: f.Key.Publications,
		Binary: f.Key.Binary, Messages: f.Key.Messages, Origin: "any", Settings: f.Key.Settings,
		SizeBytes: f.Size(), Slots: append([]protocol.SlotName{}, s.Slots.SlotsOf(f.ID)...),
		Problem: cmp.Or(status.Failure, status.Problem), Warning: status.Warning,
	}
	feed.StartLSN, feed.EndLSN = f.Range()
	if f.Key.NoOrigin {
		feed.Origin = "none"
	}
	switch {
	case record.Phase != spool.FeedReceiving:
		feed.State, feed.Problem = string(record.Phase), status.Problem
	case status.Failure != nil:
		feed.State = "failed"
	case len(feed.Slots) == 0 && time.Now().Before(record.KeepUntil):
		feed.KeptUntil = record.KeepUntil
		feed.Note = fmt.Sprintf("it has no slots, but takes one on the upstream and blocks DROP DATABASE %s until %s or walrelay feed drop %s",
			f.Key.Database, record.KeepUntil.Format(time.DateTime), f.Slot)
	}
	return feed
}

func (s *Server) dropFeed(ctx context.Context, c command[adminsock.None]) (admin.Feed, error) {
	name := c.name
	for _, f := range s.Slots.Feeds.List() {
		if f.Slot == name || fmt.Sprint(f.ID) == string(name) {
			feed := s.feed(f)
			return feed, s.Slots.DropFeed(ctx, f)
		}
	}
	return admin.Feed{}, protocol.Errorf(protocol.UndefinedObject, "feed %q does not exist", name).WithHint("Run walrelay feed list.")
}
