package mirror

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// A mirror needs several answers to catch up and to get its permit. So the first eagerPolls of a connection wait only
// eagerPause for a change.
const eagerPolls, eagerPause = 20, 100 * time.Millisecond

// Slots is what a Source needs of the relay's slots.
type Slots interface {
	// PlaceMirror puts a new mirror's slot at the start of the WAL, and returns that position.
	PlaceMirror(name protocol.SlotName) (protocol.LSN, error)
	// Retains reports whether a slot of that name retains WAL.
	Retains(name protocol.SlotName) bool
}

// Source is the first relay's end of the copying. Its fields do not change once it is in use.
type Source struct {
	Pair  *pair.Pair
	Spool *spool.Spool
	Slots Slots
	Feeds *feeds.Set
	// Dialer leads to the upstream. It tells the relay's own name and role.
	Dialer *upstream.Dialer
	// Physical is the setting upstream.physical.
	Physical bool
	Sender   *sender.Sender
	// Release is the program's version.
	Release string
}

// Conversation answers the mirror's commands of one connection. It is not safe for concurrent use.
type Conversation struct {
	source *Source
	// mirror is the name in the hello. It is empty until the handshake has succeeded.
	mirror protocol.SlotName
	// answered is when the last answer was ready. The mirror has heard from this relay since, if it asks again.
	answered time.Time
	// polls counts the mirror's polls.
	polls int
}

// NewConversation returns the state of a connection that has not sent a hello.
func (s *Source) NewConversation() *Conversation { return &Conversation{source: s} }

// Takes reports whether a query is a mirror's command.
func (c *Conversation) Takes(text string) bool { return isCommand(text) }

// Run runs a command that Takes has accepted, and returns the messages that complete it. role is the client's role.
// Only the relay's own role may be a mirror, since a mirror reads every feed.
func (c *Conversation) Run(ctx context.Context, consumer sender.Consumer, role, text string) ([]byte, error) {
	s := c.source
	if own := s.Dialer.Role(); role != own {
		return nil, protocol.Errorf(protocol.InsufficientPrivilege,
			"a mirror must log in as the relay's own role, %q", own)
	}
	defer func() { c.answered = time.Now() }()
	if c.mirror == "" {
		return c.greet(text)
	}
	r, err := decodeCommand[request](text)
	switch {
	case err != nil:
		return nil, err
	case r.Sync != nil:
		return c.sync(ctx, *r.Sync)
	case r.Feed != nil && r.Generation != s.Pair.Role().Generation:
		return nil, errFeedChanged
	case r.Feed != nil:
		return s.stream(ctx, consumer, c.mirror, *r.Feed)
	}
	return nil, protocol.Errorf(protocol.FeatureNotSupported, "unknown command of a mirror")
}

// greet answers the first command of a connection, which must be a hello.
func (c *Conversation) greet(text string) ([]byte, error) {
	s := c.source
	own := introduce(s.Dialer.Name(), s.Pair.Role(), s.Release)
	peer, err := decodeCommand[introduction](text)
	switch {
	case err != nil:
		return nil, err
	case peer.Name == "":
		return nil, protocol.Errorf(protocol.ProtocolViolation, "a mirror's connection must begin with a hello")
	case peer.Name.Validate() != nil || s.Dialer.Owns(peer.Name):
		return nil, protocol.Errorf(protocol.InvalidName, "a mirror cannot have the name %q", peer.Name).
			WithHint("Give it a name of its own. " +
				"Or give both relays the same settings, with another name in mirror.wait_for.")
	case peer.Replace:
		// A notice counts whatever its version, or a replaced relay would go on serving beside its successor.
		if err := s.Pair.TakeNotice(peer.Lineage, peer.Generation); err != nil {
			return nil, err
		}
		return protocol.AppendComplete(nil, commandTag), nil
	case peer.Protocol != own.Protocol:
		refusal := otherVersion(peer, own)
		s.Pair.NoteOtherVersion(peer.Name, refusal)
		// The refusal goes out as the reply. As an error it would be logged again at each of the mirror's calls.
		return refusal.Append(nil), nil
	}
	h, err := decodeCommand[hello](text)
	if err != nil {
		return nil, err
	}
	err = s.Pair.Greet(pair.Hello{Name: h.Name, Lineage: h.Lineage, Generation: h.Generation, Stamp: h.Stamp})
	if err != nil {
		return nil, err
	}
	c.mirror = h.Name
	return protocol.AppendComplete(appendAnswer(nil, own), commandTag), nil
}

// sync answers a poll. If the mirror has the whole catalog, the answer waits up to pair.PollTimeout for a change.
func (c *Conversation) sync(ctx context.Context, r syncRequest) ([]byte, error) {
	s, mirror := c.source, c.mirror
	err := s.Pair.Enroll(pair.Poll{
		Mirror: mirror, Has: r.Has, WALFrom: r.WALFrom, Complete: r.Complete, PromoteAfter: r.PromoteAfter,
		Answered: c.answered,
	})
	if err != nil {
		return nil, err
	}
	catalog := s.Spool.Catalog()
	now, changed := catalog.Version()
	c.polls++
	pause := pair.PollTimeout
	if c.polls <= eagerPolls {
		pause = eagerPause
	}
	if now == r.Has && !r.Resumes {
		notify.Pause(ctx, pause, changed)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
	}
	st, err := s.state(mirror, r.NeedsSlot || r.Resumes && !s.Slots.Retains(mirror))
	if err != nil {
		return nil, err
	}
	entries, version, err := catalog.ChangesSince(r.Has)
	if err != nil {
		return nil, err
	}
	st.Version = version
	reply := appendAnswer(nil, st)
	for _, entry := range entries {
		reply = protocol.Append(reply, &pgproto3.DataRow{Values: [][]byte{entry}})
	}
	return protocol.AppendComplete(reply, commandTag), nil
}

// state describes the relay's logs to a mirror, without what only the archive has.
// It first places the mirror's slot, if the mirror needs one.
func (s *Source) state(mirror protocol.SlotName, needsSlot bool) (st state, err error) {
	role := s.Pair.Role()
	st = state{
		Name: s.Dialer.Name(), Lineage: role.Lineage, Generation: role.Generation,
		Feeds: map[feedback.FeedID]span{},
	}
	// The permit is read first, so that the rest has all that was acknowledged or confirmed before it.
	st.Waits, st.Permit = s.Pair.Terms(mirror)
	for _, d := range s.Spool.Damage() {
		if d.Feed != 0 {
			st.Damaged = append(st.Damaged, d.Feed)
		}
	}
	if s.Physical {
		view := s.Spool.WAL().View()
		st.WAL, st.Remnants = span{Start: view.Cached(), End: view.End()}, view.CachedRemnants()
	}
	if s.Physical && needsSlot {
		st.WAL.Start, err = s.Slots.PlaceMirror(mirror)
		if err != nil {
			return state{}, err
		}
	}
	for _, feed := range s.Feeds.List() {
		st.Feeds[feed.ID] = span{}
		if log := feed.Log(); log != nil {
			view := log.View()
			st.Feeds[feed.ID] = span{Start: view.Cached, End: view.End}
		}
	}
	return st, nil
}
