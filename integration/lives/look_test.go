package lives

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// lookLength is how long a look reads. Nothing depends on how far it gets.
const lookLength = 60 * time.Millisecond

// look streams each slot for a moment and confirms nothing. On a direct slot that leaves no trace.
func (l *life) look(set publicationSet, options string) {
	for _, s := range l.subscribers() {
		l.w.Eventually(func() error { return l.lookAt(s, set, options) })
	}
}

// lookAt streams one subscriber's slot for lookLength. It returns an error only if another attempt may
// succeed: a stream that is refused for good still counts as a look.
func (l *life) lookAt(s *subscriber, set publicationSet, options string) error {
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	// The encoding is a subscriber's, so the look differs from one only as the step says.
	conn, err := pgconn.Connect(ctx,
		fmt.Sprintf("%s replication=database client_encoding=UTF8 options='%s'", clientConninfo(s.source), options))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	conn.Frontend().Send(&pgproto3.Query{
		String: fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s')", s.name, set),
	})
	if err := conn.Frontend().Flush(); err != nil {
		return err
	}
	for streaming := false; !streaming; {
		message, err := conn.ReceiveMessage(ctx)
		if err != nil {
			return err
		}
		switch m := message.(type) {
		case *pgproto3.CopyBothResponse:
			streaming = true
		case *pgproto3.ErrorResponse:
			if protocol.SQLState(m.Code).Transient() {
				return errors.New(m.Message)
			}
			l.t.Logf("step %d: the look at %s was refused: %s", l.step, s.name, m.Message)
			return nil
		}
	}
	reading, stop := context.WithTimeout(ctx, lookLength)
	defer stop()
	for open := true; open; {
		_, err := conn.ReceiveMessage(reading)
		open = err == nil
	}
	return nil
}
