package harness

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// Relay is a walrelay daemon with its port and data directory. It can be stopped and started again.
type Relay struct {
	// Process is the latest run.
	*Process
	Endpoint
	w   *World
	Dir string
	log string
	// Conninfo, Flags and Env apply from the next start.
	Conninfo   string
	Flags, Env []string
	// OpenFiles, unless it is zero, limits the file descriptors from the next start.
	OpenFiles int
}

// Relay starts a relay and waits until it streams.
func (w *World) Relay(upstream Endpoint, flags ...string) *Relay {
	w.t.Helper()
	r := w.NewRelay(upstream, flags...)
	r.Start()
	r.AwaitState("streaming")
	return r
}

// NewRelay returns a relay that is not started. The scenario fails if its log shows a data race, a panic or Password.
func (w *World) NewRelay(upstream Endpoint, flags ...string) *Relay {
	r := &Relay{w: w, Endpoint: w.Vacant(), Dir: w.Path("relay"), Conninfo: Conninfo(upstream), Flags: flags}
	r.log = r.Dir + ".log"
	w.t.Cleanup(func() {
		if r.Process == nil {
			return
		}
		for _, text := range []string{"DATA RACE", "panic", Password} {
			if _, rest, found := strings.Cut(r.Log(), text); found {
				w.t.Errorf("the relay's log has %s%.4000s", text, rest)
			}
		}
	})
	return r
}

// Launch starts the relay without waiting for anything. If it is still running at the
// scenario's end, SIGTERM must stop it.
func (r *Relay) Launch() {
	r.w.t.Helper()
	args := []string{"run", "--data-dir", r.Dir, "--listen", Address(r)}
	if r.Conninfo != "" {
		args = append(args, "--upstream", r.Conninfo)
	}
	cmd := command(r.w.relayProgram(), append(args, r.Flags...)...)
	if r.OpenFiles != 0 {
		limited := fmt.Sprintf(`ulimit -n %d && exec "$@"`, r.OpenFiles)
		cmd = command("/bin/sh", append([]string{"-c", limited, "sh"}, cmd.Args...)...)
	}
	cmd.Env = append(cmd.Env, r.Env...)
	r.Process = r.w.spawn(cmd, r.log, syscall.SIGTERM)
}

// Start starts the relay and waits until it listens.
func (r *Relay) Start() {
	r.w.t.Helper()
	r.Launch()
	r.w.Eventually(func() error {
		if !r.Running() {
			r.w.t.Fatalf("the relay did not start")
		}
		_, err := r.TryStatus()
		return err
	})
}

// Stop sends SIGTERM, and expects a clean exit.
func (r *Relay) Stop() {
	r.w.t.Helper()
	r.Signal(syscall.SIGTERM)
	if status := r.Wait(); status != 0 {
		r.w.t.Fatalf("the relay exited with status %d", status)
	}
}

// Kill sends SIGKILL, and waits until the relay has ended.
func (r *Relay) Kill() {
	r.w.t.Helper()
	r.Signal(syscall.SIGKILL)
	r.Wait()
}

// Follow restarts the relay with another upstream.
func (r *Relay) Follow(upstream Endpoint) {
	r.w.t.Helper()
	r.Stop()
	r.Conninfo = Conninfo(upstream)
	r.Start()
}

// TryStatus is Status for a relay that may not answer.
func (r *Relay) TryStatus() (admin.Status, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	return adminclient.New(r.Dir).Status(ctx)
}

// Status returns what walrelay status shows.
func (r *Relay) Status() admin.Status {
	r.w.t.Helper()
	status, err := r.TryStatus()
	r.w.Must(err)
	return status
}

// Await waits until the relay's status meets a condition, and returns that status.
func (r *Relay) Await(what string, holds func(admin.Status) bool) (status admin.Status) {
	r.w.t.Helper()
	r.w.Eventually(func() error {
		status = r.Status()
		if holds(status) {
			return nil
		}
		text, err := json.Marshal(status)
		r.w.Must(err)
		return fmt.Errorf("%s; the status is %s", what, text)
	})
	return status
}

// AwaitState waits until the upstream connection is in state, and returns the relay's status.
func (r *Relay) AwaitState(state string) admin.Status {
	r.w.t.Helper()
	return r.Await(state, func(s admin.Status) bool { return s.Upstream.State == state })
}

// AwaitDurable waits until the spool reaches lsn.
func (r *Relay) AwaitDurable(lsn protocol.LSN) {
	r.w.t.Helper()
	r.Await(fmt.Sprint("spool reaches ", lsn), func(s admin.Status) bool { return s.Spool.EndLSN >= lsn })
}

// AwaitSlot waits until a slot exists and meets a condition, and returns the slot.
func (r *Relay) AwaitSlot(name protocol.SlotName, what string, holds func(admin.Slot) bool) (slot admin.Slot) {
	r.w.t.Helper()
	r.Await(fmt.Sprintf("slot %s: %s", name, what), func(s admin.Status) bool {
		return slices.ContainsFunc(s.Slots, func(found admin.Slot) bool {
			slot = found
			return slot.Name == name && holds(slot)
		})
	})
	return slot
}

// Result is how a command of walrelay ended.
type Result struct {
	Status         int
	Stdout, Stderr string
}

// Walrelay runs the program walrelay with args, and waits for its end.
func (w *World) Walrelay(args ...string) Result {
	w.t.Helper()
	var stdout strings.Builder
	cmd := command(w.relayProgram(), args...)
	cmd.Stdout = &stdout
	p := w.spawn(cmd, w.Path("command.log"), syscall.SIGKILL)
	status := p.Wait()
	return Result{Status: status, Stdout: stdout.String(), Stderr: p.Log()}
}

// Try runs a walrelay command on this relay's data directory. The command may fail.
func (r *Relay) Try(args ...string) Result {
	r.w.t.Helper()
	return r.w.Walrelay(append(slices.Clone(args), "--data-dir", r.Dir)...)
}

// Run is Try for a command that must succeed. It returns the output.
func (r *Relay) Run(args ...string) string {
	r.w.t.Helper()
	result := r.Try(args...)
	if result.Status != 0 {
		r.w.t.Fatalf("walrelay %s: %+v", strings.Join(args, " "), result)
	}
	return result.Stdout
}

// Begin starts a command on this relay, and does not wait for it.
func (r *Relay) Begin(args ...string) *Process {
	r.w.t.Helper()
	cmd := command(r.w.relayProgram(), append(slices.Clone(args), "--data-dir", r.Dir)...)
	return r.w.spawn(cmd, r.w.Path("command.log"), syscall.SIGKILL)
}

// Lose kills the relay, and deletes its data directory.
func (r *Relay) Lose() {
	r.w.t.Helper()
	r.Kill()
	r.w.Must(os.RemoveAll(r.Dir))
}

// RecoverArgs returns the arguments of walrelay recover with the relay's settings, and more.
func (r *Relay) RecoverArgs(more ...string) []string {
	args := []string{"recover"}
	if r.Conninfo != "" {
		args = append(args, "--upstream", r.Conninfo)
	}
	return slices.Concat(args, r.Flags, more)
}

// Recover runs walrelay recover, and returns the outcome for each slot, as in "a goes_on, b held".
func (r *Relay) Recover(more ...string) string {
	r.w.t.Helper()
	var outcomes []string
	for _, slot := range Decode[admin.Recovery](r, r.RecoverArgs(more...)...).Slots {
		outcomes = append(outcomes, fmt.Sprint(slot.Name, " ", slot.Outcome))
	}
	return strings.Join(outcomes, ", ")
}
