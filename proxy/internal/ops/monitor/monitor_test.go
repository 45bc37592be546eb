package monitor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// pass advances the clock of a synctest bubble, which takes no real time.
func pass(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

func TestReadyMeansThatConsumersCanBeServed(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*admin.Status)
		// want is the reason for not being ready, if any.
		want string
	}{
		"streaming":     {func(*admin.Status) {}, ""},
		"upstream down": {func(s *admin.Status) { s.Upstream.State = "connecting" }, ""},
		"halted":        {func(s *admin.Status) { s.Upstream.State, s.Mirror = "halted", nil }, ""},
		"never reached": {
			func(s *admin.Status) { s.Spool = admin.Spool{} },
			"the relay has never reached its upstream",
		},
		"mirror": {
			func(s *admin.Status) { s.Mirror.Role, s.Mirror.Complete = "mirror", true },
			"this relay is a mirror, and is not promoted",
		},
		"replaced": {
			func(s *admin.Status) { s.Mirror.Refusing = true },
			"the relay was replaced by its mirror, or cannot tell yet",
		},
		"promoted, with no fence": {func(s *admin.Status) { s.Mirror.Generation, s.Mirror.Problem = 1, "no fence" }, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := siteOf(t, changed(c.change))
			want, metric := "200 ok\n", "\nwalrelay_ready 1\n"
			if c.want != "" {
				want, metric = fmt.Sprintln(503, c.want), "\nwalrelay_ready 0\n"
			}
			answer := s.ask(http.MethodGet, "/readyz")
			equal(t, "/readyz", fmt.Sprintf("%d %s", answer.Code, answer.Body), want)
			equal(t, "/healthz", s.get(t, "/healthz"), "ok\n")
			contains(t, s.get(t, "/metrics"), metric)
		})
	}
}

func TestAFailedStatusIsNotDisclosed(t *testing.T) {
	s := startSite(t, func() (admin.Status, error) { return healthy(), errors.New("/secret/path") })
	for _, path := range []string{"/healthz", "/readyz", "/"} {
		answer := s.ask(http.MethodGet, "http://localhost"+path)
		equal(t, path, answer.Code, http.StatusServiceUnavailable)
		lacks(t, answer.Body.String(), "secret")
	}
	metrics := s.get(t, "/metrics")
	contains(t, metrics, "\nwalrelay_healthy 0\n", "\nwalrelay_ready 0\n",
		"\ngo_goroutines ", "\nprocess_cpu_seconds_total ")
	lacks(t, metrics, "walrelay_spool")
}

func TestAStuckRelayIsUnhealthyAndAskedOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		unstuck := make(chan struct{})
		s := startSite(t, func() (admin.Status, error) { calls.Add(1); <-unstuck; return healthy(), nil })
		for range 3 {
			began := time.Now()
			equal(t, "stuck", s.code("/healthz"), http.StatusServiceUnavailable)
			equal(t, "wait", time.Since(began), statusTimeout)
		}
		equal(t, "calls", calls.Load(), 1)
		close(unstuck)
		equal(t, "afterwards", s.code("/healthz"), http.StatusOK)
	})
}

func TestRequestsShareAStatusForASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		s := startSite(t, func() (admin.Status, error) {
			return changed(func(s *admin.Status) { s.Version = fmt.Sprint("call", calls.Add(1)) }), nil
		})
		for _, want := range []string{"call1", "call2"} {
			for _, path := range []string{"/", "/metrics", "/"} {
				contains(t, s.get(t, path), want)
			}
			pass(maxAge)
		}
	})
}

func TestADearStatusIsSampledLessOften(t *testing.T) {
	for cost, want := range map[time.Duration]int32{0: 120, 40 * time.Millisecond: 30, time.Second: 10} {
		synctest.Test(t, func(t *testing.T) {
			var calls atomic.Int32
			startSite(t, func() (admin.Status, error) { calls.Add(1); <-time.After(cost); return admin.Status{}, nil })
			pass(10*time.Minute - time.Millisecond)
			equal(t, fmt.Sprint("samples in ten minutes at ", cost), calls.Load(), want)
		})
	}
}

