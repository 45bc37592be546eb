package control

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// MirrorServer answers the operator's commands in place of Server, until a mirror is promoted.
type MirrorServer struct {
	*Host
	// First connects to the first relay.
	First  *upstream.Dialer
	Mirror *mirror.Mirror
}

// Serve answers commands until ctx ends, and then waits for those that are running. It refuses the commands that need a
// first relay.
func (s *MirrorServer) Serve(ctx context.Context, listener net.Listener) error {
	defer s.watch(ctx, s)()
	mux := http.NewServeMux()
	handle(mux, adminsock.StatusPath, func(context.Context, command[adminsock.None]) (admin.Status, error) {
		return s.Status()
	})
	handle(mux, adminsock.PromotePath, func(ctx context.Context, c command[bool]) (admin.Mirror, error) {
		return s.Mirror.Promote(ctx, c.actor, c.args)
	})
	handle(mux, adminsock.CheckPath, s.check)
	handleProgress(mux, adminsock.VerifyPath, s.verify)
	handleFile(mux, adminsock.FetchWALPath, s.fetchWAL)
	handle(mux, "/", func(context.Context, command[json.RawMessage]) (adminsock.None, error) {
		return adminsock.None{}, mirror.ErrNotPromoted
	})
	return serve(ctx, listener, mux, s.Log)
}

// Status returns a snapshot of the mirror.
func (s *MirrorServer) Status() (admin.Status, error) {
	now := time.Now()
	snapshot, err := s.Mirror.Snapshot()
	status := s.status(snapshot.Size, 0)
	status.Mirror = &snapshot.Mirror
	feedName := func(id feedback.FeedID) protocol.SlotName {
		return snapshot.Peer + protocol.SlotName(upstream.ForFeed(id))
	}
	ends := map[feedback.FeedID]protocol.LSN{}
	for _, f := range snapshot.Feeds {
		feed := describeKey(feedName(f.ID), f.Key)
		feed.State, feed.StartLSN, feed.EndLSN, feed.SizeBytes = string(f.Phase), f.View.Start, f.View.End, f.Size
		ends[f.ID] = f.View.End
		if f.Phase == feedback.FeedReceiving {
			feed.State = string(admin.Mirrored)
		}
		for _, slot := range snapshot.Slots {
			if slot.Logical != nil && slot.Flushed != 0 && slot.Logical.Needs(f.ID, slot.Flushed) != 0 {
				feed.Slots = append(feed.Slots, slot.Name)
			}
		}
		status.Feeds = append(status.Feeds, feed)
	}
	var logical []protocol.SlotName
	for _, record := range snapshot.Slots {
		if record.Phase.Tombstone() || record.Name == s.Name && record.Logical == nil {
			continue
		}
		slot := admin.Slot{Name: record.Name, Type: slotType(record.Logical != nil), State: admin.Mirrored}
		end := status.Spool.EndLSN
		if record.Logical != nil {
			logical = append(logical, record.Name)
			slot.Database, slot.Feed, end = record.Logical.Database, feedName(record.Logical.Feed), ends[record.Logical.Feed]
			slot.Plugin, slot.TwoPhase = record.Logical.Plugin.String(), record.Logical.TwoPhaseAt != 0
		}
		slot.Progress = progress(record.Flushed, record.Replayed, end, record.Horizon)
		status.Slots = append(status.Slots, slot)
	}
	if err == nil {
		settings, _ := s.Settings()
		s.judge(problems.Facts{Now: now, Status: &status, MissingRules: snapshot.Rules.Beyond(settings.Policies(), logical)})
	}
	return status, err
}
