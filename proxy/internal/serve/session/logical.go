package session

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

var errNoDatabase error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
	"logical decoding requires a database connection")

// createLogicalSlot has the upstream create the slot, so that its snapshot is real. The
// upstream session stays, for that snapshot or for a temporary slot.
func (s *session) createLogicalSlot(ctx context.Context, command protocol.CreateSlot, text string) error {
	if s.target.Mode == upstream.Physical {
		return errNoDatabase
	}
	if err := s.Commands.CheckNewName(command.Name); err != nil {
		return err
	}
	if err := s.watchCopy(command.Name); err != nil {
		return err
	}
	s.dialer.MakeRoomForSlot(ctx, command.Name)
	if err := s.tunnel.Forward(ctx, text); err != nil {
		return err
	}
	s.hasUpstreamSlot = s.hasUpstreamSlot || command.Temporary
	if !command.Temporary {
		if err := s.Commands.NoteCreated(command.Name, s.target.Database); err != nil {
			return err
		}
		if command.TwoPhase() && s.majorVersion() < 18 {
			s.Mover.NoteCreatedTwoPhase(ctx, command.Name, s.target.Database)
		}
	}
	return s.Present.AwaitSafe(ctx, s.target.Database)
}

func (s *session) startLogical(ctx context.Context, command protocol.StartLogical, text string) ([]byte, error) {
	if s.target.Mode == upstream.Physical {
		return nil, errNoDatabase
	}
	if err := s.copy.noteStart(command, s.majorVersion()); err != nil {
		return nil, err
	}
	noFailover := s.Attacher.NoFailover()
	options, invalid := s.readOptions(ctx, command)
	lease, own, err := s.attachLogical(ctx, command, options, invalid)
	if errors.Is(err, slots.ErrNotHere) {
		return nil, s.forwardLogical(ctx, command, options.Selection, own, err, text)
	}
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	if err := checkHoldRules(lease, options.Plugin); err != nil {
		return nil, err
	}
	shared, err := s.releaseUpstream(ctx)
	if err != nil {
		return nil, err
	}

	pos, onProbation, err := lease.Begin(ctx, command.Start)
	if err != nil {
		return nil, err
	}
	s.warnOfMissingPublications(command.Slot)
	s.Baselines.Take(ctx, command.Slot)
	if onProbation { // The gate's waking has the stream ask for a report.
		defer time.AfterFunc(feedback.ProbationTime, lease.Gate().Wake).Stop()
	}
	log := s.log.With(zap.String("slot", string(command.Slot)))
	log.Info("a consumer starts streaming", zap.Stringer("lsn", pos))
	defer log.Info("a consumer stops streaming")
	ctx, stop := s.untilReloaded(ctx, own)
	defer stop()
	ctx, stop = s.Attacher.WhileKeyHolds(ctx, command.Slot, noFailover)
	defer stop()
	return s.stream(ctx, shared, func(ctx context.Context) ([]byte, error) {
		s.copying = true
		consumer := s.consumer(lease, log)
		consumer.Omit = options.omit
		// A relay needs each transaction as it was, and a subscriber asks for no logical messages.
		if options.Streaming == protocol.StreamingParallel && !options.Messages && !s.client.IsRelay {
			consumer.CopyFree = lease.CopyFree
		}
		return s.Sender.StreamLogical(ctx, consumer, lease, lease.Gate(), pos, options.Streaming)
	})
}

// forwardLogical tunnels a stream whose slot stays on the upstream, for the reason that why gives. own is zero unless
// the client's session has been described, which it is only if its options gave a selection.
func (s *session) forwardLogical(
	ctx context.Context, command protocol.StartLogical, selection protocol.Selection, own auth.Session, why error,
	text string,
) error {
	f := move.Forwarding{Slot: command.Slot, Database: s.target.Database}
	options, err := protocol.ParseOutputOptions(command.Options, s.majorVersion())
	if err == nil && !command.Slot.TableSync() {
		end := s.Copies.NoteTunnelled(&s.client, catalog.FeedKey{Database: s.target.Database, Selection: options.Selection})
		defer end()
	}
	if key := s.feedKey(own, selection); own.Settings != nil && whyNoFeed(own, key) == nil {
		f.Stay.Key = &key
	}
	return s.forwardStream(ctx, f, why, text)
}

