package pair

import (
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

// relay is a first relay on a data directory that outlives its restarts.
type relay struct {
	*Pair
	t     *testing.T
	dir   string
	store *spool.Spool
	logs  *observer.ObservedLogs
}

func newRelay(t *testing.T, mirror protocol.SlotName) *relay {
	t.Helper()
	r := &relay{t: t, dir: t.TempDir()}
	r.expect(r.restart(mirror), nil)
	t.Cleanup(func() { r.expect(r.store.Close(), nil) })
	return r
}

func (r *relay) restart(mirror protocol.SlotName) (err error) {
	if r.store != nil {
		r.expect(r.store.Close(), nil)
	}
	r.store, err = spool.Open(r.dir, spool.Options{Log: zap.NewNop()})
	r.expect(err, nil)
	core, logs := observer.New(zap.InfoLevel)
	r.logs = logs
	r.Pair, err = Open(config.Mirror{WaitFor: mirror}, r.store, zap.New(core))
	return err
}

func (r *relay) expect(got, want error) {
	r.t.Helper()
	if !errors.Is(got, want) {
		r.t.Fatalf("got %v, want %v", got, want)
	}
}

// write changes a mirrored record, and returns the hello of a mirror that has copied the change.
func (r *relay) write() Hello {
	r.expect(r.catalog.PutGuard(feedback.Guard{}), nil)
	stamp, err := r.catalog.Stamp()
	r.expect(err, nil)
	return Hello{Name: "second", Lineage: r.Role().Lineage, Stamp: stamp}
}

func (r *relay) poll(mirror protocol.SlotName) {
	version, _ := r.catalog.Version()
	r.expect(r.Enroll(Poll{Mirror: mirror, Has: version, Answered: time.Now()}), nil)
}

func TestARelayWithoutAMirrorWaitsForNothing(t *testing.T) {
	r := newRelay(t, "")
	r.write()
	r.expect(r.restart(""), nil)
	r.expect(r.MayServe(), nil)
	r.expect(r.Await(t.Context()), nil)
	if r.Status() != nil || !r.Claimed() || r.WALCeiling() != protocol.MaxLSN {
		t.Errorf("its status is %+v, and its ceiling for WAL is %s", r.Status(), r.WALCeiling())
	}
}

func TestAfterAStartARelayServesOnceItsMirrorHasCalled(t *testing.T) {
	r := newRelay(t, "second")
	r.poll("second")
	hello := r.write()
	r.expect(r.restart("second"), nil)
	r.Unreached()
	r.expect(r.MayServe(), errUnsure)
	r.expect(r.Enroll(Poll{Mirror: "other"}), errUnsure)
	r.expect(r.Greet(hello), nil)
	r.expect(r.MayServe(), errUnsure)
	r.poll("second")
	r.expect(r.MayServe(), nil)

	r.expect(r.restart(""), nil)
	r.Unreached()
	r.expect(r.MayServe(), errAwaitsHello)
}

func TestASuccessorsNoticeEndsARelayForGood(t *testing.T) {
	r := newRelay(t, "second")
	r.expect(r.TakeNotice(r.Role().Lineage+2, 1), nil)
	r.expect(r.TakeNotice(r.Role().Lineage, 1), ErrReplaced)
	r.expect(r.TakeNotice(r.Role().Lineage, 1), ErrReplaced)
	<-r.ended
	r.expect(r.MayServe(), ErrReplaced)
	r.expect(r.Await(t.Context()), ErrReplaced)
	r.expect(r.restart(""), ErrReplaced)
}

func TestAMirrorWithANewerCatalogEndsARelay(t *testing.T) {
	r := newRelay(t, "second")
	hello := r.write()
	hello.Stamp.Writes++
	r.expect(r.Greet(hello), ErrOutdated)
	<-r.ended
	r.expect(r.restart("second"), ErrOutdated)
	r.expect(r.restart(""), nil)
}

func TestOnlyTheNamedMirrorsReportsCount(t *testing.T) {
	r := newRelay(t, "second")
	feed := catalog.Feed{ID: 1, History: make(protocol.History, 1)}
	expectCeilings := func(wal, ofFeed protocol.LSN) {
		t.Helper()
		if r.WALCeiling() != wal || r.FeedCeiling(feed) != ofFeed {
			t.Fatalf("its ceilings are %d for WAL and %d for the feed, want %d and %d",
				r.WALCeiling(), r.FeedCeiling(feed), wal, ofFeed)
		}
	}
	r.expect(r.Greet(r.write()), nil)
	r.poll("other")
	r.ReportWAL("other", 900)
	r.ReportFeed("other", 1, feed.History.Tip(), 900)
	r.ReportWAL("second", 100)
	expectCeilings(0, 0)
	if protocol.CodeOf(r.Await(t.Context())) != protocol.CannotConnectNow {
		t.Error("a hello, or another mirror's poll, was taken for a confirmation")
	}

	r.poll("second")
	r.ReportFeed("second", 1, feed.History.Tip(), 50)
	r.expect(r.AwaitFeed(t.Context(), feed, 50), nil)
	expectCeilings(100, 50)
	r.CutBack(80)
	r.ReportFeed("second", 1, feed.History.Tip()+1, 70)
	expectCeilings(80, 0)
}

func TestAMirrorOfAnotherVersionIsLoggedOnceAndShownUntilItIsUpgraded(t *testing.T) {
	r := newRelay(t, "")
	for range 3 {
		r.NoteOtherVersion("second", protocol.Errorf(protocol.ProtocolViolation, "cause").WithHint("Remedy."))
	}
	if status := r.Status(); r.logs.Len() != 1 || !strings.Contains(status.Problem, "cause. Remedy.") {
		t.Errorf("it has logged %d lines, and its status is %+v", r.logs.Len(), status)
	}
	r.expect(r.Greet(Hello{Name: "second"}), nil)
	if r.Status() != nil {
		t.Errorf("its status is still %+v", r.Status())
	}
}

// issue stores a permit for the mirror, as if the primary had its slot.
func (r *relay) issue(after time.Duration) {
	r.expect(r.putPermit(feedback.Permit{Number: 5, Timeline: 1, Mirror: "second", After: after, Issued: true}), nil)
}

func TestAReloadChangesWhomTheRelayWaitsForOnceNoPermitBindsIt(t *testing.T) {
	r := newRelay(t, "")
	expectCeiling := func(want protocol.LSN) {
		t.Helper()
		if got := r.WALCeiling(); got != want {
			t.Fatalf("the ceiling is %s, want %s", got, want)
		}
	}
	r.expect(r.Apply(config.Mirror{WaitFor: "second"}), nil)
	expectCeiling(0)
	r.poll("second")
	r.ReportWAL("second", 100)
	r.issue(time.Hour)
	for _, next := range []protocol.SlotName{"", "third"} {
		r.expect(r.Apply(config.Mirror{WaitFor: next}), nil)
		expectCeiling(100)
	}
	r.expect(r.putPermit(feedback.Permit{}), nil)
	r.poll("third")
	expectCeiling(0)
	r.expect(r.Apply(config.Mirror{}), nil)
	expectCeiling(protocol.MaxLSN)
}

func TestARelayThatMayHaveBeenReplacedDoesNothing(t *testing.T) {
	r := newRelay(t, "second")
	r.poll("second")
	r.ReportWAL("second", 100)
	r.issue(time.Minute)
	r.expect(r.MayServe(), nil)

	// The relay thaws after an hour, and finds a poll from before.
	r.began = r.began.Add(-time.Hour)
	version, _ := r.catalog.Version()
	r.expect(r.Enroll(Poll{Mirror: "second", Has: version, Answered: r.began.Add(time.Second)}), nil)
	r.expect(r.MayServe(), ErrOutOfTouch)
	if r.WALCeiling() != 0 || r.Claimed() || !r.Status().Refusing {
		t.Errorf("its ceiling is %s, and its status %+v", r.WALCeiling(), r.Status())
	}
	r.poll("second")
	r.expect(r.MayServe(), nil)

	// The permit outlasts a restart, unless that is without mirror.wait_for. Then it is never honoured again.
	for _, run := range []struct {
		mirror protocol.SlotName
		want   error
	}{{"second", errUnsure}, {"", nil}, {"second", nil}} {
		r.expect(r.restart(run.mirror), nil)
		r.expect(r.InTouch(), run.want)
		if _, permit := r.Terms("second"); permit.Issued != (run.want != nil) {
			t.Errorf("the mirror is offered %+v", permit)
		}
	}
}

func TestAReplacedRelayKeepsWhatItsMirrorNeverCaughtUpWith(t *testing.T) {
	for caughtUp, want := range map[protocol.SlotName]error{"second": ErrReplaced, "other": errReplacedUnbacked} {
		for _, byReload := range []bool{true, false} {
			r := newRelay(t, "second")
			r.expect(r.Enroll(Poll{Mirror: "second", Complete: true}), nil)
			if byReload {
				r.expect(r.Apply(config.Mirror{}), nil)
			} else {
				r.expect(r.restart(""), nil)
			}
			r.expect(r.restart("second"), nil)
			r.poll("second")
			r.expect(r.Enroll(Poll{Mirror: caughtUp, Complete: true}), nil)
			r.expect(r.Replace(), want)
			r.expect(r.restart("second"), want)
		}
	}
}
