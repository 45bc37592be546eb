package gates

import (
	"errors"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

var must = queuetest.Must

// fixture is one slot's gate in a real catalog.
type fixture struct {
	*Gate
	t        *testing.T
	store    *spool.Spool
	settings *config.Config
}

func settingsWith(policy feedback.Policy) *config.Config {
	return &config.Config{Slots: []config.SlotRule{{Name: "*", Policy: policy}}}
}

func newFixture(t *testing.T, policy feedback.Policy) *fixture {
	f := &fixture{t: t, store: queuetest.OpenSpool(t), settings: settingsWith(policy)}
	f.restart()
	return f
}

// restart loads the gate from the catalog, as after a crash.
func (f *fixture) restart() {
	names := map[catalog.GateID]protocol.SlotName{1: "s"}
	set, err := Open(f.settings, f.store.Catalog(), commit.Path{Log: zap.NewNop()}, zap.NewNop(), names)
	must(f.t, err)
	f.Gate = set.Get(1, "s")
}

func (f *fixture) edit(change func(*Draft)) {
	f.t.Helper()
	must(f.t, f.Edit(f.t.Context(), audit.Relay, func(d *Draft) error {
		change(d)
		return nil
	}))
}

// expect asks the gate about the item at pos, which has just been received.
func (f *fixture) expect(pos protocol.LSN, tally Tally, want feedback.Action) {
	f.t.Helper()
	now := time.Now()
	verdict, err := f.Admit(feedback.Item{Position: pos, Received: now}, &tally, now)
	if err != nil || verdict.Action != want {
		f.t.Fatalf("at %s: got %s and %v, want %s", pos, verdict.Action, err, want)
	}
}

func (f *fixture) woken() bool {
	select {
	case <-f.Changed():
		return true
	default:
		return false
	}
}

func TestAnEditWakesTheStreamAndOutlivesARestart(t *testing.T) {
	f := newFixture(t, feedback.Policy{})
	f.edit(func(d *Draft) {
		d.Gate = d.StopBefore(feedback.Stop{Position: 30})
		d.SetSkip(feedback.Skip{Position: 10, Whole: true})
	})
	if !f.woken() {
		t.Error("the stream was not woken")
	}
	f.restart()
	f.expect(10, Tally{}, feedback.Omit)
	f.expect(20, Tally{}, feedback.Send)
	f.expect(30, Tally{}, feedback.Stopped)
	if delivery, waiting := f.Progress(); delivery.Passed != 21 || waiting.Position != 30 {
		t.Errorf("the stream has passed %s, and waits at %s", delivery.Passed, waiting.Position)
	}
	f.restart()
	if !f.State().Stop.Reached {
		t.Error("it was not stored that the stream had reached the stop point")
	}
}

func TestAnEditThatFailsOrIsADryRunChangesNothing(t *testing.T) {
	refused := errors.New("refused")
	for name, end := range map[string]func(*Draft) error{
		"refused": func(*Draft) error { return refused },
		"dry run": func(d *Draft) error {
			d.DryRun = true
			return nil
		},
		"too many rows": func(d *Draft) error {
			d.SetSkip(feedback.Skip{Position: 20, Rows: make([]uint64, maxSkippedRows+1)})
			return nil
		},
	} {
		f := newFixture(t, feedback.Policy{})
		err := f.Edit(f.t.Context(), audit.Relay, func(d *Draft) error {
			d.Gate = d.Pause()
			d.SetSkip(feedback.Skip{Position: 10, Whole: true})
			return end(d)
		})
		if (err == nil) != (name == "dry run") {
			t.Errorf("%s: got %v", name, err)
		}
		f.expect(10, Tally{}, feedback.Send)
		f.restart()
		f.expect(10, Tally{}, feedback.Send)
	}
}

func TestAHoldRuleNeedsATallyOfTheSameItemUnderTheSameSkip(t *testing.T) {
	f := newFixture(t, feedback.Policy{Hold: []feedback.Match{{Op: protocol.OpDelete}}})
	skip, deletes := feedback.Skip{Position: 10, Rows: []uint64{1}}, feedback.Tally{{Op: protocol.OpDelete, Rows: 1}}
	f.edit(func(d *Draft) { d.SetSkip(skip) })
	f.expect(10, Tally{Position: 5, Skip: skip}, feedback.NeedTally)
	f.expect(10, Tally{Position: 10}, feedback.NeedTally)
	f.expect(10, Tally{Position: 10, Skip: skip, Left: deletes}, feedback.Held)
	f.restart()
	f.expect(10, Tally{}, feedback.Held)
	f.edit(func(d *Draft) { d.Gate, _ = d.Resume() })
	f.expect(10, Tally{}, feedback.Send)
}

func TestAGapHoldsTheSlotUntilItIsAccepted(t *testing.T) {
	f := newFixture(t, feedback.Policy{})
	gap := feedback.Gap{Stretch: feedback.Stretch{Key: 1, Until: 50}, Cause: "it lacks a table"}
	for _, want := range []bool{true, false} {
		closed, err := f.MeetGap(gap, feedback.Item{Position: 10})
		must(t, err)
		f.restart()
		if closed != want || f.State().Hold.Set() != want {
			t.Fatalf("closed is %t, with the hold %+v", closed, f.State().Hold)
		}
		f.edit(func(d *Draft) { d.Gate, _ = d.Resume() })
	}
}

func TestSkipsGoWithTheirItems(t *testing.T) {
	f := newFixture(t, feedback.Policy{})
	f.edit(func(d *Draft) {
		for _, pos := range []protocol.LSN{10, 20, 30} {
			d.SetSkip(feedback.Skip{Position: pos, Whole: true})
		}
	})
	must(t, errors.Join(f.ForgetSkips(20), f.CutBack(30)))
	f.restart()
	if f.SkipsFrom(0) != 1 || !f.Skip(20).Whole {
		t.Errorf("%d skips are left", f.SkipsFrom(0))
	}
}

func TestOnlyACrashLeavesDoubtOfWhatWasSent(t *testing.T) {
	for want, crash := range map[feedback.Standing]bool{feedback.SentBefore: true, feedback.Waiting: false} {
		f := newFixture(t, feedback.Policy{})
		must(t, f.Begin(5))
		if !crash {
			must(t, f.End())
		}
		f.restart()
		delivery, _ := f.Progress()
		if got := delivery.Standing(feedback.Item{Position: 10}, 0); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAReloadChangesThePolicy(t *testing.T) {
	f := newFixture(t, feedback.Policy{Delay: time.Hour})
	f.expect(10, Tally{}, feedback.Delayed)
	must(t, f.set.Apply(f.settings))
	if f.woken() {
		t.Error("the same settings woke the stream")
	}
	must(t, f.set.Apply(settingsWith(feedback.Policy{})))
	if !f.woken() {
		t.Error("the stream was not woken")
	}
	f.expect(10, Tally{}, feedback.Send)
}
