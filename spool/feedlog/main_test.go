package feedlog_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSpooltestHasTheSizesOfThisPackage(t *testing.T) {
	got := [...]int{spooltest.BlockSize, spooltest.MaxWholeEntry, spooltest.MinDefinitionsFile}
	if want := [...]int{feedlog.BlockSize, feedlog.MaxWholeEntry, feedlog.MinDefinitionsFile}; got != want {
		t.Errorf("got %d, want %d", got, want)
	}
}
