package session

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/tunnel"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// execute runs a command. It returns what is still to be sent before its error, if any.
func (s *session) execute(ctx context.Context, command protocol.Command, text string) (reply []byte, err error) {
	switch command := command.(type) {
	case protocol.IdentifySystem:
		return s.identifySystem(), nil
	case protocol.Show:
		return s.show(ctx, command.Name, text)
	case protocol.TimelineHistory:
		return s.timelineHistory(command.Timeline)
	case protocol.CreateSlot:
		return s.createSlot(ctx, command)
	case protocol.ReadSlot:
		return s.readSlot(ctx, command.Name, text)
	case protocol.AlterSlot:
		if _, found := s.Slots.Find(command.Name); !found {
			return nil, slots.Missing(command.Name)
		}
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "cannot use ALTER_REPLICATION_SLOT with a physical replication slot")
	case protocol.DropSlot:
		return s.dropSlot(ctx, command, text)
	case protocol.StartPhysical:
		return s.startPhysical(ctx, command, text)
	case protocol.StartLogical:
		return nil, errNoDatabase
	case protocol.BaseBackup:
		defer s.tunnel.Close()
		return nil, s.tunnel.Forward(ctx, text)
	case protocol.UploadManifest:
		// The manifest stays in the upstream session, for the BASE_BACKUP that follows.
		return nil, s.tunnel.Forward(ctx, text)
	default:
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "cannot execute SQL commands in WAL sender for physical replication")
	}
}

var errNoDatabase error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "logical decoding requires a database connection")

// forward has the upstream run a command. It keeps an upstream session only if there was one before.
func (s *session) forward(ctx context.Context, text string) error {
	if !s.tunnel.Open() {
		defer s.tunnel.Close()
	}
	return s.tunnel.Forward(ctx, text)
}

// verifyUpstream keeps a client from taking another cluster's answers, or its base backup, for this one's.
func (s *session) verifyUpstream(conn *upstream.Conn) error {
	if status := s.Receiver.Status(); status.State == receiver.Halted {
		return fmt.Errorf("the relay forwards nothing while it is halted: %w", status.Problem)
	}
	view := s.WAL.View()
	return conn.Verify(view.SystemID(), view.History(), view.Start())
}

func unreachable(err error) bool {
	_, is := errors.AsType[tunnel.UnreachableError](err)
	return is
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

func (s *session) identifySystem() []byte {
	view, oid := s.WAL.View(), protocol.Int4
	if s.majorVersion() >= 16 {
		oid = protocol.Int8
	}
	return result("IDENTIFY_SYSTEM",
		textField("systemid", strconv.FormatUint(uint64(view.SystemID()), 10)), timelineField("timeline", oid, view.Timeline()),
		textField("xlogpos", view.End().String()), nullField("dbname"))
}

func (s *session) show(ctx context.Context, name, text string) ([]byte, error) {
	name = strings.ToLower(name)
	if name == "wal_sender_timeout" {
		return result("SHOW", textField(name, units.FormatMilliseconds(s.timeout()))), nil
	}
	if value, stored := s.Receiver.Setting(name); stored {
		return result("SHOW", textField(name, value)), nil
	}
	for parameter, value := range s.parameters {
		if strings.EqualFold(parameter, name) {
			return result("SHOW", textField(parameter, value)), nil
		}
	}
	return nil, s.forward(ctx, text)
}

func (s *session) timelineHistory(timeline protocol.TimelineID) ([]byte, error) {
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
