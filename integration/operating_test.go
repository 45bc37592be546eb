package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
)

func TestStatusAndSlotCommands(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.NewRelay(primary)
	relay.Dir += strings.Repeat("-long", 30) // Too long for a socket's address.
	relay.Start()
	relay.AwaitState("streaming")
	equal(t, "no slots", relay.Run("slot", "list", "--json"), "[]\n")
	contains(t, relay.Run("slot", "create", "idle"), "created slot idle at 0/")
	standby := w.Standby(relay, "s1")
	xmin := holdSnapshot(w, standby).xmin
	primary.Await(relaySlot("xmin"), xmin)
	relay.AwaitDurable(primary.WriteSegments(12))
	w.Connect(relay, "application_name='\x1b[2Jevil\nname'").Start("%s", primary.Flushed())

	var status admin.Status
	w.Must(json.Unmarshal([]byte(relay.Run("status", "--json")), &status))
	idle := status.Slots[0]
	equal(t, "system identifier", fmt.Sprint(status.Spool.SystemID),
		primary.Exec("SELECT system_identifier FROM pg_control_system()"))
	if idle.LagBytes < 12<<20 || idle.LagBytes < status.Spool.EndLSN.Since(idle.FlushLSN) || idle.Active ||
		status.Spool.SizeBytes == 0 {
		t.Errorf("status: %+v", status)
	}
	contains(t, relay.Run("status"), harness.Address(primary)+", streaming", status.Spool.StartLSN.String()+" to ",
		idle.FlushLSN.String()+", held by idle", xmin+", held by s1",
		fmt.Sprintf("%d MB", (idle.LagBytes+1<<19)>>20), "?[2Jevil?name")

	for args, cause := range map[string]string{
		"slot create idle": "already exists", "slot create Bad-Name": "invalid character", "slot drop s1": "is active",
		"slot drop absent": "does not exist", "slot release absent": "does not exist",
		"slot create " + strings.Repeat("x", 64): "too long",
	} {
		result := relay.Try(strings.Fields(args)...)
		equal(t, args, result.Status, 1)
		contains(t, result.Stderr, cause)
	}
	relay.Run("slot", "drop", "idle")
	relay.Kill()
	contains(t, relay.Try("status").Stderr, "no relay is running")
	relay.Start()
	lacks(t, relay.Run("slot", "list"), "idle")
	lacks(t, relay.Log(), "\x1b")
}

func TestWrongUsage(t *testing.T) {
	w := newWorld(t)
	dir := w.Path("unused")
	run := []string{"run", "--data-dir", dir, "--upstream", harness.Conninfo(w.Vacant())}
	typo := w.File("typo.toml", "[spool]\n\nretian = '1h'\n")
	for cause, args := range map[string][]string{
		"a command is missing":    nil,
		`did you mean "status"?`:  {"statsu"},
		`unknown command "grow"`:  {"slot", "grow"},
		"the name of one slot":    {"slot", "drop", "--data-dir", dir},
		"unknown flag: --nope":    {"status", "--nope"},
		"no data directory":       {"status"},
		"no upstream":             {"run", "--data-dir", dir},
		"takes only flags":        append(run[:5:5], "password="+harness.Password),
		"--spool-retain":          append(run[:5:5], "--spool-retain", "30"),
		"not a loopback address":  append(run[:5:5], "--listen", "0.0.0.0:6543"),
		"typo.toml:3":             append(run[:5:5], "--config", typo),
		"upstream connection str": {"run", "--data-dir", dir, "--upstream", "password=" + harness.Password + " host"},
	} {
		result := w.Walrelay(args...)
		equal(t, cause, result.Status, 2)
		contains(t, result.Stderr, cause)
		lacks(t, result.Stderr+result.Stdout, harness.Password)
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("a refused command made a data directory")
	}
	contains(t, w.Walrelay("version").Stdout, "walrelay ")
	contains(t, w.Walrelay("version", "--json", "--data-dir", dir).Stdout, `"version":`)
}

