package sender

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// sink is a consumer's socket that takes every write at once.
type sink struct {
	net.Conn
	// kept gets all that is written, unless it is nil.
	kept         *bytes.Buffer
	largestWrite int
	// pool, if set, is the stream's pool. Another stream takes all of it during each write.
	pool *memory.Pool
}

func (s *sink) Write(data []byte) (int, error) {
	s.largestWrite = max(s.largestWrite, len(data))
	if s.pool != nil {
		other := s.pool.Join(func() {})
		other.Resume()
		other.Park(feedback.DefaultMemory)
		other.Close()
	}
	if s.kept != nil {
		s.kept.Write(data)
	}
	return len(data), nil
}

// fixedGate lets every item through, apart from what its skips cover.
type fixedGate struct {
	unheld
	skips map[protocol.LSN]feedback.Skip
	// policy has a hold rule if the stream is to count each item.
	policy feedback.Policy
}

func (g *fixedGate) Admit(item feedback.Item, tally *gates.Tally, now time.Time) (feedback.Verdict, error) {
	var left *feedback.Tally
	if tally.Position == item.Position {
		left = &tally.Left
	}
	skip := g.skips[item.Position]
	skip.Numbering = item.Numbering
	verdict, _ := feedback.Gate{}.Decide(g.policy, item, skip, left, now)
	return verdict, nil
}

// untilEnd is the progress of a stream that is stopped once it has sent the whole feed.
type untilEnd struct {
	oneFeed
	stop context.CancelFunc
}

func (p untilEnd) Sent(pos protocol.LSN) {
	if pos >= p.source.Log.View().End {
		p.stop()
	}
}

// sendAll runs the writing side of a stream over a whole source.
func sendAll(t testing.TB, source *queue.Source, gate slotGate, socket *sink) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	feed := oneFeed{source}
	consumer := Consumer{Conn: wire.New(socket, 4096, 4096), Progress: untilEnd{feed, stop}}
	st := &logicalStream{
		link: newLink(consumer), router: feed, gate: gate, guard: unheld{}, pos: queuetest.Start,
		items: newItemWriter(), pool: cmp.Or(socket.pool, memory.NewPool(feedback.DefaultMemory)),
	}
	if err := st.send(ctx); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

// messages returns the pgoutput messages that the socket has kept.
func (s *sink) messages(t *testing.T) (all [][]byte) {
	for in := protocol.NewReader(s.kept, 4096, protocol.MaxMessageSize); ; {
		m, err := in.Next()
		if err != nil {
			return all
		}
		if m.Body[0] == 'w' {
			data, err := protocol.ParseXLogData(m.Body)
			queuetest.Must(t, err)
			all = append(all, bytes.Clone(data.Data))
		}
	}
}

func kinds(messages [][]byte) (text string) {
	for _, message := range messages {
		text += string(message[:1])
	}
	return text
}

func TestADefinitionIsSentOnceUnlessItIsInline(t *testing.T) {
	feed, row := queuetest.NewFeed(t), queuetest.Insert(1, "a")
	feed.Commit(1, row)
	feed.Commit(2, row)
	feed.Commit(3, row)
	feed.Commit(4, queuetest.Type(), queuetest.Relation(1), row)
	feed.Commit(5, row)
	socket := &sink{kept: &bytes.Buffer{}}
	gate := &fixedGate{skips: map[protocol.LSN]feedback.Skip{queuetest.Position(1): {Whole: true}}}
	sendAll(t, feed.Source(), gate, socket)
	if got, want := kinds(socket.messages(t)), "BRIC"+"BIC"+"BYRIC"+"BRIC"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestALongMessageIsSentInPiecesOrNotAtAll(t *testing.T) {
	feed := queuetest.NewFeed(t)
	skipped, sent := queuetest.Insert(1, strings.Repeat("a", 3<<20)), queuetest.Insert(1, strings.Repeat("b", 3<<20))
	feed.Commit(1, skipped, sent)
	feed.Commit(2, skipped)
	socket := &sink{kept: &bytes.Buffer{}}
	sendAll(t, feed.Source(), &fixedGate{skips: map[protocol.LSN]feedback.Skip{
		queuetest.Position(1): {Rows: []uint64{1}}, queuetest.Position(2): {Whole: true},
	}}, socket)
	if got := socket.messages(t); kinds(got) != "BRIC" || !bytes.Equal(got[2], sent) {
		t.Errorf("got %s, or the wrong row", kinds(got))
	}
	if socket.largestWrite > len(sent)/2 {
		t.Errorf("one write had %d bytes", socket.largestWrite)
	}
}

func TestAStreamThatLosesItsMemoryAtEveryWriteSendsTheSame(t *testing.T) {
	feed, random := queuetest.NewFeed(t), rand.New(rand.NewPCG(1, 2))
	skips := map[protocol.LSN]feedback.Skip{}
	for n := range 60 {
		var rows [][]byte
		for range 1 + random.IntN(4) {
			text := strings.Repeat(fmt.Sprint(random.Uint64()), 1<<random.IntN(17))
			rows = append(rows, queuetest.Insert(1, text))
		}
		feed.Append(protocol.XID(n+1), rows...)
		if n%5 == 0 {
			skips[queuetest.Position(protocol.XID(n+1))] = feedback.Skip{Whole: n%2 == 0, Rows: []uint64{1}}
		}
	}
	queuetest.Must(t, feed.Writer.Commit())
	// The hold rule has a fork of the reader go through each item first.
	gate := &fixedGate{skips: skips, policy: feedback.Policy{Hold: []feedback.Match{{Op: protocol.OpDelete}}}}
	crowded := memory.NewPool(feedback.DefaultMemory)
	for range 2000 {
		crowded.Join(nil)
	}
	alone, pressed := &sink{kept: &bytes.Buffer{}}, &sink{kept: &bytes.Buffer{}, pool: crowded}

	sendAll(t, feed.Source(), gate, alone)
	sendAll(t, feed.Source(), gate, pressed)

	want := alone.messages(t)
	if got := pressed.messages(t); len(want) < 200 || !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("got %s, want %s, or the rows differ", kinds(got), kinds(want))
	}
	if pressed.largestWrite > 20<<10 {
		t.Errorf("among 2000 streams one write had %d bytes", pressed.largestWrite)
	}
}

func BenchmarkLogicalStream(b *testing.B) {
	counting := feedback.Policy{Hold: []feedback.Match{{Op: protocol.OpDelete}}}
	for _, c := range []struct {
		transactions, rows, size int
		policy                   feedback.Policy
	}{
		{20_000, 1, 100, feedback.Policy{}},
		{200, 500, 100, feedback.Policy{}},
		{4, 1, 4 << 20, feedback.Policy{}},
		{20_000, 1, 100, counting},
		{200, 500, 100, counting},
	} {
		name := fmt.Sprintf("%dx%dx%dB/rules=%d", c.transactions, c.rows, c.size, len(c.policy.Hold))
		b.Run(name, func(b *testing.B) {
			feed := queuetest.NewFeed(b)
			rows := slices.Repeat([][]byte{queuetest.Insert(1, strings.Repeat("a", c.size))}, c.rows)
			for i := range c.transactions {
				feed.Append(protocol.XID(i+1), rows...)
			}
			queuetest.Must(b, feed.Writer.Commit())
			b.ReportAllocs()
			for b.Loop() {
				sendAll(b, feed.Source(), &fixedGate{policy: c.policy}, &sink{})
			}
		})
	}
}