// place answers the upstream.Placement of a relay downstream.
func (s *session) place(ctx context.Context, text string) ([]byte, error) {
	placement, err := upstream.ParsePlacement(text)
	if err != nil {
		return nil, err
	}
	if _, here := s.Slots.Find(placement.Stream.Slot); !here {
		return s.placeUpstream(ctx, text)
	}
	options, err := s.readOptions(ctx, placement.Stream)
	if err != nil {
		return nil, err
	}
	own, err := s.describeFor(ctx, options.Plugin)
	if err != nil {
		return nil, err
	}
	key := s.askedKey(own, options)
	if err := whyNoFeed(own, key); err != nil {
		return nil, err
	}
	pos, err := s.Attacher.Place(ctx, &s.client, placement.Stream.Slot, key, placement.Wanted)
	if errors.Is(err, slots.ErrNotHere) {
		return s.placeUpstream(ctx, text)
	}
	if err != nil {
		return nil, err
	}
	return result("SELECT 1", textField("lsn", pos.String())), nil
}

// placeUpstream passes a Placement on to the next relay. There is no row for a slot that no relay has.
func (s *session) placeUpstream(ctx context.Context, text string) ([]byte, error) {
	conn, err := s.tunnel.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if conn.Relay() {
		return nil, s.tunnel.Forward(ctx, text)
	}
	return protocol.AppendComplete(protocol.AppendColumns(nil, nullField("lsn")), "SELECT 0"), nil
}

// attachLogical gives the stream its slot, or returns a slots.StaysError for a stream that must be tunnelled.
// invalid is the error of reading its options. own describes the client's session as it was when the feed was chosen.
func (s *session) attachLogical(
	ctx context.Context, command protocol.StartLogical, options asked, invalid error,
) (_ *slots.Lease, own auth.Session, err error) {
	info, here := s.Slots.Find(command.Slot)
	switch stays := s.Attacher.CheckTakeOver(command.Slot); {
	case !here && stays != nil:
		return nil, own, stays
	case errors.Is(invalid, slots.ErrNotHere):
		return nil, own, invalid
	case !here && invalid != nil:
		return nil, own, slots.Stays(feedback.StayOptions, invalid)
	case invalid != nil && info.Logical != nil:
		return nil, own, invalid
	}
	if own, err = s.describeFor(ctx, options.Plugin); err != nil {
		return nil, own, err
	}
	key := s.askedKey(own, options)
	if err := whyNoFeed(own, key); err != nil {
		if !here {
			return nil, own, slots.Stays(feedback.StaySession, err)
		}
		return nil, own, err
	}
	lease, err := s.Attacher.Logical(ctx, &s.client, command.Slot, key, command.Start)
	return lease, own, err
}

// askedKey returns the key that a stream with those options asks for.
func (s *session) askedKey(own auth.Session, options asked) catalog.FeedKey {
	key := s.feedKey(own, options.Selection)
	if options.TwoPhase {
		key.TwoPhaseAt = feedback.TwoPhaseAsked
	}
	return key
}

// whyNoFeed returns an error if a session must not be served from a feed with that key.
func whyNoFeed(own auth.Session, key catalog.FeedKey) error {
	texts := slices.Concat([]string{key.Database}, key.Publications, slices.Collect(maps.Values(key.Settings)))
	texts = slices.AppendSeq(texts, maps.Values(key.PluginOptions))
	switch {
	case own.Unknown != nil:
		return own.Unknown
	case !own.MayUse(key.Plugin):
		return protocol.Errorf(protocol.InsufficientPrivilege, "library %q may not be used as an output plugin", key.Plugin).
			WithHint(`Add it to this role's "output_plugin_libraries" on the upstream.`)
	case !utf8.ValidString(strings.Join(texts, " ")): // The catalog could not store the key.
		return protocol.Errorf(protocol.FeatureNotSupported,
			"a slot in the relay needs names and settings that are valid UTF-8")
	}
	return nil
}
