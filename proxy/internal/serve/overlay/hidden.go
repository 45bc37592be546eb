package overlay

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

// errBatchFailed says that the server has reported an error, which the client has, and skips all until the next Sync.
var errBatchFailed = errors.New("the server skips the rest of the batch")

// hidden is a statement of the relay's that runs in the client's session, ahead of the message that Request has. It
// goes by the extended protocol and ends with a Flush, so it is within the client's transaction or pipeline, and leaves
// the unnamed statement and portal alone.
//
// It begins and ends with Close messages. The server's answers from the first CloseComplete to the last are its own.
type hidden struct {
	rows [][]string
	// closes counts the CloseComplete messages that are still to come.
	closes int
	err    error
	done   chan struct{}
}

// Query runs SQL in the session of an ordinary client, which sees nothing of it but an error. Only Session.Attach may
// call it.
func (o *Overlay) Query(ctx context.Context, sql string) ([][]string, error) {
	return o.runHidden(ctx, &pgproto3.Parse{Query: sql}, &pgproto3.Bind{})
}

// runHidden runs a hidden statement, and returns its rows. That waits for all that the client has sent before.
func (o *Overlay) runHidden(ctx context.Context, parse *pgproto3.Parse, bind *pgproto3.Bind) ([][]string, error) {
	name := string(o.relay.Dialer.Name()) + " hidden"
	parse.Name, bind.PreparedStatement, bind.DestinationPortal = name, name, name
	closeStatement := &pgproto3.Close{ObjectType: 'S', Name: name}
	messages, err := parse.Encode(protocol.Append(nil, closeStatement))
	if err == nil {
		messages, err = bind.Encode(messages)
	}
	if err != nil {
		return nil, protocol.Errorf(protocol.ProgramLimitExceeded, "the call's arguments are too long")
	}
	h := &hidden{closes: 3, done: make(chan struct{})}
	if !o.statements.sendHidden(h) {
		return nil, errBatchFailed
	}
	o.ranHidden = true
	err = o.ahead(protocol.Append(messages, &pgproto3.Execute{Portal: name},
		&pgproto3.Close{ObjectType: 'P', Name: name}, closeStatement, &pgproto3.Flush{}))
	if err != nil {
		return nil, errBatchFailed // The tunnel is about to end.
	}
	// The answers must be read to their end, so a cancel request does not end the wait. The server gets that itself.
	select {
	case <-h.done:
		if h.err == nil && ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		return h.rows, h.err
	case <-o.requestEnded:
		return nil, errBatchFailed
	}
}

// sendHidden records a hidden statement, and reports whether the server is going to look at it.
func (s *statements) sendHidden(h *hidden) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failed && !slices.ContainsFunc(s.unanswered, sent.endsBatch) {
		return false
	}
	s.unanswered = append(s.unanswered, sent{kind: protocol.MsgClose, hidden: h})
	return true
}

// fail records an ErrorResponse. It ends a hidden statement of the same batch.
func (s *statements) fail() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed = true
	h, last := s.running, len(s.unanswered)-1
	if last >= 0 && s.unanswered[last].hidden != nil && !slices.ContainsFunc(s.unanswered, sent.endsBatch) {
		h, s.unanswered = s.unanswered[last].hidden, s.unanswered[:last]
	}
	if h != nil {
		s.running, h.err = nil, errBatchFailed
		close(h.done)
	}
}

// takeHidden reports whether a response answers a hidden statement, and takes it in if so. An error is left for the
// client.
func (s *statements) takeHidden(m protocol.Message) bool {
	const notification protocol.MessageType = 'A'
	h := s.running
	if h == nil {
		return false
	}
	switch m.Type {
	case protocol.MsgErrorResponse, protocol.MsgParameterStatus, notification:
		return false
	case protocol.MsgDataRow:
		var decoded pgproto3.DataRow
		h.err = errors.Join(h.err, decoded.Decode(m.Body))
		row := make([]string, len(decoded.Values))
		for i, value := range decoded.Values {
			row[i] = string(value)
		}
		h.rows = append(h.rows, row)
	case msgCloseComplete:
		h.closes--
		if h.closes == 0 {
			s.running = nil
			close(h.done)
		}
	default:
	}
	return true
}
