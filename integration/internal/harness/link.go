package harness

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// Link is a network path that can fail in ways that loopback does not.
type Link struct {
	Endpoint
	target atomic.Int32
	// writesLeft counts down to a stall, once it is positive.
	writesLeft atomic.Int32
	tripped    atomic.Bool

	mu    sync.Mutex
	flows []*flow
}

// flow is one connection over a link.
type flow struct {
	client, server net.Conn
	stalled        atomic.Bool
}

// Link starts to forward connections to target.
func (w *World) Link(target Endpoint) *Link {
	w.t.Helper()
	l := &Link{Endpoint: w.Vacant()}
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
				copying.Go(func() { f.copy(f.client, f.server, func() {}) })
				copying.Go(func() { f.copy(f.server, f.client, l.countWrite) })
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
	server, err := net.Dial("tcp", Address(port(l.target.Load())))
	if err != nil {
		_ = client.Close()
		return nil
	}
	f := &flow{client: client, server: server}
	l.flows = append(l.flows, f)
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

// StallAfter lets clients get so many more writes through, and then stalls. The result
// reports whether it has.
func (l *Link) StallAfter(writes int) (tripped func() bool) {
	l.tripped.Store(false)
	l.writesLeft.Store(int32(writes) + 1)
	return l.tripped.Load
}

func (l *Link) countWrite() {
	if l.writesLeft.Add(-1) == 0 {
		l.Stall()
		l.tripped.Store(true)
	}
}

// Switch closes the present connections, and leads new ones to another target.
func (l *Link) Switch(target Endpoint) {
	l.target.Store(int32(target.Port()))
	l.each((*flow).close)
}

func (f *flow) copy(to, from net.Conn, beforeWrite func()) {
	for buf := make([]byte, 64<<10); ; {
		n, err := from.Read(buf)
		if beforeWrite(); f.stalled.Load() {
			return
		}
		if err == nil {
			_, err = to.Write(buf[:n])
		}
		if err != nil {
			f.close()
			return
		}
	}
}

func (f *flow) close() { _, _ = f.client.Close(), f.server.Close() }
