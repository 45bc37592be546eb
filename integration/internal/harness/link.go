package harness

import (
	"bytes"
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
)

// Link is a network path that can fail in ways that loopback does not.
type Link struct {
	Endpoint
	target atomic.Int32
	trap   atomic.Pointer[trap]
	// garbled is the argument of Garble.
	garbled atomic.Pointer[string]
	carried atomic.Uint64
	// distance is zero for a link that is as fast as loopback.
	distance Distance
	up, down line

	mu    sync.Mutex
	flows []*flow
	// cuts counts the calls of Cut that are not mended yet. While there are any, no connection gets through.
	cuts int
}

// flow is one connection over a link.
type flow struct {
	client, server  net.Conn
	stalled, closed atomic.Bool
}

// Link returns a new endpoint that forwards each connection to target.
func (w *World) Link(target Endpoint) *Link {
	w.t.Helper()
	return w.LongLink(target, Distance{})
}

// LongLink returns a link with the speed and the round trip of a long line.
func (w *World) LongLink(target Endpoint, distance Distance) *Link {
	w.t.Helper()
	l := &Link{Endpoint: w.Vacant(), distance: distance}
	l.target.Store(int32(target.Port()))
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", Address(l))
	w.Must(err)
	var accepting, copying sync.WaitGroup
	accepting.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			if f := l.connect(client); f != nil {
				copying.Go(func() { l.copy(f, f.client, f.server) })
				copying.Go(func() { l.copy(f, f.server, f.client) })
			}
		}
	})
	w.t.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		l.each((*flow).close)
		copying.Wait()
	})
	return l
}

func (l *Link) connect(client net.Conn) *flow {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cuts > 0 {
		_ = client.Close()
		return nil
	}
	server, err := net.Dial("tcp", Address(port(l.target.Load())))
	if err != nil {
		_ = client.Close()
		return nil
	}
	f := &flow{client: client, server: server}
	l.flows = append(slices.DeleteFunc(l.flows, func(f *flow) bool { return f.closed.Load() }), f)
	return f
}

func (l *Link) each(do func(*flow)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range l.flows {
		do(f)
	}
}

// Stall makes the present connections go silent for good: neither bytes nor a close
// get through. New connections work.
func (l *Link) Stall() { l.each(func(f *flow) { f.stalled.Store(true) }) }

// Reset closes the connections that were stalled.
func (l *Link) Reset() {
	l.each(func(f *flow) {
		if f.stalled.Load() {
			f.close()
		}
	})
}

// Cut closes the present connections, and each new one until mend is called.
func (l *Link) Cut() (mend func()) {
	count := func(n int) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.cuts += n
	}
	count(1)
	l.each((*flow).close)
	return func() { count(-1) }
}

// trap holds the arguments of Intercept until a client sends the text.
type trap struct {
	text   []byte
	sent   bool
	spring func()
}

// Intercept calls spring the first time that a client sends text, and ends that connection's traffic. The
// bytes with the text then reach the server only if sent is true, and no answer reaches the client.
func (l *Link) Intercept(text string, sent bool, spring func()) {
	l.trap.Store(&trap{text: []byte(text), sent: sent, spring: spring})
}

// sprung reports whether a client's data contains the trap's text. If so, it has done what Intercept describes.
func (l *Link) sprung(f *flow, data []byte) bool {
	t := l.trap.Load()
	if t == nil || !bytes.Contains(data, t.text) || !l.trap.CompareAndSwap(t, nil) {
		return false
	}
	f.stalled.Store(true)
	t.spring()
	if t.sent {
		_, _ = f.server.Write(data)
	}
	_ = f.server.(*net.TCPConn).CloseWrite()
	return true
}

// Garble overwrites a word wherever a client sends it, so that the server does not know it. An empty word ends that.
func (l *Link) Garble(word string) { l.garbled.Store(&word) }

func (l *Link) garble(data []byte) {
	if word := l.garbled.Load(); word != nil && *word != "" {
		copy(data, bytes.ReplaceAll(data, []byte(*word), bytes.Repeat([]byte("X"), len(*word))))
	}
}

// Divert leads new connections to another target.
func (l *Link) Divert(target Endpoint) { l.target.Store(int32(target.Port())) }

// Switch leads new connections to another target, and closes the present ones.
func (l *Link) Switch(target Endpoint) {
	l.Divert(target)
	l.each((*flow).close)
}

// Carried returns the bytes that have passed the link, both ways.
func (l *Link) Carried() uint64 { return l.carried.Load() }

func (l *Link) copy(f *flow, to, from net.Conn) {
	read := from.Read
	if l.distance != (Distance{}) {
		line := &l.down
		if from == f.client {
			line = &l.up
		}
		late := l.distance.delay(from, line)
		defer late.stop()
		read = late.read
	}
	for buf := make([]byte, maxLinkRead); ; {
		n, err := read(buf)
		if f.stalled.Load() || from == f.client && l.sprung(f, buf[:n]) {
			return
		}
		if from == f.client {
			l.garble(buf[:n])
		}
		if err == nil {
			l.carried.Add(uint64(n))
			_, err = to.Write(buf[:n])
		}
		if err != nil {
			f.close()
			return
		}
	}
}

func (f *flow) close() {
	f.closed.Store(true)
	_, _ = f.client.Close(), f.server.Close()
}
