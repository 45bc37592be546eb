package guard

import (
	"testing"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

func TestFailedStoreIsTriedAgain(t *testing.T) {
	dir := t.TempDir()
	store, err := spool.Open(dir, spool.Options{Log: zap.NewNop()})
	if err != nil || store.Close() != nil {
		t.Fatal("could not make a data directory:", err)
	}
	if store, err = spool.Open(dir, spool.Options{Log: zap.NewNop(), ReadOnly: true}); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = store.Close() }()
	g, err := Open(feedback.WaitFor{}, store.Catalog())
	if err != nil {
		t.Fatal(err)
	}
	if g.Follow(protocol.History{{ID: 1}}, "") == nil {
		t.Fatal("a read-only catalog took a write")
	}
	if g.Store() == nil {
		t.Error("a state that was never written counts as stored")
	}
}
