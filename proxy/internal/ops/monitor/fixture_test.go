package monitor

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	mb, gb = 1 << 20, 1 << 30
	end    = protocol.LSN(100 * gb)
)

func behind(bytes uint64) admin.Progress {
	return admin.Progress{FlushLSN: end - protocol.LSN(bytes), LagBytes: bytes}
}

// healthy is a relay without a problem.
func healthy() admin.Status {
	now := time.Now()
	late := behind(2 * gb)
	late.LagBytes, late.DelayedBytes, late.Lag = mb, 2*gb-mb, admin.Duration(1500*time.Millisecond)
	return admin.Status{
		Name: "hub", Version: "1.2.3", Listen: "127.0.0.1:6543",
		Upstream: admin.Upstream{
			State: "streaming", Since: now.Add(-time.Hour), Address: "db1:5432", Ack: "spool", EndLSN: end + 4096,
		},
		Spool: admin.Spool{
			SystemID: 7001, Timeline: 3, StartLSN: end - 8*gb, EndLSN: end,
			SizeBytes: 10 * gb, MaxSizeBytes: 40 * gb, FreeBytes: 90 * gb,
		},
		Oldest: admin.Oldest{
			LSN: end - 3*gb, LSNHolder: "away", Xmin: 900, XminHolder: "standby1",
			CatalogXmin: 800, CatalogXminHolder: "away",
		},
		Feeds: []admin.Feed{{
			Name: "hub_f1", State: "streaming", Database: "shop", Publications: []string{"orders", "stock"},
			StartLSN: end - 4*gb, EndLSN: end, SizeBytes: 2 * gb, Slots: []protocol.SlotName{"reports"},
		}},
		Slots: []admin.Slot{
			{Name: "away", Type: "physical", State: admin.Owned, InactiveSince: now.Add(-time.Minute), Progress: behind(3 * gb)},
			{
				Name: "reports", Type: "logical", State: admin.Owned, Database: "shop", Feed: "hub_f1", Active: true,
				Progress: late,
				Gate:     &admin.Gate{State: "delayed", Delay: admin.Duration(time.Hour)},
			},
			{Name: "standby1", Type: "physical", State: admin.Owned, Active: true, Progress: behind(0)},
			{Name: "json", Type: "logical", State: admin.Tunnelled, Active: true},
		},
		Consumers: []admin.Consumer{
			{PID: 1, ApplicationName: "walreceiver", Address: "10.0.0.2:4000", Slot: "standby1", Progress: behind(0)},
			{PID: 2, ApplicationName: "archive", Address: "10.0.0.3:4000", Progress: behind(5 * mb)},
		},
		Guard: &admin.Guard{WaitFor: []protocol.SlotName{"standby1"}, SafeLSN: end, Holder: "standby1"},
		Standbys: []admin.Standby{
			{Address: "db2:5432", State: "standby", Sync: "pulled", Slots: []admin.SyncedSlot{{Name: "hub_f1", State: "ready"}}},
		},
		Mirror:   &admin.Mirror{Role: "first", Peer: "second", Connected: true},
		Settings: admin.Settings{LoadedAt: time.Unix(1700000000, 0), CertificateExpires: now.Add(90 * 24 * time.Hour)},
	}
}

func changed(change func(*admin.Status)) admin.Status {
	s := healthy()
	change(&s)
	return s
}

// crowded adds slots that each have a consumer and some lag.
func crowded(slots int) admin.Status {
	s := healthy()
	for i := range slots {
		name := "sub_" + strconv.Itoa(i)
		slot := admin.Slot{
			Name: protocol.SlotName(name), Type: "logical", State: admin.Owned, Feed: "hub_f1", Active: true,
			Progress: behind(uint64(i)),
		}
		s.Slots = append(s.Slots, slot)
		s.Consumers = append(s.Consumers,
			admin.Consumer{PID: uint32(10 + i), ApplicationName: name, Slot: slot.Name, Progress: slot.Progress})
	}
	return s
}

// site has the routes of a loopback listener, and needs no socket.
type site struct{ http.Handler }

func startSite(t testing.TB, status func() (admin.Status, error)) site {
	ctx, stop := context.WithCancel(t.Context())
	source := newSampler(status, zap.NewNop())
	var running sync.WaitGroup
	running.Go(func() { source.run(ctx) })
	t.Cleanup(func() { stop(); running.Wait() })
	return site{routes(ctx, source, true)}
}

func siteOf(t testing.TB, s admin.Status) site {
	return startSite(t, func() (admin.Status, error) { return s, nil })
}

func (s site) ask(method, url string) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	s.ServeHTTP(answer, httptest.NewRequest(method, url, nil))
	return answer
}

func (s site) code(path string) int { return s.ask(http.MethodGet, "http://localhost"+path).Code }

func (s site) get(t testing.TB, path string) string {
	t.Helper()
	answer := s.ask(http.MethodGet, "http://localhost"+path)
	if answer.Code != http.StatusOK {
		t.Fatalf("%s: %d %s", path, answer.Code, answer.Body)
	}
	return answer.Body.String()
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.20000s", part, text)
		}
	}
}

func lacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in:\n%.20000s", part, text)
		}
	}
}