func TestConfigFileAndJSONLog(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.NewRelay(primary, "--upstream-ack", "spool")
	file := w.File("relay.toml", fmt.Sprintf("\ufeffname = 'file'\r\ndata_dir = %q\r\n[upstream]\r\nconninfo = %q\r\n"+
		"[spool]\r\nmax_size = '1GB'\r\nretain = '30min'\r\n[log]\r\nformat = 'json'\r\nlevel = 'debug'\r\n",
		relay.Dir, relay.Conninfo))
	relay.Conninfo, relay.Flags = "", append(relay.Flags, "--config", file)
	relay.Env = []string{"WALRELAY_NAME=environment", "WALRELAY_UPSTREAM_ACK=downstream"}
	relay.Start()

	status := relay.AwaitState("streaming")
	equal(t, "settings", fmt.Sprint(status.Name, " ", status.Upstream.Ack, " ", status.Spool.MaxSizeBytes),
		"environment spool 1073741824")
	equal(t, "status by the file alone", w.Walrelay("status", "--config", file).Status, 0)
	relay.Stop()
	for line := range strings.Lines(relay.Log()) {
		var entry struct{ Time, Level, Message string }
		if json.Unmarshal([]byte(line), &entry) != nil || entry.Time == "" || entry.Level == "" || entry.Message == "" {
			t.Errorf("not a JSON log entry: %s", line)
		}
	}
}

func TestSIGTERMEndsSessionsAsAPrimaryDoes(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	idle, streaming, mute := w.Connect(relay), streamFrom(w, relay, "s1"), w.Dial(relay)
	relay.Signal(syscall.SIGHUP)
	end := primary.Insert(10)
	streaming.Report(protocol.StandbyStatus{Flush: end}, protocol.Horizon{})

	relay.Stop()

	equal(t, "an idle session", idle.Read(), "FATAL 57P01; closed")
	equal(t, "a stream", streaming.Read(), "complete COPY 0; closed")
	contains(t, mute.Read(), harness.Closed)
	relay.Start()
	equal(t, "the last report", relay.Status().Slots[0].FlushLSN, end)
}

func TestRefusalsToStart(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	first := w.Relay(primary)
	refused := func(relay *harness.Relay, causes ...string) {
		t.Helper()
		relay.Launch()
		equal(t, causes[0], relay.Wait(), 1)
		contains(t, relay.Log(), causes...)
	}
	info, err := os.Stat(first.Dir)
	w.Must(err)
	equal(t, "mode", info.Mode().Perm(), 0o700)

	second := w.NewRelay(primary)
	refused(second, `replication slot "walrelay" exists on the upstream`, "--name")
	second.Endpoint = first.Endpoint
	refused(second, "address already in use")
	second.Endpoint, second.Dir = w.Vacant(), first.Dir
	refused(second, "is another relay running there?")
	second.Dir = primary.Dir
	refused(second, "is not a walrelay data directory")
	first.AwaitDurable(primary.Insert(10))

	first.Stop()
	first.Flags = []string{"--name", "renamed"}
	refused(first, `belongs to the relay named "walrelay"`)
	w.Must(os.WriteFile(filepath.Join(first.Dir, "FORMAT"), []byte("99\n"), 0o600))
	refused(first, `it has format "99"`)
	primary.Expect(slotNames, "walrelay")
}

func TestRelayStartedBeforeItsUpstream(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Stop()
	relay := w.NewRelay(primary)
	relay.Start()
	relay.Await("a problem", func(s admin.Status) bool { return s.Upstream.Problem != nil })
	contains(t, relay.Run("status"), "connecting", "connection refused", "empty")

	primary.Start()
	relay.AwaitDurable(primary.Insert(10))
	primary.Kill()
	primary.Start()
	relay.AwaitDurable(primary.Insert(10))
}

func TestLostUpstreamSlot(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	dropSlot := func() {
		relay.Stop()
		primary.Await(relaySlot("active"), "f")
		primary.Exec("SELECT pg_drop_replication_slot('walrelay')")
	}

	dropSlot()
	end := primary.WriteSegments(2)
	relay.Start()
	relay.AwaitDurable(end)
	contains(t, relay.Log(), "was created again")

	dropSlot()
	primary.WriteSegments(2)
	primary.RemoveWAL()
	relay.Start()
	contains(t, relay.AwaitState("halted").Upstream.Problem.Message, "gap in WAL")
	primary.Await(slotNames, "")
}

// This test is not parallel, so that every new goroutine is its own.
func TestRunLeavesNoGoroutine(t *testing.T) {
	w := site.NewWorld(t)
	primary, relay := w.Primary(), w.Vacant()
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	settings, err := config.Load(config.Sources{Getenv: func(string) string { return "" }, Flags: map[string]string{
		"data-dir": w.Path("relay"), "upstream": harness.Conninfo(primary), "listen": harness.Address(relay),
	}})
	w.Must(err)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- proxy.Run(ctx, proxy.Options{Config: settings, Log: zap.NewNop()}) }()
	w.Until("a login", func() bool { return loginResult(w, relay) == "ok" })
	w.Standby(relay, "s1", "hot_standby_feedback = on").Stop()
	w.Connect(relay).Start("%s", primary.Flushed())

	stop()
	w.Must(<-stopped)
}
