package session

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// execute runs a command. It returns the messages that are still to be sent, which precede the error if there is one.
func (s *session) execute(ctx context.Context, command protocol.Command, text string) (reply []byte, err error) {
	switch command := command.(type) {
	case protocol.IdentifySystem:
		return s.identifySystem(ctx, text)
	case protocol.Show:
		return s.show(ctx, command.Name, text)
	case protocol.TimelineHistory:
		return s.timelineHistory(ctx, command.Timeline, text)
	case protocol.CreateSlot:
		return s.createSlot(ctx, command, text)
	case protocol.ReadSlot:
		return s.readSlot(ctx, command.Name, text)
	case protocol.AlterSlot:
		reply, err = s.alterSlot(ctx, command, text)
		return reply, slots.Worded(err, s.majorVersion(), slots.ByAlter)
	case protocol.DropSlot:
		return s.dropSlot(ctx, command, text)
	case protocol.StartPhysical:
		return s.startPhysical(ctx, command, text)
	case protocol.StartLogical:
		reply, err = s.startLogical(ctx, command, text)
		return reply, slots.Worded(err, s.majorVersion(), slots.ByStream)
	case protocol.BaseBackup:
		if s.target.Mode == upstream.Physical {
			defer s.tunnel.Close()
			s.hasState = false
		}
		return nil, s.tunnel.Forward(ctx, text)
	case protocol.UploadManifest:
		// The manifest stays in the upstream session, for the BASE_BACKUP that follows.
		s.hasState = true
		return nil, s.tunnel.Forward(ctx, text)
	default:
		reply, err = s.runSQL(ctx, text)
		if err == nil {
			s.copy.noteSQL(text)
		}
		return reply, err
	}
}

func result(tag string, fields ...protocol.Field) []byte {
	return protocol.AppendComplete(protocol.AppendRow(nil, fields...), tag)
}

func textField(name, value string) protocol.Field {
	return protocol.NewField(name, protocol.Text, value)
}

func nullField(name string) protocol.Field { return protocol.Field{Name: name, Type: protocol.Text} }

func timelineField(name string, oid protocol.TypeOID, timeline protocol.TimelineID) protocol.Field {
	return protocol.NewField(name, oid, strconv.FormatUint(uint64(timeline), 10))
}

func (s *session) identifySystem(ctx context.Context, text string) ([]byte, error) {
	identity, oid, database := s.Cluster.Identity(), protocol.Int4, nullField("dbname")
	if s.majorVersion() >= 16 {
		oid = protocol.Int8
	}
	if s.target.Mode == upstream.Logical {
		if s.tunnel.Open() || !s.Cluster.Physical() {
			if err := s.forward(ctx, text); !unreachable(err) {
				return nil, err
			}
		}
		database = textField(database.Name, s.target.Database)
		// Feeds can be ahead of the WAL, also by a timeline.
		if history := s.Guard.History(); history != nil {
			identity.Timeline = max(identity.Timeline, history.Tip())
		}
		for _, feed := range s.Feeds.List() {
			if _, end := feed.Range(); feed.Record().Phase != feedback.FeedSetAside {
				identity.Flushed = max(identity.Flushed, end)
			}
		}
	}
	return result("IDENTIFY_SYSTEM",
		textField("systemid", strconv.FormatUint(uint64(identity.SystemID), 10)),
		timelineField("timeline", oid, identity.Timeline),
		textField("xlogpos", identity.Flushed.Text(s.majorVersion())), database), nil
}

func (s *session) show(ctx context.Context, name, text string) ([]byte, error) {
	name = strings.ToLower(name)
	if name == "wal_sender_timeout" {
		return result("SHOW", textField(name, units.FormatMilliseconds(s.timeout()))), nil
	}
	// A relay downstream asks for this twice a second.
	if synchrony := s.Cluster.Synchrony(); name == upstream.StandbyNamesSetting && s.client.IsRelay && synchrony.Known {
		return result("SHOW", textField(name, synchrony.StandbyNames)), nil
	}
	if s.tunnel.Open() { // The client's SQL may have changed the setting.
		return nil, s.forward(ctx, text)
	}
	if value, stored := s.Cluster.Setting(name); stored {
		return result("SHOW", textField(name, value)), nil
	}
	known, found := s.knownSetting(name)
	if !found {
		return nil, s.forward(ctx, text)
	}
	// A reload on the upstream may have changed the setting, and the next stream would use the new value.
	if slices.Contains(feedback.ShapingSettings, name) {
		if err := s.forward(ctx, text); !unreachable(err) {
			return nil, err
		}
	}
	return result("SHOW", known), nil
}

// knownSetting returns a setting's column and value, if the relay has it without an upstream session.
func (s *session) knownSetting(name string) (_ protocol.Field, found bool) {
	for parameter, value := range s.parameters {
		if strings.EqualFold(parameter, name) {
			return textField(parameter, value), true
		}
	}
	value, found := s.withoutUpstream().Settings[name]
	return textField(name, value), found
}

func (s *session) timelineHistory(ctx context.Context, timeline protocol.TimelineID, text string) ([]byte, error) {
	if !s.Cluster.Physical() {
		return nil, s.forward(ctx, text)
	}
	content, found, err := s.WAL.HistoryFile(timeline)
	if err != nil {
		return nil, err
	}
	name := timeline.HistoryFileName()
	fields := []protocol.Field{textField("filename", name), textField("content", string(content))}
	if !found {
		return protocol.AppendColumns(nil, fields...),
			protocol.Errorf(protocol.UndefinedFile, `could not open file "pg_wal/%s": No such file or directory`, name)
	}
	return result("TIMELINE_HISTORY", fields...), nil
}
