package mirror

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

// openMirror opens a mirror that takes no WAL, and does not run it.
func openMirror(t *testing.T, store *spool.Spool) *Mirror {
	t.Helper()
	m, err := Open(Options{
		Config: &config.Config{Name: "second"}, Release: "v2", Spool: store, First: newDialer(t, "second"), Log: zap.NewNop(),
	})
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

// answer has a mirror store a first relay's whole catalog.
func answer(t *testing.T, m *Mirror, s *Source) error {
	t.Helper()
	st, err := s.state("second", false)
	must(t, err)
	entries, _, err := s.Spool.Catalog().ChangesSince(catalog.Version{})
	must(t, err)
	_, err = m.apply(t.Context(), st, entries)
	return err
}

func TestAMirrorCopiesOneLineageAndIsPromoted(t *testing.T) {
	first, store := newSource(t), openSpool(t)
	must(t, first.Spool.Catalog().ChangeSlots(catalog.SlotChanges{Put: []catalog.Slot{{Name: "s"}}}))
	m := openMirror(t, store)
	_, err := m.Promote(t.Context(), audit.Actor{}, true)
	contains(t, fmt.Sprint(err), "no copy")

	must(t, answer(t, m, first))
	stamp, err := first.Spool.Catalog().Stamp()
	must(t, err)
	if h := m.dialer.hello.Load(); h.Stamp != stamp || h.Lineage != first.Pair.Role().Lineage {
		t.Errorf("its hello is %+v", h)
	}
	if err := answer(t, m, newSource(t)); !errors.Is(err, pair.ErrOtherLineage) {
		t.Errorf("another relay's answer: %v", err)
	}

	must(t, store.Catalog().PutUpstream(catalog.Upstream{Slot: "second", SystemID: 1}))
	m = openMirror(t, store)
	_, err = m.Promote(t.Context(), audit.Actor{}, true)
	must(t, err)
	_, err = m.finish(nil)
	must(t, err)

	role, err1 := store.Catalog().Role()
	record, err2 := store.Catalog().Upstream()
	slots, err3 := store.Catalog().Slots()
	entries, err4 := store.Catalog().AuditAfter(0)
	must(t, errors.Join(err1, err2, err3, err4))
	want := feedback.Role{
		State: feedback.RoleSingle, Lineage: first.Pair.Role().Lineage, Generation: 1, MustEvict: true,
	}
	if role.Role != want || role.FormerName != "second" || record.Slot != "first" ||
		len(slots) != 1 || len(entries) != 1 {
		t.Errorf("got %+v, %+v, %+v, %+v", role, record, slots, entries)
	}
}

func TestAMirrorTakesNoWALBeforeAHandshake(t *testing.T) {
	m := openMirror(t, openSpool(t))
	m.begin.Store(1)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if m.awaitAdmission(ctx, nil) == nil {
		t.Error("the receiver may connect without a handshake")
	}
	m.greeted.Store(true)
	must(t, m.awaitAdmission(t.Context(), nil))
}

func TestAMirrorIsNamedAfterItsRoleIfTheFirstRelayHasItsName(t *testing.T) {
	own, shared := config.Mirror{Of: "a", PromoteAfter: 1}, config.Mirror{Of: "a,b", WaitFor: "second", PromoteAfter: 1}
	for _, c := range []struct {
		name     protocol.SlotName
		settings config.Mirror
		copied   catalog.Copy
		want     protocol.SlotName
	}{
		{"mine", own, catalog.Copy{}, "mine"},
		{"mine", shared, catalog.Copy{Name: "mine", Of: "relay"}, "mine"},
		{"relay", shared, catalog.Copy{}, "second"},
		{"relay", shared, catalog.Copy{Name: "earlier", Of: "relay"}, "second"},
		{"relay", own, catalog.Copy{Name: "earlier", Of: "relay"}, "earlier"},
	} {
		if got := nameOfCopy(&config.Config{Name: c.name, Mirror: c.settings}, &c.copied); got != c.want {
			t.Errorf("%+v: it is called %q", c, got)
		}
	}
}

func TestAMirrorHoldsAPermitOnlyOnceItHasAllFromBeforeThat(t *testing.T) {
	store := openSpool(t)
	must(t, openMirror(t, store).Close())
	must(t, store.Catalog().PutUpstream(catalog.Upstream{Slot: "second", SystemID: 1}))
	m := openMirror(t, store)
	expect := func(offered, want uint32) {
		t.Helper()
		_, err := m.apply(t.Context(), state{Name: "first", Lineage: 7, Permit: feedback.Permit{Number: offered}}, nil)
		must(t, err)
		stored, err := store.Catalog().Role()
		must(t, err)
		if stored.Permit.Number != want {
			t.Fatalf("offered the permit %d, it has stored %+v", offered, stored)
		}
	}
	expect(0, 0)
	expect(0, 0)
	expect(1, 0)
	expect(1, 1)
	expect(2, 0)
	expect(2, 2)
	must(t, m.fallBehind())
	expect(2, 0)
	expect(2, 2)
	expect(0, 0)
}

func TestAMirrorThatWasCompleteLongAgoDoesNotSayThatItHasCaughtUp(t *testing.T) {
	store := openSpool(t)
	must(t, openMirror(t, store).Close())
	must(t, store.Catalog().PutUpstream(catalog.Upstream{Slot: "second", SystemID: 1}))
	m := openMirror(t, store)
	for i, c := range []struct{ sameConnection, named, want bool }{
		{false, true, false}, {true, true, true}, {false, true, false}, {true, false, false}, {true, true, false},
		{true, true, true},
	} {
		m.greeted.Store(c.sameConnection)
		_, err := m.apply(t.Context(), state{Name: "first", Lineage: 7, Waits: c.named}, nil)
		must(t, err)
		if m.level != c.want {
			t.Errorf("after answer %d, %+v, it is level: %t", i, c, m.level)
		}
	}
}

func TestAMirrorNeedsTheArchiveThatASlotReads(t *testing.T) {
	store := openSpool(t)
	m := openMirror(t, store)
	must(t, store.Catalog().ChangeSlots(catalog.SlotChanges{Put: []catalog.Slot{{Name: "s", Flushed: 50}}}))
	for to, want := range map[protocol.LSN]bool{40: false, 60: true} {
		_, err := store.Catalog().EditArchive(func(a *catalog.Archive) {
			a.Cold = map[feedback.FeedID]feedback.Spans{0: {{From: 10, To: to}}}
		})
		must(t, err)
		if got, err := m.lacksArchive(); got != want || err != nil {
			t.Errorf("with the archive's WAL up to %d: got %t, %v", to, got, err)
		}
	}
}
