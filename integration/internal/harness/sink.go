package harness

import (
	"bytes"
	"io"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// Sink is a consumer that throws a stream away as cheaply as it can. Like a standby, it
// reports its position whenever its input has run dry.
type Sink struct {
	client *Client
	done   chan struct{}
	// commits says that pgoutput's Commit messages move its position. Otherwise only keepalives move a logical one.
	commits bool

	mu       sync.Mutex
	arrivals []Arrival
}

// Arrival records that a stream had reached the position End at the time At.
type Arrival struct {
	End protocol.LSN
	At  time.Time
}

// Sink hands a client whose stream has just begun to a new Sink, which reads it in the background.
func (c *Client) Sink() *Sink { return c.sink(false) }

// CommitSink is like Sink for a stream of pgoutput, whose commits each count as an arrival.
func (c *Client) CommitSink() *Sink { return c.sink(true) }

func (c *Client) sink(commits bool) *Sink {
	s := &Sink{client: c, commits: commits, done: make(chan struct{}), arrivals: []Arrival{{}}}
	c.w.Must(c.Conn.SetReadDeadline(time.Time{}))
	go s.run()
	c.w.t.Cleanup(s.Close)
	return s
}

func (s *Sink) run() {
	defer close(s.done)
	c := s.client
	readAhead := bytes.NewReader(c.lastRead[len(c.lastRead)-c.Frontend.ReadBufferLen():])
	in := protocol.NewReader(io.MultiReader(readAhead, c.Conn), 256<<10, protocol.MaxMessageSize)
	var end, reported protocol.LSN
	var out []byte
	for asked := false; ; {
		m, err := in.Next()
		if err != nil || m.Type != protocol.MsgCopyData {
			return
		}
		if protocol.StreamKind(m.Body) == protocol.KindKeepalive {
			keepalive, _ := protocol.ParseKeepalive(m.Body)
			asked = asked || keepalive.ReplyRequested
			if s.client.logical {
				end = max(end, keepalive.Sent)
			}
		} else if data, _ := protocol.ParseXLogData(m.Body); !s.client.logical {
			end = data.End()
		} else if s.commits && data.Data[0] == 'C' {
			end = max(end, data.Start)
		}
		if in.Ready() || end == reported && !asked {
			continue
		}
		now := time.Now()
		s.mu.Lock()
		s.arrivals = append(s.arrivals, Arrival{End: end, At: now})
		s.mu.Unlock()
		out, reported, asked = protocol.StandbyStatus{Write: end, Flush: end, Apply: end}.Append(out[:0], now), end, false
		_, _ = s.client.Conn.Write(out) // The next read fails too.
	}
}

// Arrivals returns an Arrival for each time that the sink reported its position. The first element is a zero Arrival.
func (s *Sink) Arrivals() []Arrival {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.arrivals
}

// Await waits until the stream has reached end.
func (s *Sink) Await(end protocol.LSN) {
	s.client.w.t.Helper()
	s.client.w.Promptly("a consumer reaches "+end.String(), func() bool {
		all := s.Arrivals()
		return all[len(all)-1].End >= end
	})
}

// Close closes the connection, and waits for the sink's goroutine.
func (s *Sink) Close() {
	s.client.Close()
	<-s.done
}

// Promptly is like Until, but checks at least every 10 ms, for a wait whose length is measured.
func (w *World) Promptly(what string, holds func() bool) {
	w.t.Helper()
	for began := time.Now(); !holds(); time.Sleep(min(time.Millisecond+time.Since(began)/100, 10*time.Millisecond)) {
		if time.Since(began) > Patience {
			w.t.Fatalf("gave up waiting: %s", what)
		}
	}
}

// AwaitPromptly is like Await, but checks as often as Promptly. It tolerates a relay that does not answer yet.
func (r *Relay) AwaitPromptly(what string, holds func(admin.Status) bool) {
	r.w.t.Helper()
	r.w.Promptly(what, func() bool { status, err := r.TryStatus(); return err == nil && holds(status) })
}
