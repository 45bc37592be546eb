package upstream

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

var (
	// ErrStreamEnd says that the upstream has ended a stream in good order, as it does
	// at the end of a timeline. Call Finish.
	ErrStreamEnd = errors.New("end of the stream")
	// errShutdown says that the upstream has sent all its WAL and is shutting down.
	errShutdown error = protocol.Errorf(protocol.AdminShutdown, "the upstream has shut down")
)

// Stream is a connection while it streams WAL or logical changes.
type Stream struct {
	conn *Conn
	// sending and receiving say which directions are still open.
	sending, receiving bool
	// complete says that the command which began the stream is over too.
	complete bool
	// restarts counts the calls of AcknowledgeUnseen whose new streams have not begun.
	restarts atomic.Int32
	// statusOwed says that a request for the primary's status is unanswered.
	statusOwed atomic.Bool
	// OnNotice, if set, is given each notice.
	OnNotice func(*protocol.Error)
}

// Start begins to stream the WAL of a history from pos on. The slot may be empty.
func (c *Conn) Start(slot protocol.SlotName, pos protocol.LSN, timeline protocol.TimelineID) (*Stream, error) {
	command := fmt.Sprintf("%s TIMELINE %d", pos, timeline)
	if slot != "" {
		command = "SLOT " + slot.Quoted() + " " + command
	}
	return c.start(command)
}

// StartLogical begins to stream the transactions from pos on. Do not reuse the connection.
func (c *Conn) StartLogical(slot protocol.SlotName, pos protocol.LSN, options protocol.OutputOptions) (*Stream, error) {
	return c.start(fmt.Sprintf("SLOT %s LOGICAL %s %s", slot.Quoted(), pos, options.List()))
}

func (c *Conn) start(arguments string) (*Stream, error) {
	return c.StartCommand("START_REPLICATION " + arguments)
}

// StartCommand runs any command that begins a stream.
func (c *Conn) StartCommand(command string) (*Stream, error) {
	c.forwarded = false
	if err := c.Send(&pgproto3.Query{String: command}); err != nil {
		return nil, lost(err)
	}
	// The upstream begins no stream if the start is just where the timeline ends.
	_, streaming, err := c.readResult()
	if err != nil {
		return nil, err
	}
	return &Stream{conn: c, sending: streaming, receiving: streaming, complete: !streaming}, nil
}

// StartAtEnd begins a stream only to send feedback on it. It starts at the server's end of WAL, to receive little.
func (c *Conn) StartAtEnd(slot protocol.SlotName) (*Stream, error) {
	identity, err := c.Identify()
	if err != nil {
		return nil, err
	}
	return c.Start(slot, identity.Flushed, identity.Timeline)
}

// Event is WAL, a keepalive or the primary's status.
type Event struct {
	IsKeepalive bool
	Keepalive   protocol.Keepalive
	// WAL's data is valid until the next read.
	WAL protocol.XLogData
	// PrimaryStatus is set only in answer to RequestPrimaryStatus.
	PrimaryStatus *protocol.PrimaryStatus
}

// Next returns the next message of the stream. After an error from the upstream the
// stream is over.
func (s *Stream) Next() (event Event, err error) {
	for s.receiving {
		m, err := s.conn.Next()
		if err != nil {
			return Event{}, lost(err)
		}
		restarting := s.restarts.Load() > 0
		switch m.Type {
		case protocol.MsgCopyBothResponse:
			s.restarts.Add(-1)
		case protocol.MsgCopyData:
			continued, missing := s.conn.Piece()
			if continued {
				return Event{WAL: protocol.XLogData{Data: m.Body, Missing: missing, Continued: true}}, nil
			}
			if protocol.StreamKind(m.Body) == protocol.KindPrimaryStatus && s.statusOwed.Swap(false) {
				status, err := protocol.ParsePrimaryStatus(m.Body)
				return Event{PrimaryStatus: &status}, err
			}
			event.IsKeepalive = protocol.StreamKind(m.Body) == protocol.KindKeepalive
			if event.IsKeepalive {
				event.Keepalive, err = protocol.ParseKeepalive(m.Body)
			} else {
				event.WAL, err = protocol.ParseXLogData(m.Body)
				event.WAL.Missing = missing
			}
			return event, err
		case protocol.MsgCopyDone:
			s.receiving = restarting
		case protocol.MsgCommandComplete:
			if !restarting {
				return Event{}, errShutdown
			}
		case protocol.MsgErrorResponse:
			s.conn.Unread()
			s.sending, s.receiving, s.complete = false, false, true
			_, _, err := s.conn.readResult()
			return Event{}, err
		case protocol.MsgNoticeResponse:
			if s.OnNotice != nil {
				s.OnNotice(protocol.ParseError(m.Body))
			}
		default: // A ParameterStatus is of no interest here.
		}
	}
	return Event{}, ErrStreamEnd
}

