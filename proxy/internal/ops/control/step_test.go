package control

import (
	"context"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
)

// pausedSlot is a paused slot whose queue has a small skipped transaction 1, a large transaction 2, and a small
// transaction 3. It sees how much a command reads under the gate's lock, by being that command's context: a read
// checks its context at each header, and for every 256 KiB of an item.
type pausedSlot struct {
	context.Context
	*queuetest.Feed
	t    *testing.T
	gate *gates.Gate

	locked                       bool
	checksLocked, checksUnlocked int
	// whileReading is called once, in the midst of the large transaction. beforeLock is called before each edit.
	whileReading, beforeLock func()
	// present is called in place of a look at the upstream.
	present func() (running bool)
}

// midstOfLargeItem is a count of checks that is past all the headers, and before the end of the large transaction.
const midstOfLargeItem = 10

func newPausedSlot(t *testing.T) *pausedSlot {
	catalog := queuetest.OpenSpool(t).Catalog()
	set, err := gates.Open(&config.Config{}, catalog, commit.Path{Log: zap.NewNop()}, zap.NewNop(), nil)
	must(t, err)
	s := &pausedSlot{Context: t.Context(), Feed: queuetest.NewFeed(t), t: t, gate: set.Get(1, "s")}
	s.Commit(1, queuetest.Insert(1, "a"))
	s.Commit(2, queuetest.Insert(2, strings.Repeat("b", 8<<20)))
	s.Commit(3, queuetest.Insert(3, "c"))
	s.edit(func(d *gates.Draft) {
		d.Gate = d.Pause()
		d.SetSkip(feedback.Skip{Position: queuetest.Position(1), Whole: true})
	})
	return s
}

func (s *pausedSlot) Err() error {
	if s.locked {
		s.checksLocked++
		return nil
	}
	s.checksUnlocked++
	if s.checksUnlocked == midstOfLargeItem && s.whileReading != nil {
		s.whileReading()
	}
	return nil
}

func (s *pausedSlot) Span() (slots.Span, error) {
	return slots.Span{Start: s.Log.View().Start, End: s.Log.View().End}, nil
}

func (s *pausedSlot) AwaitPresent(context.Context, protocol.XID) bool {
	return s.present != nil && s.present()
}

func (s *pausedSlot) edit(change func(*gates.Draft)) {
	must(s.t, s.gate.Edit(s.t.Context(), audit.Relay, func(d *gates.Draft) error {
		change(d)
		return nil
	}))
}

func (s *pausedSlot) steer(_ context.Context, actor audit.Actor, edit func(steering) error) (admin.Outcome, error) {
	if s.beforeLock != nil {
		s.beforeLock()
	}
	var outcome admin.Outcome
	err := s.gate.Edit(s.t.Context(), actor, func(d *gates.Draft) error {
		s.locked = true
		defer func() { s.locked = false }()
		return edit(steering{Draft: d, outcome: &outcome})
	})
	return outcome, err
}

func (s *pausedSlot) reading() *reading {
	r := &reading{gate: s.gate, items: s, steer: s.steer}
	must(s.t, r.refresh())
	return r
}

func TestTheSenderGoesOnWhileAStepReadsALargeTransaction(t *testing.T) {
	s := newPausedSlot(t)
	s.edit(func(d *gates.Draft) { d.Gate = d.Step(feedback.Item{Position: queuetest.Position(1)}) })
	var verdict feedback.Verdict
	s.whileReading = func() {
		var err error
		verdict, err = s.gate.Admit(feedback.Item{Position: queuetest.Position(1)}, &gates.Tally{}, time.Now())
		must(t, err)
	}
	outcome, err := s.reading().step(s, audit.Relay, admin.Selector{})
	must(t, err)
	if verdict.Action != feedback.Omit || s.checksLocked > 1 {
		t.Errorf("the sender got the verdict %q, and %d reads were under the lock", verdict.Action, s.checksLocked)
	}
	if got := outcome.Transactions[0]; got.XID != 2 || got.Rows != 1 || s.gate.State().Stepped != got.CommitLSN+1 {
		t.Errorf("stepped to %s, over %+v", s.gate.State().Stepped, got)
	}
}

func TestAStepNoticesWhatChangedWhileItRead(t *testing.T) {
	first, large := queuetest.Position(1), queuetest.Position(2)
	step := func(d *gates.Draft) { d.Gate = d.Step(feedback.Item{Position: large}) }
	for name, c := range map[string]struct {
		change   func(*gates.Draft)
		selector admin.Selector
		want     string
	}{
		"another step":               {change: step, want: "let through transaction 3 "},
		"a step over the named item": {step, admin.Selector{XIDs: []protocol.XID{2}}, "is not the next"},
		"a skip": {
			change: func(d *gates.Draft) { d.SetSkip(feedback.Skip{Position: large, Whole: true}) },
			want:   "let through transaction 3 ",
		},
		"an unskip": {
			change: func(d *gates.Draft) { d.SetSkip(feedback.Skip{Position: first}) },
			want:   "let through transaction 1 ",
		},
		"a resume": {change: func(d *gates.Draft) { d.Paused = false }, want: "nothing keeps transaction 2 "},
		"a gap": {
			change: func(d *gates.Draft) { d.Hold = feedback.Hold{Position: first, Gap: feedback.Gap{Cause: "gap"}} },
			want:   "is held: gap",
		},
	} {
		s := newPausedSlot(t)
		s.whileReading = func() { s.edit(c.change) }
		outcome, err := s.reading().step(s, audit.Relay, c.selector)
		got := strings.Join(outcome.Done, "; ")
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAStepNoticesAnotherTransactionAtTheSamePosition(t *testing.T) {
	s := newPausedSlot(t)
	other := queuetest.NewFeed(t)
	other.Record.Key.Publications = []string{"other"}
	other.Commit(2, queuetest.Insert(1, "a"), queuetest.Insert(1, "b"))
	s.whileReading = func() { s.Feed = other }
	outcome, err := s.reading().step(s, audit.Relay, admin.Selector{})
	must(t, err)
	if got := outcome.Transactions[0]; got.Rows != 2 {
		t.Errorf("stepped over %+v", got)
	}
}

func TestSkipAndUnskipReadNothingUnderTheLock(t *testing.T) {
	s, request := newPausedSlot(t), admin.SkipRequest{Selector: admin.Selector{XIDs: []protocol.XID{2}}}
	for _, action := range []audit.Action{audit.Skip, audit.Unskip} {
		_, err := s.reading().changeSkips(s, audit.Relay, request, action)
		must(t, err)
		skipped := s.gate.Skip(queuetest.Position(2)).Whole
		if skipped != (action == audit.Skip) || s.checksLocked > 0 {
			t.Errorf("after %s, skipped is %t, and %d reads were under the lock", action, skipped, s.checksLocked)
		}
	}
}

func TestStopBeforeSearchesOnlyTheLastArrivalsUnderTheLock(t *testing.T) {
	s, row := newPausedSlot(t), queuetest.Insert(1, "a")
	s.present = func() bool {
		for xid := protocol.XID(4); xid < 20; xid++ {
			s.Commit(xid, row)
		}
		return true
	}
	s.beforeLock = func() { s.Commit(20, row) }
	request := admin.StopRequest{Selector: admin.Selector{XIDs: []protocol.XID{20}}}
	_, err := s.reading().stopBefore(s, audit.Relay, request)
	must(t, err)
	if stop := s.gate.State().Stop; stop.Position != queuetest.Position(20) || s.checksLocked > 1 {
		t.Errorf("the stop point is %+v, and %d reads were under the lock", stop, s.checksLocked)
	}
}
