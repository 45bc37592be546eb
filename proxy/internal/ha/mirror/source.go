package mirror

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

// Source is the first relay's side: it answers a mirror's commands.
type Source struct {
	Slots  *slots.Registry
	Sender *sender.Sender
}

// Run returns the messages that complete a command. Only the relay's own role may send one, since it reads every feed.
func (s Source) Run(ctx context.Context, consumer sender.Consumer, role, text string) (reply []byte, err error) {
	var r request
	if err := json.Unmarshal([]byte(strings.TrimPrefix(text, keyword)), &r); err != nil {
		return nil, protocol.Errorf(protocol.SyntaxError, "invalid command of a mirror: %v", err)
	}
	own := s.Slots.Pair.Role()
	switch {
	case role != s.Slots.Dialer.Role():
		return nil, protocol.Errorf(protocol.InsufficientPrivilege, "a mirror must log in as the relay's own role, %q", s.Slots.Dialer.Role())
	case r.Name.Validate() != nil || s.Slots.Dialer.Owns(r.Name):
		return nil, protocol.Errorf(protocol.InvalidName, "a mirror cannot have the name %q", r.Name).WithHint("Give it a name of its own.")
	case r.Replace && (r.Lineage != own.Lineage || r.Generation <= own.Generation):
		return protocol.AppendComplete(nil, "MIRROR"), nil // It means another relay.
	case r.Replace:
		return nil, s.Slots.Pair.Replace()
	case r.Lineage != 0 && (r.Lineage != own.Lineage || r.Generation > own.Generation):
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the mirror's data is from another relay, or a later one, and is kept").
			WithHint("If that relay is lost, run walrelay mirror promote --force. Otherwise start the mirror on an empty data directory.")
	}
	// A mirror without a lineage has copied nothing, whatever its directory was used for before.
	if r.Lineage == 0 {
		r.Stamp = feedback.Stamp{}
	}
	if err := s.Slots.Pair.Hear(r.Name, r.Stamp); err != nil {
		return nil, err
	}
	switch {
	case r.Sync != nil:
		return s.sync(ctx, r.Name, *r.Sync)
	case r.Feed != nil:
		return s.stream(ctx, consumer, r.Name, *r.Feed)
	}
	return nil, protocol.Errorf(protocol.FeatureNotSupported, "unknown command of a mirror; is it another release?")
}

func (s Source) sync(ctx context.Context, name protocol.SlotName, r syncRequest) (reply []byte, err error) {
	registry, catalog := s.Slots, s.Slots.Spool.Catalog()
	role, err := registry.Pair.Enroll()
	if err != nil {
		return nil, err
	}
	registry.ReportMirror(name, r.Has)
	if err := registry.Pair.MayBeCopied(); err != nil {
		return nil, err
	}
	if now, changed := catalog.Version(); now == r.Has && !notify.Pause(ctx, pair.PollTimeout, changed) {
		return nil, context.Cause(ctx)
	}
	st := state{
		Name: registry.Dialer.Name(), Lineage: role.Lineage, Generation: role.Generation,
		Waits: name == registry.Pair.Mirror, Feeds: map[feedback.FeedID]span{},
	}
	if view := registry.Spool.WAL().View(); registry.Config.Upstream.Physical {
		if st.WAL = (span{Start: view.Start(), End: view.End()}); r.NeedsSlot {
			if st.WAL.Start, err = registry.PlaceMirror(name); err != nil {
				return nil, err
			}
		}
	}
	for _, feed := range registry.Feeds.List() {
		start, end := feed.Range()
		st.Feeds[feed.ID] = span{Start: start, End: end}
	}
	changes, version, err := catalog.ChangesSince(r.Has)
	if err != nil {
		return nil, err
	}
	st.Version = version
	text, err := json.Marshal(st)
	reply = protocol.AppendRow(nil, protocol.Field{Name: "mirror", Type: protocol.Text, Value: text})
	for _, change := range changes {
		reply = protocol.Append(reply, &pgproto3.DataRow{Values: [][]byte{change}})
	}
	return protocol.AppendComplete(reply, "MIRROR"), err
}

func (s Source) stream(ctx context.Context, consumer sender.Consumer, name protocol.SlotName, r feedRequest) ([]byte, error) {
	feed := s.Slots.Feeds.Get(r.ID)
	if feed == nil {
		return nil, errFeedChanged
	}
	route := &feedRoute{pair: s.Slots.Pair, mirror: name, feed: feed, timeline: r.Timeline}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(feed.History(), func() { cancel(errFeedChanged) })()
	if _, err := route.Source(r.From); err != nil {
		return nil, err
	}
	consumer.Progress = route
	return s.Sender.StreamCopy(ctx, consumer, route, r.From)
}

var errFeedChanged error = protocol.Errorf(protocol.CannotConnectNow, "the feed has ended, or is on another timeline")

// feedRoute is the router and the progress of a stream that copies one feed.
type feedRoute struct {
	pair     *pair.Pair
	mirror   protocol.SlotName
	feed     *feeds.Feed
	timeline protocol.TimelineID
}

func (r *feedRoute) Source(protocol.LSN) (*queue.Source, error) {
	record, log := r.feed.Record(), r.feed.Log()
	if log == nil || record.History.Tip() != r.timeline || record.Cut.At != 0 || record.Phase == spool.FeedCreating {
		return nil, errFeedChanged
	}
	return queue.NewSource(record, log, feedback.Leg{Until: protocol.MaxLSN}, record.Key, nil), nil
}

func (r *feedRoute) Report(status protocol.StandbyStatus) error {
	r.pair.ReportFeed(r.mirror, r.feed.ID, r.timeline, status.Flush)
	return nil
}

func (*feedRoute) Rerouted() <-chan struct{}            { return nil }
func (*feedRoute) Sent(protocol.LSN)                    {}
func (*feedRoute) ReportHorizon(protocol.Horizon) error { return nil }
