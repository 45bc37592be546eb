package session

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

var errNoDatabase error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "logical decoding requires a database connection")

// shapingSettings are those that change how a value is written as text.
var shapingSettings = []string{
	"bytea_output", "client_encoding", "datestyle", "extra_float_digits", "intervalstyle",
	"lc_monetary", "quote_all_identifiers", "search_path", "timezone",
}

// createLogicalSlot has the upstream create the slot, so that its snapshot is real. The
// upstream session stays, for that snapshot or for a temporary slot.
func (s *session) createLogicalSlot(ctx context.Context, command protocol.CreateSlot, text string) error {
	if s.target.Mode == upstream.Physical {
		return errNoDatabase
	}
	if err := s.Slots.CheckNewName(command.Name); err != nil {
		return err
	}
	s.mayOwnUpstreamSlots = s.mayOwnUpstreamSlots || command.Temporary
	s.watchCopy(command.Name)
	if err := s.tunnel.Forward(ctx, text); err != nil {
		return err
	}
	if !command.Temporary {
		if err := s.Slots.NoteCreated(command.Name, s.target.Database); err != nil {
			return err
		}
	}
	return s.Slots.AwaitSafe(ctx, s.target.Database)
}

func (s *session) startLogical(ctx context.Context, command protocol.StartLogical, text string) ([]byte, error) {
	if s.target.Mode == upstream.Physical {
		return nil, errNoDatabase
	}
	if err := s.copy.noteStart(command, s.majorVersion()); err != nil {
		return nil, err
	}
	lease, err := s.attachLogical(ctx, command)
	if errors.Is(err, slots.ErrNotHere) {
		return nil, s.Slots.TunnelLogical(ctx, &s.client, command.Slot, s.target.Database, func() error { return s.forwardForSlot(ctx, command.Slot, text) })
	}
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	if !s.mayOwnUpstreamSlots && s.tunnel.Status() == 'I' {
		s.tunnel.Close()
	}

	pos, err := lease.Begin(ctx, command.Start)
	if err != nil {
		return nil, err
	}
	log := s.log.With(zap.String("slot", string(command.Slot)))
	log.Info("a consumer starts streaming", zap.Stringer("lsn", pos))
	defer log.Info("a consumer stops streaming")
	return s.endStream(s.sender.StreamLogical(ctx, s.consumer(lease, log), lease, lease.Gate(), pos))
}

// attachLogical returns slots.ErrNotHere for a stream that must be tunnelled.
func (s *session) attachLogical(ctx context.Context, command protocol.StartLogical) (*slots.Lease, error) {
	info, here := s.Slots.Find(command.Slot)
	options, err := protocol.ParseOutputOptions(command.Options, s.majorVersion())
	switch {
	case !here && (err != nil || options.TwoPhase || !s.Slots.MayTakeOver(command.Slot)):
		return nil, slots.ErrNotHere
	case err != nil && info.Logical != nil:
		return nil, err
	}
	key, err := s.feedKey(ctx, options.Selection)
	switch {
	case err != nil:
		return nil, err
	// The catalog could not store it.
	case !utf8.ValidString(key.Database + strings.Join(slices.Concat(key.Publications, slices.Collect(maps.Values(key.Settings))), " ")):
		if !here {
			return nil, slots.ErrNotHere
		}
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "a slot in the relay needs names and settings that are valid UTF-8")
	}
	lease, err := s.Slots.AttachLogical(ctx, &s.client, command.Slot, key, command.Start)
	if err == nil && options.TwoPhase {
		const warning = "two_phase has no effect on a slot in the relay: prepared transactions are sent when they commit"
		s.log.Warn(warning, zap.String("slot", string(command.Slot)))
		// If this fails, so will the stream.
		_ = s.conn.Send(&pgproto3.NoticeResponse{Severity: "WARNING", SeverityUnlocalized: "WARNING", Code: "01000", Message: warning})
	}
	return lease, err
}

// feedKey goes by what the client has set, and not by the resulting values, so that it
// needs no upstream unless the client has run SQL there.
func (s *session) feedKey(ctx context.Context, selection protocol.Selection) (spool.FeedKey, error) {
	if s.tunnel.Open() {
		// It runs under the client's search_path.
		rows, err := s.tunnel.Query(ctx, "SELECT pg_catalog.lower(name), setting FROM pg_catalog.pg_settings WHERE source OPERATOR(pg_catalog.=) 'session'")
		if err != nil {
			return spool.FeedKey{}, err
		}
		for _, row := range rows {
			if slices.Contains(shapingSettings, row[0]) {
				s.remember(map[string]string{row[0]: row[1]})
			}
		}
	}
	key := spool.FeedKey{Database: s.target.Database, Selection: selection, Settings: map[string]string{}}
	for _, name := range shapingSettings {
		if value, set := s.settings[name]; set {
			key.Settings[name] = value
		}
	}
	if encoding, set := key.Settings["client_encoding"]; set {
		key.Settings["client_encoding"] = strings.ToUpper(strings.ReplaceAll(encoding, "-", ""))
	}
	return key, nil
}
