package sender

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// risingGuard lets everything through once it has been looked at a number of times.
type risingGuard struct {
	unheld
	looks int
}

func (g *risingGuard) State() *guard.State {
	g.looks--
	if g.looks >= 0 {
		return &guard.State{Position: queuetest.End(1)}
	}
	return unguarded
}

func (g *risingGuard) Changed() <-chan struct{} {
	if g.looks < 0 {
		return nil
	}
	changed := make(chan struct{})
	close(changed)
	return changed
}

// untilBlock is a socket that ends the stream at a Stream Stop.
type untilBlock struct {
	sink
	t    *testing.T
	stop context.CancelFunc
}

func (s *untilBlock) Write(data []byte) (int, error) {
	s.kept = bytes.NewBuffer(bytes.Clone(data))
	if bytes.ContainsRune([]byte(kinds(s.messages(s.t))), rune(protocol.OutStreamStop)) {
		s.stop()
	}
	return len(data), nil
}

func TestABlockIsSentWheneverTheGuardPassesIt(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, queuetest.Insert(1, "a"))
	feed.Commit(2, queuetest.Insert(1, "b"))
	log := feed.Source().Log
	stage, row := log.NewStage(3), []byte("I\x00\x00\x00\x03\x00\x00\x00\x01N\x00\x00")
	var writer feedlog.StageWriter
	queuetest.Must(t, writer.Add(stage, feedlog.Entry{LSN: queuetest.End(2), Size: len(row), Data: row}, true))
	end, err := writer.Flush(stage)
	queuetest.Must(t, err)
	log.Announce(feedlog.Event{Stage: stage, After: queuetest.End(2), To: end})

	for looks := range 8 {
		ctx, stop := context.WithTimeout(t.Context(), 10*time.Second)
		router := oneFeed{feed.Source()}
		consumer := Consumer{Conn: wire.New(&untilBlock{t: t, stop: stop}, 4096, 4096), Progress: router}
		st := &logicalStream{
			link: newLink(consumer), router: router, gate: unheld{}, guard: &risingGuard{looks: looks},
			pos: queuetest.End(2), items: newItemWriter(), pool: memory.NewPool(feedback.DefaultMemory),
			follower: follower{streaming: protocol.StreamingOn, joined: map[*feedlog.Stage]streamedTables{}},
		}
		if err := st.send(ctx); err != context.Canceled { //nolint:errorlint // It is the context's own.
			t.Fatalf("with a guard that rises after %d looks: %v", looks, err)
		}
		stop()
	}
}

func TestAConsumerThatHasMissedEventsGetsAnAbortAndTheWholeTransaction(t *testing.T) {
	feed := queuetest.NewFeed(t)
	source := feed.Source()
	stage := source.Log.NewStage(1)
	stage.Join()
	stage.Committing(queuetest.Position(1))
	rollback := protocol.StreamControl{Kind: protocol.OutStreamAbort, XID: 1, SubXID: 2}.Append(nil, protocol.StreamingOn)
	for oldest := feedlog.EventID(0); oldest == 0; _, oldest, _ = source.Log.Event(0) {
		source.Log.Announce(feedlog.Event{Stage: stage, After: queuetest.Start, Message: rollback})
	}
	feed.Commit(1, queuetest.Insert(1, "a"))
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	socket, router := &sink{kept: &bytes.Buffer{}}, oneFeed{source}
	st := &logicalStream{
		link:   newLink(Consumer{Conn: wire.New(socket, 4096, 4096), Progress: untilEnd{router, stop}}),
		router: router, gate: unheld{}, guard: unheld{}, pos: queuetest.Start,
		items: newItemWriter(), pool: memory.NewPool(feedback.DefaultMemory),
		follower: follower{
			streaming: protocol.StreamingOn, log: source.Log, joined: map[*feedlog.Stage]streamedTables{stage: {}},
		},
	}

	err := st.send(ctx)

	if got := kinds(socket.messages(t)); got != "ABRIC" {
		t.Errorf("got %s, %v", got, err)
	}
}
