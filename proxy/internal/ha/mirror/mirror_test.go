package mirror

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

// openMirror opens a mirror that takes no WAL, and does not run it.
func openMirror(t *testing.T, store *spool.Spool) *Mirror {
	t.Helper()
	m, err := Open(&config.Config{Name: "second"}, "v2", store, newDialer(t, "second"), zap.NewNop())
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
