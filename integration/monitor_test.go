package integration

import (
	"net/http"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

func TestMonitoringFollowsARelayThroughAnOutage(t *testing.T) {
	w := newWorld(t)
	primary, web, mirrorWeb := w.Primary(), w.Monitor(), w.Monitor()
	relay := w.NewRelay(w.Vacant(), web.Flag())
	relay.Start()
	web.Await("/healthz", http.StatusOK)
	web.Await("/readyz", http.StatusServiceUnavailable, "never reached")

	relay.Follow(primary)
	start := relay.AwaitState("streaming").Spool.EndLSN
	relay.Run("slot", "create", "s1")
	w.Connect(relay, "application_name=<i>one").Start("SLOT s1 %s", start).
		Report(protocol.StandbyStatus{Write: start, Flush: start}, protocol.Horizon{Xmin: 700})
	w.Mirror(relay, "second", mirrorWeb.Flag())
	mirrorWeb.Await("/readyz", http.StatusServiceUnavailable, "is a mirror")
	mirrorWeb.Await("/metrics", http.StatusOK, "\nwalrelay_mirror_complete 1\n")
	web.Await("/metrics", http.StatusOK, "\nwalrelay_upstream_connected 1\n", `walrelay_slot_active{slot="s1"} 1`,
		`walrelay_oldest_xid{claim="xmin"} 700`, `walrelay_consumers{application_name="<i>one"} 1`)

	primary.Kill()
	web.Await("/metrics", http.StatusOK, "\nwalrelay_upstream_connected 0\n")
	web.Await("/readyz", http.StatusOK)
	web.Await("/", http.StatusOK, "connecting for", "&lt;i&gt;one", "oldest xmin")
	relay.Stop()
}

// BenchmarkMonitoring measures the processor time of relays that are idle for a minute, and then that of a scrape.
func BenchmarkMonitoring(b *testing.B) {
	w := site.NewWorld(b)
	primary, web := w.Primary(), w.Monitor()
	relays := map[string]*harness.Relay{
		"off":       w.Relay(primary, "--name=off"),
		"on":        w.Relay(primary, "--name=few", w.Monitor().Flag()),
		"slots-off": w.Relay(primary, "--name=many_off"),
		"slots-on":  w.Relay(primary, "--name=many", web.Flag()),
	}
	for _, name := range []string{"slots-off", "slots-on"} {
		client := w.Connect(relays[name])
		for i := range 1000 {
			client.Run("CREATE_REPLICATION_SLOT s%d PHYSICAL RESERVE_WAL", i)
		}
	}
	web.Await("/metrics", http.StatusOK, `walrelay_slot_lag_bytes{slot="s999"}`)

	before := map[string]time.Duration{}
	for name, relay := range relays {
		before[name] = relay.CPU()
	}
	<-time.After(time.Minute)
	for name, relay := range relays {
		b.ReportMetric(100*(relay.CPU()-before[name]).Seconds()/time.Minute.Seconds(), "idle-%-"+name)
	}

	const scrapes = 20
	began := relays["slots-on"].CPU()
	for range scrapes {
		web.Await("/metrics", http.StatusOK)
	}
	b.ReportMetric((relays["slots-on"].CPU()-began).Seconds()*1000/scrapes, "ms/scrape")
}