func TestOnlyGetAndHeadAreAnswered(t *testing.T) {
	s := siteOf(t, healthy())
	for _, path := range []string{"/", "/metrics", "/healthz", "/readyz", "/page.css", "/page.js"} {
		codes := map[string]int{"GET": 200, "HEAD": 200, "POST": 405, "PUT": 405, "DELETE": 405, "OPTIONS": 405}
		for method, want := range codes {
			answer := s.ask(method, "http://localhost"+path)
			equal(t, method+" "+path, answer.Code, want)
			contains(t, answer.Header().Get("Content-Security-Policy"), "default-src 'none'", "frame-ancestors 'none'")
		}
	}
	equal(t, "another path", s.code("/debug/pprof/"), http.StatusNotFound)
}

func TestOnLoopbackOnlyProbesAnswerToAnyName(t *testing.T) {
	s := siteOf(t, healthy())
	for host, want := range map[string]int{
		"localhost:9543": 200, "LOCALHOST.": 200, "127.0.0.1:9543": 200, "[::1]:9543": 200,
		"rebound.example:9543": 421, "localhost.example": 421, "127.0.0.1.example": 421,
	} {
		equal(t, host+" page", s.ask(http.MethodGet, "http://"+host+"/").Code, want)
		equal(t, host+" metrics", s.ask(http.MethodGet, "http://"+host+"/metrics").Code, want)
		equal(t, host+" probe", s.ask(http.MethodGet, "http://"+host+"/readyz").Code, http.StatusOK)
	}
	beyond := site{routes(t.Context(), newSampler(nil, zap.NewNop()), false)}
	equal(t, "beyond loopback", beyond.ask(http.MethodGet, "http://relay.example/page.css").Code, http.StatusOK)
}

// serve starts Serve, and returns a function that connects to it. At the test's end Serve must return, although
// connections are still open.
func serve(t *testing.T) (dial func() net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error)
	go func() {
		served <- Serve(ctx, listener, func() (admin.Status, error) { return healthy(), nil }, zap.NewNop())
	}()
	var conns []net.Conn
	t.Cleanup(func() {
		stop()
		equal(t, "Serve", <-served, nil)
		for _, conn := range conns {
			_ = conn.Close()
		}
	})
	return func() net.Conn {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		conns = append(conns, conn)
		_ = conn.SetDeadline(time.Now().Add(readTimeout - time.Second))
		return conn
	}
}

func firstLine(conn net.Conn, path, header string) string {
	_, _ = fmt.Fprintf(conn, "GET %s HTTP/1.1\r\n%s\r\n\r\n", path, header)
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return line
}

func TestSilentConnectionsMakeWayForAProbe(t *testing.T) {
	dial := serve(t)
	oldest, second := dial(), dial()
	for range maxConnections - 2 {
		dial()
	}
	contains(t, firstLine(dial(), "/healthz", "Host: localhost"), "200")
	_, err := oldest.Read(make([]byte, 1))
	equal(t, "the oldest", err, io.EOF)
	contains(t, firstLine(second, "/healthz", "Host: localhost"), "200")
}

func TestBusyConnectionsAreNotEnded(t *testing.T) {
	var open connections
	ended := func(conn net.Conn) bool { return conn.SetDeadline(time.Time{}) != nil }
	for i := range maxConnections + 1 {
		conn, _ := net.Pipe()
		open.track(conn, http.StateNew)
		open.track(conn, http.StateActive)
		defer func() { equal(t, fmt.Sprint("connection ", i, " ended"), ended(conn), i == maxConnections) }()
	}
}

func TestTheSocketRefusesLargeHeadersAndOtherNames(t *testing.T) {
	dial := serve(t)
	contains(t, firstLine(dial(), "/", "Host: localhost\r\nCookie: "+strings.Repeat("x", 2*maxHeaderSize)), "431")
	contains(t, firstLine(dial(), "/", "Host: rebound.example"), "421")
}