// AcknowledgeUnseen moves the slot of a physical stream from a primary, and casts no vote for any commit. The stream
// starts again at pos, so Next can repeat WAL. It may be called while another goroutine calls Next.
//
// PostgreSQL counts a walsender among the synchronous standbys only once it has caught up, and only while it has a
// flush position. It reads what has arrived before it first sends. So a flush that comes in one write with
// START_REPLICATION moves the slot uncounted, and the report after it takes the flush position away again.
func (s *Stream) AcknowledgeUnseen(
	slot protocol.SlotName, pos protocol.LSN, timeline protocol.TimelineID, flushed protocol.LSN,
) error {
	s.restarts.Add(1)
	return s.conn.Write(appendUnseenStart(protocol.Append(nil, &pgproto3.CopyDone{}), slot, pos, timeline, flushed))
}

// appendUnseenStart appends a START_REPLICATION, and the two reports that move its slot to flushed uncounted.
func appendUnseenStart(
	dst []byte, slot protocol.SlotName, pos protocol.LSN, timeline protocol.TimelineID, flushed protocol.LSN,
) []byte {
	command := fmt.Sprintf("START_REPLICATION SLOT %s %s TIMELINE %d", slot.Quoted(), pos, timeline)
	dst = protocol.StandbyStatus{Flush: flushed}.Append(protocol.Append(dst, &pgproto3.Query{String: command}), time.Now())
	return protocol.StandbyStatus{Write: flushed}.Append(dst, time.Now())
}

// RoundTrip returns once the upstream has processed everything sent so far. It
// discards WAL, and claims no position.
func (s *Stream) RoundTrip() error {
	if err := s.conn.Write(protocol.StandbyStatus{ReplyRequested: true}.Append(nil, time.Now())); err != nil {
		return lost(err)
	}
	for {
		// A physical walsender's own keepalives all ask for a reply; its answers do not.
		if event, err := s.Next(); err != nil || event.IsKeepalive && !event.Keepalive.ReplyRequested {
			return err
		}
	}
}

// RequestPrimaryStatus asks for the primary's status, which Next returns. The answer to an earlier request must have
// come. It may be called while another goroutine calls Next, which also notices a failed write.
func (s *Stream) RequestPrimaryStatus() {
	s.statusOwed.Store(true)
	_ = s.conn.Write(protocol.AppendPrimaryStatusRequest(nil, time.Now()))
}

// Stop asks the upstream to end the stream. Next returns what was already on its way.
func (s *Stream) Stop() error {
	if !s.sending {
		return nil
	}
	s.sending = false
	return lost(s.conn.Send(&pgproto3.CopyDone{}))
}

// Finish ends the stream, and leaves the connection ready for a command.
func (s *Stream) Finish() error {
	if err := s.Stop(); err != nil || s.complete {
		return err
	}
	s.receiving, s.complete = false, true
	_, _, err := s.conn.readResult()
	return err
}

// TimelineFor returns the timeline under which to ask a server for the WAL at pos.
// That is the one that finished the segment: a promotion copies the segment's
// beginning to the new timeline, and the old timeline's file may be gone.
func TimelineFor(history protocol.History, size protocol.SegmentSize, pos protocol.LSN) protocol.TimelineID {
	return history.At(size.Next(pos) - 1)
}
