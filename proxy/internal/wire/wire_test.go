package wire

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pipe returns a connection and the socket at its far end. Neither direction has a buffer.
func pipe(t *testing.T) (*Conn, net.Conn) {
	near, far := net.Pipe()
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return New(near, 1024, 1024), far
}

func copyData(text string) []byte {
	return protocol.Append(nil, &pgproto3.CopyData{Data: []byte(text)})
}

func writeAfter(delay time.Duration, to net.Conn, data []byte) {
	time.AfterFunc(delay, func() { _, _ = to.Write(data) })
}

func expectMessage(t *testing.T, conn *Conn, want string) {
	t.Helper()
	if m, err := conn.Next(); err != nil || string(m.Body) != want {
		t.Fatalf("got %q, %v; want %q", m.Body, err, want)
	}
}

func expectFailure(t *testing.T, conn *Conn, want error, after time.Duration) {
	t.Helper()
	start := time.Now()
	if _, err := conn.Next(); !errors.Is(err, want) || time.Since(start) != after {
		t.Fatalf("got %v after %v; want %v after %v", err, time.Since(start), want, after)
	}
}

func TestAnInterruptedReadResumesInMidMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, far := pipe(t)
		message, cause := copyData("whole"), errors.New("interrupted")
		writeAfter(0, far, message[:7])
		writeAfter(time.Hour, far, message[7:])
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, cause)
		defer cancel()
		restore := conn.BindReads(ctx, 0)
		expectFailure(t, conn, cause, time.Second)
		restore()
		expectMessage(t, conn, "whole")
	})
}

func TestSilenceIsCountedFromTheStartOfEachRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, far := pipe(t)
		defer conn.BindReads(t.Context(), 10*time.Second)()
		for range 3 { // The first read's deadline passes during the second read.
			writeAfter(9*time.Second, far, copyData("in time"))
			expectMessage(t, conn, "in time")
		}
		restore := conn.BindReads(t.Context(), time.Millisecond)
		expectFailure(t, conn, ErrSilent, time.Millisecond)
		restore()
		expectFailure(t, conn, ErrSilent, 10*time.Second)
	})
}

func TestAWriteThatFailsHalfWayClosesTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, far := pipe(t)
		go func() {
			_, _ = far.Read(make([]byte, 3))
			conn.LimitWrites(time.Second)
		}()
		if err := conn.Write(copyData("stuck")); !errors.Is(err, os.ErrDeadlineExceeded) || Gone(err) {
			t.Errorf("the write returned %v", err)
		}
		if _, err := far.Read(make([]byte, 1)); !Gone(err) {
			t.Errorf("the peer read %v", err)
		}
	})
}

func TestConcurrentWritesDoNotInterleave(t *testing.T) {
	conn, far := pipe(t)
	var writers sync.WaitGroup
	for range 20 {
		writers.Go(func() { _ = conn.Write(copyData("body")[:5], []byte("bo"), []byte("dy")) })
	}
	peer := New(far, 1024, 1024)
	for range 20 {
		expectMessage(t, peer, "body")
	}
	writers.Wait()
}

func TestTLSBeginsInBufferedBytesAndEndsWithoutThePeer(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	config := &tls.Config{
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		SessionTicketsDisabled: true,
	}
	synctest.Test(t, func(t *testing.T) {
		conn, far := pipe(t)
		record := make(chan string)
		go func() {
			// The handshake's first bytes arrive in one read with a plain message.
			client := tls.Client(&prefixed{Conn: far, prefix: copyData("plain")}, &tls.Config{InsecureSkipVerify: true})
			buf := make([]byte, 100)
			n, _ := client.Read(buf)
			record <- string(buf[:n])
		}()
		expectMessage(t, conn, "plain")
		must(t, conn.StartTLS(t.Context(), config))
		if state, secure := conn.TLS(); !secure || !state.HandshakeComplete {
			t.Error("the connection does not report its encryption")
		}
		must(t, conn.Write([]byte("header"), []byte("body")))
		if got := <-record; got != "headerbody" {
			t.Errorf("the first record has %q", got)
		}

		start := time.Now()
		conn.Close() // Nobody reads the alert that ends TLS.
		if _, err := far.Read(make([]byte, 1)); !errors.Is(err, io.EOF) || time.Since(start) != closeTime {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

// prefixed is a socket whose first write begins with a prefix.
type prefixed struct {
	net.Conn
	prefix []byte
}

func (p *prefixed) Write(data []byte) (int, error) {
	_, err := p.Conn.Write(append(p.prefix, data...))
	p.prefix = nil
	return len(data), err
}

func TestOnlyAUnixSocketHasAPeer(t *testing.T) {
	conn, _ := pipe(t)
	if peer, err := conn.Peer(); err == nil {
		t.Errorf("got %v", peer)
	}
}
